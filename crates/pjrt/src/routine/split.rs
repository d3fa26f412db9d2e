//! Cuts a module at its callbacks.
//!
//! A computation's instructions keep their order. Those that reach a callback are the host's, and
//! each run of the others is a piece. Tuples and tokens are no one's: they only rename arrays. The
//! stages are made from the last to the first, so each knows which of its arrays are still wanted.

use std::cell::Cell;
use std::collections::HashSet;

use opentrn_hlo::{
    ArrayShape, Computation, ComputationId, CustomCall, Instruction, InstructionId, LeafRanges,
    Module, Op,
};
use opentrn_runtime::framework::Stop;
use opentrn_runtime::{Error, Fault};

use super::piece::Piece;
use super::{Action, Build, Routine, Slot, Stage};
use crate::array::Shape;

/// `python/opentrn/_jax/lowering.py` writes it, with a configuration such as `{index = 3 : ui64}`.
const CALLBACK: &str = "xla_ffi_python_cpu_callback";

/// `None` if the module has no callback.
pub(super) fn at_callbacks(module: &Module, build: Build) -> Result<Option<Routine>, Stop> {
    let mut splitter = Splitter {
        module,
        build,
        calls_host: Vec::new(),
        pieces: Cell::new(0),
    };
    for computation in &module.computations {
        let mut instructions = computation.instructions.iter();
        let calls_host = instructions.any(|instruction| splitter.is_hosts(instruction));
        splitter.calls_host.push(calls_host);
    }
    match splitter.calls_host[module.entry.index()] {
        true => splitter.routine(module.entry).map(Some),
        false => Ok(None),
    }
}

/// Where a computation's arrays come from.
pub(super) struct Flow<'a> {
    pub computation: &'a Computation,
    /// For each instruction, its arrays.
    slots: Vec<Vec<Slot>>,
    /// For each slot, the instruction that computes it, and its shape.
    makers: Vec<(InstructionId, &'a ArrayShape)>,
}

impl<'a> Flow<'a> {
    fn of(computation: &'a Computation) -> Flow<'a> {
        let mut slots: Vec<Vec<Slot>> = Vec::new();
        let mut makers = Vec::new();
        let mut ranges = LeafRanges::default();
        for (id, instruction) in computation.iter() {
            let operands = &instruction.operands;
            let own = match instruction.op {
                Op::GetTupleElement(index) => {
                    let range = ranges.of(&computation[operands[0]].shape, &[index]);
                    slots[operands[0].index()][range.expect("verified")].to_vec()
                }
                // Tokens have no arrays, so this serves for them too.
                _ if only_renames(instruction) => (operands.iter())
                    .flat_map(|operand| slots[operand.index()].clone())
                    .collect(),
                _ => {
                    let first = makers.len();
                    makers.extend(
                        instruction
                            .shape
                            .leaves()
                            .into_iter()
                            .map(|leaf| (id, leaf)),
                    );
                    (first..makers.len()).map(Slot).collect()
                }
            };
            slots.push(own);
        }
        Flow {
            computation,
            slots,
            makers,
        }
    }

    /// Empty ones too.
    pub fn slots(&self, id: InstructionId) -> &[Slot] {
        &self.slots[id.index()]
    }

    pub fn maker(&self, slot: Slot) -> InstructionId {
        self.makers[slot.0].0
    }

    pub fn shape(&self, slot: Slot) -> &'a ArrayShape {
        self.makers[slot.0].1
    }

    /// The arrays of these instructions that are not empty.
    fn arrays(&self, ids: &[InstructionId]) -> Vec<Slot> {
        let slots = ids.iter().flat_map(|&id| self.slots(id)).copied();
        slots.filter(|&slot| self.shape(slot).count() > 0).collect()
    }
}

fn only_renames(instruction: &Instruction) -> bool {
    matches!(
        instruction.op,
        Op::Tuple
            | Op::GetTupleElement(_)
            | Op::Copy
            | Op::OptimizationBarrier
            | Op::AfterAll
            | Op::AddDependency
    )
}

struct Splitter<'a> {
    module: &'a Module,
    build: Build<'a>,
    /// For each computation, whether it reaches a callback.
    calls_host: Vec<bool>,
    pieces: Cell<usize>,
}

