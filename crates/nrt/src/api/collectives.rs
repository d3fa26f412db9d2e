//! Communication between ranks.

use std::sync::Arc;

use opentrn_collectives::{Communicator, Kind, Reduction};
use opentrn_num::Element;

use super::asynchronous::{queue_of, schedule};
use super::models;
use crate::export::export;
use crate::handles::Handle;
use crate::model::Model;
use crate::pointers::{In, Out, StatusPlace};
use crate::queue::Unit;
use crate::ranks::Prepared;
use crate::session;
use crate::status::{Result, Status, ensure};
use crate::storage::{HostMemory, Span};
use crate::tensor::Tensor;

/// `nrt_cc_comm_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Group {
    members: In<u32>,
    position: u32,
    size: u32,
    rank: u32,
    ranks: u32,
    core: u32,
}

/// `nrt_tensor_list_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct TensorList {
    tensors: In<Handle<Tensor>>,
    count: usize,
}

fn spans(list: In<TensorList>) -> Result<Vec<Span>> {
    let TensorList { tensors, count } = list.slice(1)?[0];
    tensors
        .slice(count)?
        .iter()
        .map(|tensor| tensor.get()?.whole())
        .collect()
}

/// From `nrt_cc_op_type_t` and `nrt_op_type_t`.
fn kind(kind: u32, op: u32) -> Result<Kind> {
    let reduction = || match op {
        0 => Ok(Reduction::Add),
        2 => Ok(Reduction::Max),
        3 => Ok(Reduction::Min),
        _ => Err(Status::Invalid.because(format_args!(
            "the reduction is NRT_OP_ADD, _MAX or _MIN, not {op}"
        ))),
    };
    match kind {
        0 => Ok(Kind::AllGather),
        1 => reduction().map(Kind::AllReduce),
        2 => reduction().map(Kind::ReduceScatter),
        _ => Err(Status::Invalid.because(format_args!("{kind} is no nrt_cc_op_type_t"))),
    }
}

fn join(core: i64, rank: u32, ranks: u32) -> Result<Arc<opentrn_runtime::Rank>> {
    let session = session::current()?;
    session.whole_job(
        session.core(if core == -1 { 0 } else { core })?,
        rank,
        ranks,
    )
}

export!(
    fn nrt_load_collectives(
        file: In<u8>,
        size: usize,
        core: i32,
        cores: i32,
        rank: u32,
        ranks: u32,
        model: Out<Handle<Model>>,
    ) -> Status {
        let mut loaded = models::load(file, size, (core, cores), ranks, model)?;
        ensure!(
            rank < ranks,
            Invalid,
            "there is no rank {rank} among {ranks}"
        );
        // A program that only reads its rank needs nobody else.
        loaded.rank = Some(match loaded.program.communicates() {
            true => loaded.session.context(loaded.core, rank, ranks)?,
            false => Communicator::imagined(rank, ranks, session::current()?.settings.job).into(),
        });
        Handle::create(loaded, model)
    }

    fn nrt_build_global_comm(core: i32, rank: u32, ranks: u32) -> Status {
        join(core.into(), rank, ranks).map(drop)
    }

    fn nrt_cc_global_comm_init(core: u32, rank: u32, ranks: u32) -> Status {
        join(core.into(), rank, ranks).map(drop)
    }

    /// A stream sets hardware aside for collectives outside any model. Here they need none.
    fn nrt_cc_create_stream(_stream: u32) -> Status {
        session::check()
    }

    fn nrt_barrier(core: i32, rank: u32, ranks: u32) -> Status {
        Ok(join(core.into(), rank, ranks)?
            .communicator()
            .barrier("nrt_barrier")?)
    }

    fn nrt_all_gather(
        core: i32,
        rank: u32,
        ranks: u32,
        size: u32,
        input: HostMemory,
        output: HostMemory,
    ) -> Status {
        let sides = vec![(
            Span::of_host(input, size as usize)?,
            Span::of_host(output, size as usize * ranks as usize)?,
        )];
        let rank = join(core.into(), rank, ranks)?;
        let fabric = session::current()?.fabric();
        let kind = Kind::AllGather;
        let group = (0..ranks).collect();
        let element = Element::U8;
        Prepared {
            core: 0,
            rank,
            kind,
            group,
            element,
            fabric,
            sides,
        }
        .run("nrt_all_gather")
    }

    fn nrta_cc_prepare(
        group: In<Group>,
        inputs: In<TensorList>,
        outputs: In<TensorList>,
        dtype: u32,
        op: u32,
        operation: u32,
        prepared: Out<Handle<Prepared>>,
    ) -> Status {
        let session = session::current()?;
        prepared.check()?;
        let Group {
            members,
            position,
            size,
            rank,
            ranks,
            core,
        } = group.slice(1)?[0];
        let group = members.slice(size as usize)?.to_vec();
        let core = session.core(core)?;
        let kind = kind(operation, op)?;
        ensure!(
            group.get(position as usize) == Some(&rank),
            Invalid,
            "position {position} of the group is not rank {rank}"
        );
        let element = session.element(dtype)?;
        let inputs = spans(inputs)?;
        let outputs = spans(outputs)?;
        ensure!(
            inputs.len() == outputs.len(),
            Invalid,
            "there are {} inputs but {} outputs",
            inputs.len(),
            outputs.len()
        );
        let rank = Arc::new(session.context(core, rank, ranks)?);
        let sides = inputs.into_iter().zip(outputs).collect();
        Handle::create(
            Prepared {
                core,
                rank,
                kind,
                group,
                element,
                fabric: session.fabric(),
                sides,
            }
            .checked()?,
            prepared,
        )
    }

    fn nrta_cc_schedule(
        place: Out<Handle<Prepared>>,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let prepared = place.get()?.get()?;
        let queue = queue_of(prepared.core as i64, Unit::Collectives, queue)?;
        schedule("nrta_cc_schedule", queue, outcome, request, move || {
            prepared.run("nrta_cc_schedule")
        })?;
        Handle::remove_at(place).map(drop)
    }
);
