//! One call of an operator, on all its cores.

use std::fmt::Write;
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use crate::allowance::Allowance;
use crate::code::Code;
use crate::core::Core;
use crate::devices::Devices;
use crate::library::Convention;
use crate::map::{self, trn3};
use crate::memory::{Private, Ram, Shared};
use crate::tensor::TENSOR_WORDS;
use crate::trace::Shadow;
use crate::{
    CORES, Cause, Library, Mapping, Payload, Refusal, Sbuf, Stop, Storage, Tensor, Trace, Window,
};

/// The cores take turns of this many instructions, so the result never depends on the host. The
/// number is a guess.
const TURN: u64 = 1 << 16;
/// The size in words of `opentrn_call` in `guest/opentrn.h`.
const CALL_WORDS: u32 = 8;

/// Where a `custom_argument` has its kind, that of a tensor, and where such a one has its address.
const PAYLOAD_KIND: usize = 15;
const TENSOR_PAYLOAD: u8 = 1;
const PAYLOAD_ADDRESS: Range<usize> = 40..48;

/// What trn3's firmware gives a library as it is loaded, and a kernel in `a2`, `a5` and `a6`.
const LOAD_CONTEXT: u32 = 0x8_0878;
const KERNEL_CONTEXT: [u32; 3] = [0x9_2b00, 0x9_2b3c, 0x80];

pub struct Call<'a> {
    pub operator: &'a str,
    pub outputs: &'a [Tensor<Window<'a>>],
    pub inputs: &'a [Tensor<Window<'a>>],
    pub scratch: Option<Tensor<Window<'a>>>,
    /// The instructions that give the outputs and inputs, which the vendor's library reads itself.
    pub payloads: &'a [Payload],
    /// A kernel is told of no tensors, and reaches HBM through these. In order of address.
    pub windows: &'a [Mapping<'a>],
    pub sbuf: Sbuf<'a>,
    /// For each core: its instructions, and each 64 bytes of its transfers.
    pub max_steps: u64,
    /// Picks another order and length for the cores' turns.
    pub seed: Option<u64>,
    /// Asked now and then; the call is stopped once it says yes.
    pub give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
    pub traced: bool,
}

impl<'a> Call<'a> {
    /// With their descriptions, this many fill half of the data RAM.
    pub const MAX_TENSORS: usize = 510;

