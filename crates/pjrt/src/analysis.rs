//! What a program costs on one device, and the memory that it takes there.

use opentrn_hlo::{BinaryOp, Computation, Instruction, Op, UnaryOp, pick};
use opentrn_neff::{Core, VariableKind};
use opentrn_runtime::{Error, Model, TensorSpec};

use crate::array::Shape;
use crate::program::RankProgram;

/// The graph's, counted as XLA counts: a loop's body once, and the dearest branch.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub flops: f64,
    pub transcendentals: f64,
    /// As if each operation read its operands from memory and wrote its result there.
    pub bytes_accessed: f64,
}

impl Cost {
    fn merge(self, other: Cost, both: fn(f64, f64) -> f64) -> Cost {
        Cost {
            flops: both(self.flops, other.flops),
            transcendentals: both(self.transcendentals, other.transcendentals),
            bytes_accessed: both(self.bytes_accessed, other.bytes_accessed),
        }
    }

    fn plus(self, other: Cost) -> Cost {
        self.merge(other, |a, b| a + b)
    }
}

/// In bytes.
pub struct MemoryUse {
    pub code: usize,
    pub arguments: usize,
    pub results: usize,
    /// Those of results that take over an argument's memory.
    pub aliased: usize,
    /// Scratch memory in HBM.
    pub temporary: usize,
}

impl RankProgram {
    pub fn cost(&self) -> Result<Cost, Error> {
        let module = opentrn_hlo::read(&self.hlo)?;
        let mut costs = Vec::new();
        for computation in &module.computations {
            let each = computation.instructions.iter();
            let each = each.map(|instruction| cost(computation, instruction, &costs));
            costs.push(each.fold(Cost::default(), Cost::plus));
        }
        Ok(costs[module.entry.index()])
    }

    pub fn memory_use(&self) -> MemoryUse {
        let models = self.routine.models();
        let cores = || models.iter().flat_map(|model| &model.neff().cores);
        let aliased = |model: &Model| {
            let outputs = model.outputs().iter().filter(|spec| spec.alias.is_some());
            outputs.map(TensorSpec::bytes).sum()
        };
        MemoryUse {
            code: cores().map(code_bytes).sum(),
            arguments: self.arguments.iter().map(Shape::bytes).sum(),
            results: self.results.iter().map(Shape::bytes).sum(),
            aliased: if let [only] = models[..] {
                aliased(only)
            } else {
                0
            },
            temporary: cores().map(scratch_bytes).max().unwrap_or(0),
        }
    }
}

/// Instructions and constants.
fn code_bytes(core: &Core) -> usize {
    let constants = (core.variables.iter())
        .filter(|variable| matches!(variable.kind, VariableKind::File(_)))
        .map(|variable| variable.size as usize);
    let streams = core.streams.iter().map(|stream| stream.len());
    streams.chain(constants).sum()
}

fn scratch_bytes(core: &Core) -> usize {
    let mut shared = 0;
    let mut apart = 0;
    for variable in &core.variables {
        match variable.kind {
            VariableKind::Virtual { offset } => shared = shared.max(offset + variable.size),
            VariableKind::TmpBuf => apart += variable.size,
            _ => {}
        }
    }
    (shared + apart) as usize
}

/// `callees` has the costs of the earlier computations.
fn cost(computation: &Computation, instruction: &Instruction, callees: &[Cost]) -> Cost {
    let called = instruction.op.called().into_iter();
    let called = called.map(|callee| callees[callee.index()]);
    let count = |instruction: &Instruction| {
        let arrays = instruction.shape.leaves();
        arrays.first().map_or(0.0, |array| array.count() as f64)
    };
    let operand = |position: usize| &computation[instruction.operands[position]];
    let elements = count(instruction);
    let mut cost = Cost::default();
    // How often its scalar computation is applied.
    let mut applications = 0.0;
    match &instruction.op {
        Op::Parameter(_) | Op::Constant(_) | Op::Tuple | Op::GetTupleElement(_) => return cost,
        Op::Call(_) | Op::Fusion(_) | Op::While { .. } => return called.fold(cost, Cost::plus),
        Op::Conditional { .. } => return called.fold(cost, |a, b| a.merge(b, f64::max)),
        Op::Dot(dims) => {
            let depth = pick(&operand(0).array().dims, &dims.lhs_contracting);
            cost.flops = 2.0 * elements * depth.iter().product::<usize>() as f64;
        }
        Op::Convolution(dims) => {
            let features = operand(1).array().dims[dims.kernel_output_feature].max(1);
            cost.flops = 2.0 * elements * count(operand(1)) / features as f64;
        }
        Op::Reduce { .. } => applications = (count(operand(0)) - elements).max(0.0),
        Op::ReduceWindow { window, .. } => {
            let size: f64 = window.iter().map(|dim| dim.size as f64).product();
            applications = elements * (size - 1.0);
        }
        Op::Scatter(_) => applications = count(operand(instruction.operands.len() - 1)),
        Op::Map(_) | Op::Collective(_) => applications = elements,
        Op::Sort { .. } => cost.flops = elements * elements.max(1.0).log2().ceil(),
        op if is_transcendental(op) => cost.transcendentals = elements,
        op if op.is_elementwise() => cost.flops = elements,
        _ => {}
    }
    for each in called {
        cost.flops += applications * each.flops;
        cost.transcendentals += applications * each.transcendentals;
    }
    let touched = instruction.operands.iter().map(|&id| &computation[id]);
    let arrays = (touched.chain([instruction])).flat_map(|each| each.shape.leaves());
    cost.bytes_accessed = arrays.map(|array| array.bytes() as f64).sum();
    cost
}

fn is_transcendental(op: &Op) -> bool {
    use UnaryOp::*;
    matches!(
        op,
        Op::Binary(BinaryOp::Power | BinaryOp::Atan2)
            | Op::Unary(Exp | Exp2 | Expm1 | Log | Log1p | Log2)
            | Op::Unary(Logistic | Erf | Sqrt | Rsqrt | Cbrt)
            | Op::Unary(Sin | Cos | Tan | Asin | Acos | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh)
    )
}
