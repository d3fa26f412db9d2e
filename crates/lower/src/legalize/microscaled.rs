//! Finds the dots that trn3's MX matmul can do.
//!
//! An operand qualifies if it is fp8 or fp4, widened, and multiplied by powers of two in `f8e8m0fnu`
//! that each serve 32 neighbours along the depth. That is how `lax.scaled_dot` is written out, and
//! how it is written by hand. The other operand may lack scales. The search looks at the source's
//! instructions, since their expansions no longer show the types.

use opentrn_backend::ir::Chip;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;
use opentrn_isa::{Generation, rules};

use super::graph::Context;
use super::value::V;
use crate::nest::{QUAD, SCALED_BLOCK};

/// Only legalisation makes it. Its `backend_config` names the two formats. Its operands are bytes:
/// for each side the values `[batch, own, quads, bytes]`, then the scales `[batch, own, blocks]`.
pub const TARGET: &str = "opentrn.microscaled";

/// The byte of a scale of 1.
const UNIT_SCALE: u64 = 127;
/// The narrowest strips of both operands, at this depth, take a third of SBUF.
const MOST_DEPTH: usize = 1 << 15;

/// Whether the module's dots may use it. A kernel may need the chip in the mode for the older e4m3.
pub fn is_possible(module: &Module, chip: &Chip) -> bool {
    let mut instructions = (module.computations.iter()).flat_map(|each| &each.instructions);
    chip.generation >= Generation::Trn3
        && !instructions.any(
            |it| matches!(&it.op, Op::CustomCall(call) if call.target == super::kernel::TARGET),
        )
}

/// The value of a source instruction, if it is such a dot. `values` are those before it.
pub fn value<'a>(
    context: &Context,
    id: ComputationId,
    position: InstructionId,
    values: &[Vec<V<'a>>],
) -> Option<V<'a>> {
    let computation = &context.source[id];
    let instruction = &computation[position];
    let Op::Dot(dims) = &instruction.op else {
        return None;
    };
    let shape = instruction.array();
    let (&[left_depth], &[right_depth]) = (&dims.lhs_contracting[..], &dims.rhs_contracting[..])
    else {
        return None;
    };
    if !context.has_microscaling || !matches!(shape.element, Bf16 | F32) || shape.count() == 0 {
        return None;
    }
    let source = Source {
        computation,
        values,
    };
    let left = source.operand(instruction.operands[0], left_depth)?;
    let right = source.operand(instruction.operands[1], right_depth)?;
    let depth = left.values.dims()[left_depth];
    let has_scales = left.scales.is_some() || right.scales.is_some();
    if !has_scales || !(1..=MOST_DEPTH).contains(&depth) {
        return None;
    }
    let call = CustomCall {
        target: TARGET.into(),
        backend_config: format!("{} {}", left.values.element(), right.values.element()).into(),
        called: Vec::new(),
        has_side_effect: false,
    };
    let [left, left_scales] = left.arranged(&dims.lhs_batch, left_depth);
    let [right, right_scales] = right.arranged(&dims.rhs_batch, right_depth);
    // The instruction takes an even number of rows.
    let rows = left.dims()[1];
    let spare = (rows % 2) as i64;
    let [left, left_scales] = [left, left_scales].map(|x| x.pad_dim(1, 0, spare, 0));
    let result = ArrayShape::new(
        shape.element,
        [left.dims()[0], left.dims()[1], right.dims()[1]],
    );
    let operands = [left, left_scales, right, right_scales];
    let product = left
        .graph
        .push(Op::CustomCall(call.into()), result, &operands);
    Some(product.slice(1, 0..rows).reshape(&shape.dims))
}

struct Source<'s, 'a> {
    computation: &'s Computation,
    values: &'s [Vec<V<'a>>],
}

struct Scaled<'a> {
    values: V<'a>,
    /// Bytes, with the shape of the values but for the depth.
    scales: Option<V<'a>>,
}