    fn tensors(&self) -> impl Iterator<Item = &Tensor<Window<'a>>> {
        self.outputs.iter().chain(self.inputs).chain(&self.scratch)
    }

    fn name_and_size(&self, position: u16) -> (String, u64) {
        let position = usize::from(position);
        if let Some(Mapping {
            address, window, ..
        }) = self.windows.get(position)
        {
            return (
                format!("the tensor at {address:#x}"),
                window.bytes.len() as u64,
            );
        }
        let outputs = self.outputs.len();
        let name = if position < outputs {
            format!("output {position}")
        } else {
            format!("input {}", position - outputs)
        };
        let size =
            |tensor: &Tensor<_>| u64::from(tensor.elements) * u64::from(tensor.element_bytes);
        (name, self.tensors().nth(position).map_or(0, size))
    }

    /// Returns each tensor's address, or 0 for one in SBUF.
    fn map(&self, shared: &mut Shared<'a>) -> Result<Vec<u32>, Refusal> {
        if self.outputs.len() + self.inputs.len() + self.windows.len() > Call::MAX_TENSORS {
            return Err(Refusal::unsupported(format_args!(
                "a call with more than {} tensors",
                Call::MAX_TENSORS
            )));
        }
        for (&window, position) in self.windows.iter().zip(0..) {
            shared.map(window, position)?;
        }
        let map = |(tensor, position): (&Tensor<Window<'a>>, u16)| {
            let Storage::Hbm(window) = tensor.storage else {
                return Ok(0);
            };
            let mapping = Mapping {
                window,
                address: shared.next_address(),
                writable: usize::from(position) < self.outputs.len(),
            };
            shared.map(mapping, position).map(|()| mapping.address)
        };
        self.tensors().zip(0..).map(map).collect()
    }

    /// An `opentrn_call`, followed by its tensors.
    fn description(&self, cores: usize, addresses: &[u32]) -> Vec<u8> {
        let outputs = self.outputs.len() as u32;
        let inputs = self.inputs.len() as u32;
        let place = |position: u32| map::DATA_RAM + 4 * (CALL_WORDS + TENSOR_WORDS * position);
        let scratch = self.scratch.map_or(0, |_| place(outputs + inputs));
        let mut words = vec![
            cores as u32,
            outputs,
            inputs,
            place(0),
            place(outputs),
            scratch,
            0,
            0,
        ];
        for (tensor, &address) in self.tensors().zip(addresses) {
            words.extend(tensor.words(map::SBUF, |_| address));
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// As the runtime leaves them, with addresses in place of variables.
    fn resolved_payloads(&self, addresses: &[u32]) -> Arc<[Payload]> {
        let mut payloads = self.payloads.to_vec();
        let tensors = (payloads.iter_mut()).filter(|each| each[PAYLOAD_KIND] == TENSOR_PAYLOAD);
        for (payload, &address) in tensors.zip(addresses).filter(|(_, address)| **address != 0) {
            payload[PAYLOAD_ADDRESS].copy_from_slice(&u64::from(address).to_le_bytes());
        }
        payloads.into()
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub stop: Option<Stop>,
    /// The instructions that each core executed.
    pub steps: [u64; CORES],
    /// What the cores printed, one after another, each line under its core's number.
    pub printed: String,
    /// The bytes of a partition that were written in any of them.
    pub sbuf_written: Option<Range<u32>>,
    pub trace: Option<Trace>,
}

/// A core's number, and why it stopped.
type Stopped = (usize, Cause);

pub(crate) struct Cluster {
    cores: Vec<Core>,
    /// For each of the library's programs.
    code: Vec<Code>,
}

impl Cluster {
    /// Has `start` ready each core, and runs them until all have halted.
    fn run(
        &mut self,
        shared: &mut Shared,
        call: &Call,
        start: impl Fn(&mut Core, &mut Shared) -> Result<(), Cause>,
    ) -> Result<(), Stopped> {
        for (number, core) in self.cores.iter_mut().enumerate() {
            start(core, shared).map_err(|cause| (number, cause))?;
        }
        let mut running = Vec::from_iter(0..self.cores.len());
        let mut random = call.seed;
        let mut turn = 0;
        while !running.is_empty() {
            let mut length = TURN;
            if let Some(state) = &mut random {
                // Knuth's MMIX generator. Another would change the order that each seed stands for.
                *state = state
                    .wrapping_mul(6364136223846793005)
                    .wrapping_add(1442695040888963407);
                turn = (*state >> 40) as usize;
                length = 1 << (*state >> 61);
            }
            turn %= running.len();
            let number = running[turn];
            let core = &mut self.cores[number];
            let program = number % self.code.len();
            (shared.allowance.grant(number, core.steps, length))
                .and_then(|length| core.run(&mut self.code[program], shared, length))
                .map_err(|cause| (number, cause))?;
            match core.halted {
                true => drop(running.remove(turn)),
                false => turn += 1,
            }
        }
        Ok(())
    }
}

impl Library {
    pub fn call(&self, call: &Call) -> Result<Outcome, Refusal> {
        let shadow = call.traced.then(Shadow::default);
        let allowance = Allowance::new(call.max_steps, call.give_up);
        let mut shared = Shared::new(call.sbuf, self.is_for_trn3(), shadow, allowance);
        let addresses = call.map(&mut shared)?;
        let function = match self.convention {
            Convention::Vendor => 0,
            _ => self.find(call.operator)?,
        };
        // Calls that share globals take turns.
        let mut resident = (self.convention != Convention::Open)
            .then(|| self.resident.lock().unwrap_or_else(PoisonError::into_inner));
        let (mut cluster, loaded) = match resident.as_mut().and_then(|kept| kept.take()) {
            Some(cluster) => (cluster, Ok(())),
            None => {
                let mut cluster = self.cluster();
                let loaded = self.initialise(&mut cluster, &mut shared, call);
                (cluster, loaded)
            }
        };
        let ran = loaded.and_then(|()| match self.convention {
            Convention::Open => {
                let description = call.description(self.cores(), &addresses);
                cluster.run(&mut shared, call, |core, shared| {
                    core.start(self.program(0).entry, 2, &[map::DATA_RAM, function]);
                    (core.memory).write(map::DATA_RAM, &description, shared, (core.id, core.pc))
                })
            }
            Convention::Vendor => {
                let payloads = call.resolved_payloads(&addresses);
                cluster.run(&mut shared, call, |core, _| {
                    core.start_operator(call.operator, payloads.clone())
                })
            }
            Convention::Kernels { prints } => cluster.run(&mut shared, call, |core, _| {
                let [a2, a5, a6] = KERNEL_CONTEXT;
                let a7 = if prints { map::CONSOLE } else { 0 };
                core.start_function(function, &[a2, 0, core.id.into(), a5, a6, a7]);
                Ok(())
            }),
        });
        let stop = ran
            .err()
            .map(|(core, cause)| self.stop(&cluster.cores[core], cause, call));
        let mut printed = String::new();
        for core in &mut cluster.cores {
            lines(&std::mem::take(&mut core.memory.console))
                .for_each(|line| _ = writeln!(printed, "[gpsimd {}] {line}", core.id));
        }
        let steps = std::array::from_fn(|n| cluster.cores.get(n).map_or(0, |core| core.steps));
        if let Some(resident) = &mut resident {
            **resident = stop.is_none().then_some(cluster);
        }
        Ok(Outcome {
            stop,
            steps,
            printed,
            sbuf_written: shared.sbuf_written,
            trace: shared.shadow.map(Shadow::finish),
        })
    }

    fn cluster(&self) -> Cluster {
        let code = (self.programs.iter())
            .map(|each| Code::new(each.code_start, each.code.clone(), self.is_for_trn3()));
        Cluster {
            cores: (0..self.cores() as u8).map(|id| self.core(id)).collect(),
            code: code.collect(),
        }
    }

    /// With the library in its memories.
    fn core(&self, id: u8) -> Core {
        let program = self.program(id.into());
        let private = |start| {
            let contents = &program.contents;
            let mut memory =
                Private::new(start, map::PRIVATE_BYTES, contents, program.code_range());
            memory
                .others
                .push(Ram::zeroed(map::DATA_RAM, map::DATA_RAM_BYTES));
            memory
        };
        match self.convention {
            Convention::Open => Core::new(id, map::PRIVATE..map::STACK_TOP, private(map::PRIVATE)),
            Convention::Vendor => {
                let start = map::PRIVATE + u32::from(id) * map::PRIVATE_BYTES;
                let end = start + map::PRIVATE_BYTES;
                let scratch = map::SCRATCH + u32::from(id) * map::SCRATCH_BYTES;
                let mut core = Core::new(id, end - map::STACK_BYTES..end, private(start));
                core.memory
                    .others
                    .push(Ram::zeroed(scratch, map::SCRATCH_BYTES));
                core.memory.devices = Devices::trn1();
                core.firmware = Some(Box::default());
                core
            }
            Convention::Kernels { .. } => {
                let mut memory = Private::new(
                    map::DATA_RAM,
                    trn3::DATA_RAM_BYTES,
                    &program.contents,
                    trn3::FIRMWARE_DATA,
                );
                memory.others.push(Ram {
                    start: program.code_start,
                    bytes: program.code.to_vec(),
                    writable: false,
                });
                memory.devices = Devices::trn3();
                Core::new(id, trn3::STACK, memory)
            }
        }
    }

    /// What the firmware does once it has loaded a library.
    fn initialise(
        &self,
        cluster: &mut Cluster,
        shared: &mut Shared,
        call: &Call,
    ) -> Result<(), Stopped> {
        let entry = |core: &Core| self.program(core.id.into()).entry;
        match self.convention {
            Convention::Open => Ok(()),
            Convention::Vendor => {
                cluster.run(shared, call, |core, _| {
                    core.start_entry_point(entry(core));
                    Ok(())
                })?;
                cluster.run(shared, call, Core::start_initialiser)
            }
            Convention::Kernels { .. } => cluster.run(shared, call, |core, _| {
                core.start_function(entry(core), &[LOAD_CONTEXT]);
                Ok(())
            }),
        }
    }

    fn stop(&self, core: &Core, cause: Cause, call: &Call) -> Stop {
        let aborted = cause == Cause::Abort;
        // `abort` is a function, and what called it is of more use.
        let pc = if aborted {
            core.a[0].wrapping_sub(3)
        } else {
            core.pc
        };
        let argument = |position| call.name_and_size(position);
        let mut explanation = cause.explain(call.max_steps, core.stack.len(), argument);
        if let Some(last) = lines(&core.memory.console).last().filter(|_| aborted) {
            explanation = format!("{explanation}: {last}");
        }
        Stop {
            core: core.id.into(),
            cause,
            explanation,
            place: self.describe(core.id.into(), pc),
        }
    }
}

/// What a core printed, with nothing in it that a terminal would obey.
fn lines(console: &[u8]) -> impl Iterator<Item = String> {
    let text = String::from_utf8_lossy(&console[..console.len().min(map::CONSOLE_BYTES)]);
    let plain = |letter: char| match letter.is_control() && letter != '\t' {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    let lines: Vec<String> = text
        .lines()
        .map(|line| line.chars().map(plain).collect())
        .collect();
    let cut = (console.len() > map::CONSOLE_BYTES)
        .then(|| format!("(cut after {} KiB)", map::CONSOLE_BYTES >> 10));
    lines.into_iter().chain(cut)
}
