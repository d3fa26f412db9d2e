//! A copy of a graph that rounds a little worse than a sound NEFF does.
//!
//! The difference between its results and the graph's shows how much this graph magnifies rounding
//! on these inputs. Only the operands of inexact operations are rounded, so a graph that moves,
//! compares or sorts gets no allowance.

use opentrn_hlo::{
    BinaryOp, Computation, ElementType, Instruction, InstructionId, KnownCall, Module, Op, UnaryOp,
};

use crate::flow::FlowStep;

/// Rounding to so many bits errs by up to 6e-5, about as the activation tables do.
const FP32_BITS: u32 = 13;
/// As many as the widest type has, so that no value overflows.
const EXPONENT_BITS: u32 = 11;

#[derive(Clone, Copy)]
pub struct Coarseness {
    /// Whether the NEFF does its fp32 work in bf16.
    pub narrow_all: bool,
    /// How many more bits to drop.
    pub extra: u32,
}

impl Coarseness {
    /// The mantissa bits to keep of an operand of this type, or `None` to keep them all.
    fn bits(
        self,
        instruction: &Instruction,
        is_approximate: bool,
        operand: ElementType,
    ) -> Option<u32> {
        let own = match operand.mantissa_bits() {
            wide if wide > FP32_BITS && self.narrow_all => ElementType::Bf16.mantissa_bits(),
            own => own,
        };
        let is_narrow = own <= FP32_BITS;
        let bits = match &instruction.op {
            _ if !operand.is_float() => return None,
            _ if is_approximate && !is_narrow => FP32_BITS,
            // A compiler may keep a narrow value wide, or round it at another place.
            op if is_narrow && operand.bytes() > 1 && (is_approximate || is_rounded(op)) => own - 1,
            Op::Convert
                if (1..own.min(FP32_BITS))
                    .contains(&instruction.array().element.mantissa_bits()) =>
            {
                instruction.array().element.mantissa_bits() + 1
            }
            _ => return None,
        };
        Some(bits.saturating_sub(self.extra))
    }

    pub fn applied_to(self, module: &Module) -> Module {
        let mut is_scalar_function = vec![false; module.computations.len()];
        for instruction in module
            .computations
            .iter()
            .flat_map(|computation| &computation.instructions)
        {
            if !matches!(
                instruction.op,
                Op::Call(_) | Op::Fusion(_) | Op::While { .. } | Op::Conditional { .. }
            ) {
                instruction
                    .op
                    .called()
                    .iter()
                    .for_each(|callee| is_scalar_function[callee.index()] = true);
            }
        }
        let mut coarse = module.clone();
        for (computation, _) in coarse
            .computations
            .iter_mut()
            .zip(is_scalar_function)
            .filter(|(_, is)| !is)
        {
            *computation = self.computation(module, computation);
        }
        coarse
    }

    fn computation(self, module: &Module, old: &Computation) -> Computation {
        let mut new = Computation {
            name: old.name.clone(),
            ..Computation::default()
        };
        let mut moved: Vec<InstructionId> = Vec::with_capacity(old.instructions.len());
        for instruction in &old.instructions {
            let is_approximate = is_approximate(
                module,
                FlowStep {
                    computation: old,
                    instruction,
                    operands: Vec::new(),
                },
            );
            let mut operands = Vec::new();
            for &operand in &instruction.operands {
                let array = old[operand].shape.as_array();
                let mut id = moved[operand.index()];
                // A constant may be an exponent, or the neutral start of a reduction.
                if let Some(array) = array.filter(|_| !is_constant(old, operand))
                    && let Some(mantissa_bits) =
                        self.bits(instruction, is_approximate, array.element)
                {
                    let round = Op::ReducePrecision {
                        exponent_bits: EXPONENT_BITS,
                        mantissa_bits,
                    };
                    id = new.push(instruction.derive(round, array.clone(), vec![id]));
                }
                operands.push(id);
            }
            moved.push(new.push(Instruction {
                operands,
                ..instruction.clone()
            }));
        }
        new.parameters = old.parameters.iter().map(|id| moved[id.index()]).collect();
        new.root = moved[old.root.index()];
        new
    }
}

fn is_constant(computation: &Computation, id: InstructionId) -> bool {
    match &computation[id] {
        Instruction {
            op: Op::Broadcast { .. },
            operands,
            ..
        } => {
            matches!(computation[operands[0]].op, Op::Constant(_))
        }
        Instruction { op, .. } => matches!(op, Op::Constant(_)),
    }
}

/// Whether the result depends on a table or on the order of a sum.
fn is_approximate(module: &Module, step: FlowStep) -> bool {
    use UnaryOp::*;
    let accumulates = |reducer| {
        matches!(
            module[reducer].as_binary(),
            Some(BinaryOp::Add | BinaryOp::Multiply)
        )
    };
    match &step.instruction.op {
        Op::CustomCall(_) => !matches!(
            step.known_call(),
            Some(KnownCall::Identity | KnownCall::TopK { .. } | KnownCall::ArgExtreme { .. })
        ),
        op @ (Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Scatter(_) | Op::Collective(_)) => {
            op.called().into_iter().any(accumulates)
        }
        Op::Unary(op) => !matches!(
            op,
            Abs | Negate
                | Sign
                | Real
                | Imag
                | IsFinite
                | Floor
                | Ceil
                | RoundNearestAfz
                | RoundNearestEven
        ),
        Op::Binary(op) => matches!(op, BinaryOp::Divide | BinaryOp::Power | BinaryOp::Atan2),
        Op::Dot(_) | Op::Convolution(_) | Op::Cholesky { .. } | Op::TriangularSolve(_) => true,
        Op::BatchNormTraining(_) | Op::BatchNormInference(_) | Op::BatchNormGrad(_) => true,
        _ => false,
    }
}

/// Whether the result is rounded once.
fn is_rounded(op: &Op) -> bool {
    matches!(
        op,
        Op::Binary(BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply)
    )
}