impl<'a> Source<'_, 'a> {
    /// Looks through conversions to types that hold every value and every scale.
    fn before_widening(&self, mut id: InstructionId) -> InstructionId {
        while self.computation[id].op == Op::Convert
            && matches!(self.computation[id].array().element, Bf16 | F32)
        {
            id = self.computation[id].operands[0];
        }
        id
    }

    fn narrow(&self, id: InstructionId) -> Option<V<'a>> {
        let x = self.values[self.before_widening(id).index()][0];
        matches!(x.element(), F8E4M3Fn | F8E5M2 | F4E2M1Fn).then_some(x)
    }

    fn operand(&self, id: InstructionId, depth: usize) -> Option<Scaled<'a>> {
        if let Some(values) = self.narrow(id) {
            return Some(Scaled {
                values,
                scales: None,
            });
        }
        let mut product = &self.computation[self.before_widening(id)];
        // The blocks may be a dimension of their own while they are scaled.
        if product.op == Op::Reshape {
            product = &self.computation[self.before_widening(product.operands[0])];
        }
        if product.op != Op::Binary(BinaryOp::Multiply)
            || !matches!(product.array().element, Bf16 | F32)
        {
            return None;
        }
        let dims = &self.computation[id].array().dims;
        [[0, 1], [1, 0]].into_iter().find_map(|[values, scales]| {
            Some(Scaled {
                values: self
                    .narrow_reshaped(product.operands[values])?
                    .reshape(dims),
                scales: Some(self.scales(product.operands[scales], dims, depth)?),
            })
        })
    }

    fn narrow_reshaped(&self, id: InstructionId) -> Option<V<'a>> {
        self.narrow(self.before_reshaping(id))
    }

    fn before_reshaping(&self, mut id: InstructionId) -> InstructionId {
        id = self.before_widening(id);
        while self.computation[id].op == Op::Reshape {
            id = self.before_widening(self.computation[id].operands[0]);
        }
        id
    }

    /// One for each block, if the array, seen with `dims`, repeats each along a block of the depth.
    fn scales(&self, id: InstructionId, dims: &[usize], depth: usize) -> Option<V<'a>> {
        let id = self.before_reshaping(id);
        let Op::Broadcast { dimensions } = &self.computation[id].op else {
            return None;
        };
        // In row-major order, a block's elements are `inner` apart.
        let inner: usize = dims[depth + 1..].iter().product();
        let own = &self.computation[id].array().dims;
        let repeats = (0..own.len()).any(|dim| {
            !dimensions.contains(&dim)
                && own[dim].is_multiple_of(SCALED_BLOCK)
                && own[dim + 1..].iter().product::<usize>() == inner
        });
        if !repeats || !dims[depth].is_multiple_of(SCALED_BLOCK) {
            return None;
        }
        let bytes = self.scale_bytes(id)?;
        let blocks = bytes.reshape(&[
            bytes.count() / SCALED_BLOCK / inner.max(1),
            SCALED_BLOCK,
            inner,
        ]);
        let mut dims = dims.to_vec();
        dims[depth] /= SCALED_BLOCK;
        Some(blocks.index(1, 0).reshape(&dims))
    }

    /// The bytes of an array that is `f8e8m0fnu`, moved about and widened.
    fn scale_bytes(&self, mut id: InstructionId) -> Option<V<'a>> {
        let mut moves = Vec::new();
        let bytes = loop {
            let instruction = &self.computation[self.before_widening(id)];
            let x = self.values[self.before_widening(id).index()][0];
            match instruction.op {
                _ if x.element() == F8E8M0Fnu => break x.as_stored(),
                Op::Reshape | Op::Broadcast { .. } | Op::Transpose { .. } => {
                    moves.push(instruction)
                }
                _ => return None,
            }
            id = instruction.operands[0];
        };
        let moved = |x: V<'a>, by: &Instruction| {
            x.graph
                .emit(by.op.clone(), by.array().with_element(U8), &[x])
        };
        Some(moves.into_iter().rev().fold(bytes, moved))
    }
}

impl<'a> Scaled<'a> {
    /// The two operands of the call. The depth is filled up with zeros.
    fn arranged(&self, batch: &[usize], depth: usize) -> [V<'a>; 2] {
        let dims = self.values.dims();
        let own = (0..dims.len()).filter(|dim| *dim != depth && !batch.contains(dim));
        let order = Vec::from_iter(batch.iter().copied().chain(own).chain([depth]));
        let batches: usize = batch.iter().map(|&dim| dims[dim]).product();
        let count = self.values.count() / batches / dims[depth];
        let filled = dims[depth].next_multiple_of(rules::QUADRANT as usize * QUAD);
        let matrices = |x: V<'a>, length: usize, fill: u64| {
            let own = x.dims()[depth];
            let x = x.transpose(&order).reshape(&[batches, count, own]);
            x.pad_dim(2, 0, (length - own) as i64, fill)
        };
        let mut quads = matrices(self.values.as_stored(), filled, 0).reshape(&[
            batches,
            count,
            filled / QUAD,
            QUAD,
        ]);
        if self.values.element() == F4E2M1Fn {
            // Each even byte takes the next one's value into its high half.
            let words = quads.bitcast(U32);
            quads = (words | (words >> 4)).bitcast(U8).every(3, 0, 2, 2);
        }
        let blocks = filled / SCALED_BLOCK;
        let units = || {
            quads
                .graph
                .splat(&ArrayShape::new(U8, [batches, count, blocks]), UNIT_SCALE)
        };
        [
            quads,
            self.scales
                .map_or_else(units, |scales| matrices(scales, blocks, UNIT_SCALE)),
        ]
    }
}
