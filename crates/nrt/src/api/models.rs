//! Loading, and what a loaded model is.

use opentrn_isa::Dtype;
use opentrn_runtime::TensorSpec;

use crate::export::export;
use crate::handles::{self, Handle, Object};
use crate::model::Model;
use crate::pointers::{In, Out, fixed};
use crate::session;
use crate::status::{Result, Status, ensure};

const NAME_BYTES: usize = 256;

/// `nrt_tensor_info_array_t` as words, a count and then the entries, and the shapes that those
/// point to.
struct TensorInfo {
    words: Vec<u64>,
    _shapes: Vec<Vec<u32>>,
}

impl Object for TensorInfo {
    const KIND: &str = "list of tensors";
    const IN_SESSION: bool = false;
}

impl TensorInfo {
    fn of(model: &Model) -> Result<TensorInfo> {
        let inputs = model.program.inputs();
        let outputs = model.program.outputs();
        let mut words = vec![(inputs.len() + outputs.len()) as u64];
        let mut shapes = Vec::new();
        for (usage, spec) in inputs
            .iter()
            .map(|spec| (0, spec))
            .chain(outputs.iter().map(|spec| (1, spec)))
        {
            let TensorSpec {
                name, dtype, shape, ..
            } = spec;
            ensure!(
                name.len() < NAME_BYTES,
                Invalid,
                "the name of tensor {name:?} is too long for nrt_tensor_info_t"
            );
            let too_long = |_| {
                Status::Invalid.because(format_args!(
                    "the shape of {name:?} needs more than 32 bits"
                ))
            };
            let shape: Vec<u32> = shape
                .iter()
                .map(|&n| n.try_into().map_err(too_long))
                .collect::<Result<_>>()?;
            // `nrt_dtype_t` has the instruction set's codes.
            let code = Dtype::of(*dtype).unwrap_or(Dtype::Invalid) as u32;
            words.extend(
                fixed::<NAME_BYTES>(name)
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&word| u64::from_ne_bytes(word)),
            );
            // Each 32-bit field is followed by padding, and the library is built only for
            // little-endian hosts.
            let address = shape.as_ptr().expose_provenance() as u64;
            words.extend([
                usage,
                spec.bytes() as u64,
                code.into(),
                address,
                shape.len() as u64,
            ]);
            shapes.push(shape);
        }
        Ok(TensorInfo {
            words,
            _shapes: shapes,
        })
    }
}

const _: () = assert!(cfg!(all(
    target_endian = "little",
    target_pointer_width = "64"
)));

pub fn load(
    file: In<u8>,
    size: usize,
    (core, cores): (i32, i32),
    ranks: u32,
    model: Out<Handle<Model>>,
) -> Result<Model> {
    let session = session::current()?;
    model.check()?;
    ensure!(
        (-1..=1).contains(&cores),
        Invalid,
        "a model takes one logical core; pass -1 for the count, not {cores}"
    );
    let loaded = Model::load(session, file.slice(size)?, core)?;
    let needed = loaded.program.ranks().get();
    ensure!(
        needed <= ranks.max(1) as usize,
        Invalid,
        "the NEFF is for {needed} ranks; say so to nrt_load_collectives"
    );
    Ok(loaded)
}

fn one(model: Handle<Model>, count: Out<u32>) -> Result {
    model.get().and_then(|_| count.set(1))
}

export!(
    fn nrt_load(
        file: In<u8>,
        size: usize,
        core: i32,
        cores: i32,
        model: Out<Handle<Model>>,
    ) -> Status {
        Handle::create(load(file, size, (core, cores), 1, model)?, model)
    }

    fn nrt_unload(model: Handle<Model>) -> Status {
        model.remove().map(drop)
    }

    fn nrt_get_model_nc_count(model: Handle<Model>, count: Out<u32>) -> Status {
        one(model, count)
    }

    fn nrt_get_model_vnc_count(model: Handle<Model>, count: Out<u32>) -> Status {
        one(model, count)
    }

    fn nrt_get_model_instance_count(model: Handle<Model>, count: Out<u32>) -> Status {
        one(model, count)
    }

    fn nrt_get_model_info(
        model: Handle<Model>,
        info: Out<u32>,
        room: usize,
        written: Out<usize>,
    ) -> Status {
        written.offer(info.set_within(model.get()?.core as u32, room)?);
        Ok(())
    }

    fn nrt_get_model_tensor_info(model: Handle<Model>, list: Out<*const u64>) -> Status {
        let info = TensorInfo::of(&*model.get()?)?;
        handles::lend(info.words.as_ptr(), info, list)
    }

    fn nrt_free_model_tensor_info(list: Handle<TensorInfo>) -> Status {
        list.remove().map(drop)
    }
);
