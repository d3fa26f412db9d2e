//! One call of an operator, on all its cores.

use std::fmt::Write;
use std::ops::Range;

use crate::core::Core;
use crate::memory::Shared;
use crate::trace::Shadow;
use crate::{CORES, Cause, Library, Refusal, Sbuf, Stop, Trace, Window, map};

/// The cores take turns of this many instructions, so the result never depends on the host. The
/// number is a guess.
const TURN: u64 = 1 << 16;
/// The sizes in words of `opentrn_call` and `opentrn_tensor` in `guest/opentrn.h`.
const CALL_WORDS: u32 = 8;
const TENSOR_WORDS: u32 = 16;

#[derive(Clone, Copy)]
pub enum Storage<'a> {
    /// The same columns of several partitions.
    Sbuf {
        partition: u32,
        offset: u32,
        partitions: u32,
        row_elements: u32,
    },
    Hbm(Window<'a>),
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub storage: Storage<'a>,
    /// The chip's code for the type.
    pub dtype: u8,
    pub element_bytes: u32,
    pub elements: u32,
    /// Zeros follow the last dimension.
    pub shape: [u32; 8],
}

pub struct Call<'a> {
    /// From [`Library::find`].
    pub operator: usize,
    pub outputs: &'a [Tensor<'a>],
    pub inputs: &'a [Tensor<'a>],
    pub scratch: Option<Tensor<'a>>,
    pub sbuf: Sbuf<'a>,
    /// For each core.
    pub max_steps: u64,
    /// Picks another order and length for the cores' turns.
    pub seed: Option<u64>,
    /// Asked now and then; the call is stopped once it says yes.
    pub give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
    pub traced: bool,
}

impl Call<'_> {
    /// With their descriptions, this many fill half of the data RAM.
    pub const MAX_TENSORS: usize = 510;

    fn tensors(&self) -> impl Iterator<Item = &Tensor<'_>> {
        self.outputs.iter().chain(self.inputs).chain(&self.scratch)
    }

    fn name_and_size(&self, position: u16) -> (String, u64) {
        let position = usize::from(position);
        let outputs = self.outputs.len();
        let name = if position < outputs {
            format!("output {position}")
        } else {
            format!("input {}", position - outputs)
        };
        let size = |tensor: &Tensor| u64::from(tensor.elements) * u64::from(tensor.element_bytes);
        (name, self.tensors().nth(position).map_or(0, size))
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

impl Library {
    pub fn call<'a>(&self, call: &'a Call<'a>) -> Result<Outcome, Refusal> {
        let mut shared = Shared::new(call.sbuf, call.traced.then(Shadow::default));
        let description = self.describe_call(call, &mut shared)?;
        let start = |id| {
            let mut core = Core::new(id as u8, self.entry, self.fresh_memory());
            core.memory.data_ram[..description.len()].copy_from_slice(&description);
            core.a[2] = map::DATA_RAM;
            core.a[3] = self.operators[call.operator].1;
            core
        };
        let mut cores: Vec<_> = (0..self.cores()).map(start).collect();
        let stop = self
            .take_turns(&mut cores, &mut shared, call)
            .err()
            .map(|(number, cause)| {
                let core = &cores[number];
                // `abort` is a function, and what called it is of more use.
                let place = self.describe(if cause == Cause::Abort {
                    core.a[0].wrapping_sub(3)
                } else {
                    core.pc
                });
                let mut explanation =
                    cause.explain(call.max_steps, |position| call.name_and_size(position));
                if let Some(last) = lines(&core.memory.console)
                    .last()
                    .filter(|_| cause == Cause::Abort)
                {
                    explanation = format!("{explanation}: {last}");
                }
                Stop {
                    core: number,
                    cause,
                    explanation,
                    place,
                }
            });
        let mut printed = String::new();
        for core in &cores {
            lines(&core.memory.console)
                .for_each(|line| _ = writeln!(printed, "[gpsimd {}] {line}", core.id));
        }
        let steps = std::array::from_fn(|number| cores.get(number).map_or(0, |core| core.steps));
        Ok(Outcome {
            stop,
            steps,
            printed,
            sbuf_written: shared.sbuf_written,
            trace: shared.shadow.map(Shadow::finish),
        })
    }

    fn take_turns(
        &self,
        cores: &mut [Core],
        shared: &mut Shared,
        call: &Call,
    ) -> Result<(), (usize, Cause)> {
        let mut running = Vec::from_iter(0..cores.len());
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
            let core = &mut cores[running[turn]];
            let length = length.min(call.max_steps - core.steps);
            if length == 0 {
                return Err((number, Cause::StepLimit));
            }
            if core.steps % TURN + length >= TURN && call.give_up.is_some_and(|give_up| give_up()) {
                return Err((number, Cause::GivenUp));
            }
            core.run(&self.code, shared, length)
                .map_err(|cause| (number, cause))?;
            match core.halted {
                true => drop(running.remove(turn)),
                false => turn += 1,
            }
        }
        Ok(())
    }

    /// Maps the arguments, and lays out an `opentrn_call` followed by its tensors.
    fn describe_call<'a>(
        &self,
        call: &'a Call<'a>,
        shared: &mut Shared<'a>,
    ) -> Result<Vec<u8>, Refusal> {
        let outputs = call.outputs.len();
        let inputs = call.inputs.len();
        if outputs + inputs > Call::MAX_TENSORS {
            return Err(Refusal::unsupported(format_args!(
                "a call with more than {} tensors",
                Call::MAX_TENSORS
            )));
        }
        let place =
            |position: usize| map::DATA_RAM + 4 * (CALL_WORDS + TENSOR_WORDS * position as u32);
        let scratch = call.scratch.map_or(0, |_| place(outputs + inputs));
        let mut words = vec![
            self.cores() as u32,
            outputs as u32,
            inputs as u32,
            place(0),
            place(outputs),
            scratch,
            0,
            0,
        ];
        for (position, tensor) in call.tensors().enumerate() {
            let Tensor {
                dtype,
                element_bytes,
                elements,
                shape,
                ..
            } = *tensor;
            let (address, rows, row_elements, row_stride) = match tensor.storage {
                Storage::Sbuf {
                    partition,
                    offset,
                    partitions,
                    row_elements,
                } => {
                    let address = map::SBUF + partition * map::PARTITION_STRIDE + offset;
                    (address, partitions, row_elements, map::PARTITION_STRIDE)
                }
                Storage::Hbm(window) => {
                    let room = (map::SBUF - map::ARGUMENTS) >> 20;
                    let full = || {
                        Refusal::unsupported(format_args!(
                            "arguments that pass a core's {room} MiB of addresses"
                        ))
                    };
                    let address = shared
                        .map(window, position as u16, position < outputs)
                        .ok_or_else(full)?;
                    (address, 1, elements, window.bytes.len() as u32)
                }
            };
            let rank = shape
                .iter()
                .rposition(|&size| size != 0)
                .map_or(1, |last| last as u32 + 1);
            words.extend([address, dtype.into(), element_bytes, elements, rank]);
            words.extend(shape.into_iter().chain([rows, row_elements, row_stride]));
        }
        Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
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
