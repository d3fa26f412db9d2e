//! The GPSIMD code that the process has put in place of the usual, and what that means for its
//! models.

use std::sync::Mutex;

use opentrn_isa::{Chip, Engine, Op};
use opentrn_neff::{Bytes, Neff, UcodeLib};
use opentrn_xtensa::{Library, is_elf};

use crate::log::log;
use crate::status::{Result, Status, ensure};
use crate::{lock, session};

enum Replacement {
    /// Images of the two memories. They would take over all of the engine's kernels, and cannot be
    /// run.
    Firmware,
    Operators(Bytes, Library),
}

static REPLACEMENT: Mutex<Option<Replacement>> = Mutex::new(None);

/// Two empty images bring back the usual code.
pub fn set(instructions: &[u8], data: &[u8]) -> Result {
    *lock(&REPLACEMENT) = match instructions {
        [] if data.is_empty() => None,
        elf if is_elf(elf) => {
            ensure!(
                data.is_empty(),
                Invalid,
                "a library of operators holds its own data, so `dram` must be empty"
            );
            let library = Library::load(elf)
                .map_err(|why| Status::Invalid.because(format!("`iram` is refused: {why}")))?;
            ensure!(
                !library.is_for_trn3(),
                Invalid,
                "`iram` is a library of trn3's kernels, whose calls are fixed as a NEFF is compiled"
            );
            Some(Replacement::Operators(elf.to_vec().into(), library))
        }
        _ => {
            let Chip {
                name: chip,
                firmware_bytes,
                ..
            } = *session::machine()?.0.instance.chip;
            for ((name, image), room) in [("iram", instructions), ("dram", data)]
                .into_iter()
                .zip(firmware_bytes)
            {
                ensure!(
                    image.len() <= room,
                    Invalid,
                    "`{name}` has {} bytes, and {chip} has room for {room}",
                    image.len()
                );
            }
            log!(
                Warning,
                "GpSimd firmware cannot be run, so models that compute on that engine will not load"
            );
            Some(Replacement::Firmware)
        }
    };
    Ok(())
}

pub fn apply(neff: &mut Neff) -> Result {
    match &*lock(&REPLACEMENT) {
        None => {}
        Some(Replacement::Firmware) => {
            let streams = neff
                .cores
                .iter()
                .map(|core| &core.streams[Engine::Pool as usize]);
            if let Some(kernel) = streams
                .flat_map(|stream| opentrn_isa::decode_stream(stream).flatten())
                .find(|each| is_kernel(&each.op))
            {
                let name = kernel.op.opcode().name;
                let why = format!(
                    "not supported: its `{name}` would run on the firmware from \
                     nrt_set_pool_eng_ucode"
                );
                return Err(Status::Invalid.because(why));
            }
        }
        Some(Replacement::Operators(elf, library)) => {
            neff.cores
                .iter_mut()
                .for_each(|core| take_over(&mut core.ucode_libs, elf, library));
        }
    }
    Ok(())
}

/// The engine's sequencer, not its cores, carries out the opcodes from here on.
fn is_kernel(op: &Op) -> bool {
    op.opcode().code < 0x9f
}

/// Moves each function that the library has to it.
fn take_over(entries: &mut Vec<UcodeLib>, elf: &Bytes, library: &Library) {
    let mut functions = Vec::new();
    for entry in entries.iter_mut() {
        let taken = entry
            .functions
            .extract_if(.., |function| library.find(&function.name).is_ok());
        functions.extend(taken.filter(|_| entry.cpu_id == 0));
    }
    for function in &functions {
        log!(
            Info,
            "the operator {:?} comes from nrt_set_pool_eng_ucode",
            function.name
        );
    }
    let name = "nrt_set_pool_eng_ucode.elf";
    let total_cpus = library.cores() as u32;
    entries.extend(
        (0..total_cpus)
            .filter(|_| !functions.is_empty())
            .map(|cpu_id| UcodeLib {
                library: name.into(),
                elf: elf.clone(),
                cpu_id,
                total_cpus,
                functions: functions.clone(),
                ..UcodeLib::default()
            }),
    );
}
