//! Gives a core its own copy of the operands from which a large value is spread.
//!
//! A fusion computes such a value later than its nest did, and a gradient computes it again. By then
//! either core may have put something else in the memory that they share.

use crate::nest::{
    Access, Affine, Axis, AxisKind, Buffer, Home, Nest, NodeOp, PerAxis, PerBuffer, Program,
    ProgramStep, Store,
};

/// A result of so many times its operands' elements makes their copies cheap, even if no fusion
/// comes of it. Attention's scores have that from eight times as many keys as a head is wide.
const LEAST_GROWTH: usize = 4;

pub fn copy_shared_operands(program: &mut Program) {
    let Program { buffers, steps, .. } = program;
    if !buffers.iter().any(|it| matches!(it.home, Home::Shared(_))) {
        return;
    }
    for mut step in std::mem::take(steps) {
        if let ProgramStep::Nest(nest) = &mut step
            && let Some((id, product)) = nest.product()
            && product.slides.is_empty()
        {
            let mut product = product.clone();
            let operands = nest.reach(&product.stationary.at) + nest.reach(&product.moving.at);
            let spreads = nest.extent(|axis| !axis.is_reduced()) >= LEAST_GROWTH * operands;
            for operand in [&mut product.stationary, &mut product.moving] {
                if spreads && matches!(buffers[operand.buffer].home, Home::Shared(_)) {
                    steps.push(ProgramStep::Nest(copied(nest, operand, buffers)));
                }
            }
            nest.nodes[id].op = NodeOp::Product(Box::new(product));
        }
        steps.push(step);
    }
}

/// A nest that packs what `operand` reaches into a new buffer, to which that then leads.
fn copied(nest: &Nest, operand: &mut Access, buffers: &mut PerBuffer<Buffer>) -> Nest {
    let strides = &operand.at.strides;
    let mut moving: PerAxis<usize> = (0..strides.len()).filter(|&it| strides[it] != 0).collect();
    moving.sort_by_key(|&axis| strides[axis].abs());
    let mut copy = Nest::default();
    copy.axes
        .resize(strides.len(), Axis::new(1, AxisKind::Plain));
    let mut at = Affine::constant(0, strides.len());
    let mut count = 1;
    for axis in moving {
        copy.axes[axis].size = nest.axes[axis].size;
        at.strides[axis] = count as i64;
        count *= nest.axes[axis].size;
    }
    let element = operand.element;
    let buffer = buffers.push(Buffer {
        home: Home::Temporary,
        bytes: count * element.bytes(),
    });
    let to = Access {
        buffer,
        element,
        at,
    };
    let from = std::mem::replace(operand, to.clone());
    let value = copy.push(NodeOp::Load(from), element, &[], nest.nodes[0].origin);
    copy.stores.push(Store { value, to });
    copy.simplify_axes();
    copy
}