impl Splitter<'_> {
    fn is_hosts(&self, instruction: &Instruction) -> bool {
        match &instruction.op {
            Op::CustomCall(call) => call.target == CALLBACK,
            op @ (Op::Call(_) | Op::While { .. } | Op::Conditional { .. }) => {
                (op.called().iter()).any(|callee| self.calls_host[callee.index()])
            }
            _ => false,
        }
    }

    fn routine(&self, id: ComputationId) -> Result<Routine, Stop> {
        let computation = &self.module[id];
        let flow = Flow::of(computation);
        let work: Vec<_> = (computation.iter())
            .filter(|(_, each)| !only_renames(each) && !matches!(each.op, Op::Parameter(_)))
            .map(|(id, _)| id)
            .collect();
        let is_hosts = |&id: &InstructionId| self.is_hosts(&computation[id]);

        let results = flow.arrays(&[computation.root]);
        let mut wanted: HashSet<_> = results.iter().copied().collect();
        let mut stages = Vec::new();
        for run in work.chunk_by(|a, b| !is_hosts(a) && !is_hosts(b)).rev() {
            let mut stage = if is_hosts(&run[0]) {
                self.host_stage(&flow, run[0])?
            } else {
                let mut outputs = flow.arrays(run);
                outputs.retain(|slot| wanted.contains(slot));
                if outputs.is_empty() && !run.iter().any(|&id| computation[id].has_effect) {
                    continue;
                }
                self.piece(&flow, run, outputs, &wanted)?
            };
            stage.released = stage.inputs.clone();
            stage.released.retain(|&slot| wanted.insert(slot));
            stages.push(stage);
        }
        // A report is that of a NEFF, and only a report can say what the host did.
        let executes = |stage: &Stage| matches!(stage.action, Action::Execute(_));
        if id == self.module.entry && !stages.iter().any(executes) {
            stages.push(self.piece(&flow, &[], Vec::new(), &wanted)?);
        }
        stages.reverse();
        Ok(Routine {
            slots: flow.makers.len(),
            parameters: flow.arrays(&computation.parameters),
            stages,
            results,
        })
    }

    fn piece(
        &self,
        flow: &Flow,
        run: &[InstructionId],
        outputs: Vec<Slot>,
        wanted: &HashSet<Slot>,
    ) -> Result<Stage, Stop> {
        let mut piece = Piece::new(self.module, flow);
        run.iter().for_each(|&id| piece.copy(id));
        let number = self.pieces.replace(self.pieces.get() + 1);
        let name = format!("{}_part{number}", self.module.name);
        let (module, inputs) = piece.finish(&name, &outputs, |slot| !wanted.contains(&slot));
        let model = (self.build)(&name, module.to_string().as_bytes().into())?;
        Ok(Stage {
            action: Action::Execute(Box::new(model)),
            inputs,
            released: Vec::new(),
            outputs,
            source: String::new(),
        })
    }

    fn host_stage(&self, flow: &Flow, id: InstructionId) -> Result<Stage, Stop> {
        let instruction = &flow.computation[id];
        let inputs = flow.arrays(&instruction.operands);
        let outputs = flow.arrays(&[id]);
        let shapes = |slots: &[Slot]| {
            let shapes = slots.iter().map(|&slot| Shape::of(flow.shape(slot)));
            shapes.collect()
        };
        let action = match &instruction.op {
            Op::CustomCall(call) => Action::Callback {
                index: callback_index(call)?,
                operands: shapes(&inputs),
                results: shapes(&outputs),
            },
            Op::Call(callee) => Action::Call(self.routine(*callee)?),
            Op::While { condition, body } => Action::Loop {
                condition: self.routine(*condition)?,
                body: self.routine(*body)?,
            },
            conditional => {
                let branches = conditional.called().into_iter();
                let routines = branches.map(|branch| self.routine(branch));
                Action::Branch(routines.collect::<Result<_, _>>()?)
            }
        };
        let source = instruction.metadata.as_deref().map(ToString::to_string);
        Ok(Stage {
            action,
            inputs,
            released: Vec::new(),
            outputs,
            source: source.unwrap_or_default(),
        })
    }
}

fn callback_index(call: &CustomCall) -> Result<usize, Error> {
    let config = String::from_utf8_lossy(&call.backend_config);
    let index = (config.split_once("index = "))
        .and_then(|(_, rest)| rest.split(' ').next()?.parse::<u16>().ok());
    index.map(usize::from).ok_or_else(|| {
        let message = format!("a callback's configuration has no index: {config:?}");
        Error::new(Fault::Input, message)
    })
}
