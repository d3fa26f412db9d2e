//! Lets a matmul read a narrow operand itself, and widen each tile on the way.
//!
//! A nest that only widens an input, element for element, is dropped if nothing but products read
//! its result. Each of them then reads the input at the same places. Only one operand of a product
//! is ever narrow, and the other says what it is widened to.

use index_vec::index_vec;
use opentrn_hlo::ElementType::{self, Bf16, F16, F32, S8, U8};

use crate::nest::{Access, Home, Nest, NodeOp, PerBuffer, Program, ProgramStep, Store};

pub fn run(program: &mut Program) {
    // For each buffer that is a widened input: where that starts, and the step that widens it.
    let mut sources: PerBuffer<Option<(Access, usize)>> = index_vec![None; program.buffers.len()];
    let mut written_as: PerBuffer<_> = index_vec![None; program.buffers.len()];
    let mut is_reached: PerBuffer<bool> = index_vec![false; program.buffers.len()];
    for (at, step) in program.steps.iter().enumerate() {
        let mut operands = None;
        if let ProgramStep::Nest(nest) = step {
            if let Some((from, to)) = widening(program, nest)
                && !std::mem::replace(&mut is_reached[to.buffer], true)
            {
                sources[to.buffer] = Some((from.clone(), at));
                written_as[to.buffer] = Some(to.element);
                continue;
            }
            operands = nest.product().map(|(_, it)| [&it.stationary, &it.moving]);
        }
        // Of two narrow operands, the larger stays so.
        let narrow = operands
            .into_iter()
            .flatten()
            .filter(|it| sources[it.buffer].is_some());
        let narrow = narrow.max_by_key(|it| program.buffers[it.buffer].bytes);
        // A buffer that is read in another type than it was written in has other bits.
        let narrow = narrow.filter(|it| written_as[it.buffer] == Some(it.element));
        step.for_each_access(|access, _| {
            is_reached[access.buffer] = true;
            if !narrow.is_some_and(|narrow| std::ptr::eq(narrow, access)) {
                sources[access.buffer] = None;
            }
        });
    }
    let mut is_dropped = vec![false; program.steps.len()];
    sources
        .iter()
        .flatten()
        .for_each(|&(_, at)| is_dropped[at] = true);
    let mut is_dropped = is_dropped.into_iter();
    program.steps.retain(|_| is_dropped.next() == Some(false));
    for step in &mut program.steps {
        let ProgramStep::Nest(nest) = step else {
            continue;
        };
        for node in &mut nest.nodes {
            let NodeOp::Product(product) = &mut node.op else {
                continue;
            };
            for operand in [&mut product.stationary, &mut product.moving] {
                if let Some((source, _)) = &sources[operand.buffer] {
                    operand.buffer = source.buffer;
                    operand.element = source.element;
                    operand.at.offset += source.at.offset;
                }
            }
        }
    }
}

/// Where a nest reads and writes, if all that it does is fill a temporary with an input's values in
/// a wider type.
fn widening<'a>(program: &Program, nest: &'a Nest) -> Option<(&'a Access, &'a Access)> {
    let ([Store { to, value }], [load, conversions @ ..]) = (&nest.stores[..], &nest.nodes.raw[..])
    else {
        return None;
    };
    let NodeOp::Load(from) = &load.op else {
        return None;
    };
    let is_exact = |wide: ElementType| match from.element {
        S8 | U8 => matches!(wide, Bf16 | F16 | F32),
        Bf16 | F16 => wide == F32,
        _ => false,
    };
    let buffer = &program.buffers[to.buffer];
    let widens = *value == nest.nodes.last_idx()
        && is_exact(to.element)
        && conversions
            .iter()
            .all(|it| it.op == NodeOp::Convert && is_exact(it.element));
    let is_whole = nest.reach(&to.at) * to.element.bytes() == buffer.bytes;
    let never_changes = matches!(
        program.buffers[from.buffer].home,
        Home::Input(_) | Home::Constant(_)
    );
    (widens
        && is_whole
        && never_changes
        && buffer.home == Home::Temporary
        && from.at.strides == to.at.strides)
        .then_some((from, to))
}
