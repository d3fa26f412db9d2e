//! Lets a matmul read a narrow operand itself, and widen each tile on the way.
//!
//! A nest that only widens an input, element for element, is dropped if nothing but products read
//! its result. Each of them then reads the input at the same places. Products of narrow floats are
//! exact in fp32, so it does not matter how far they are widened.

use index_vec::index_vec;
use opentrn_hlo::ElementType::{self, Bf16, F16, F32, S8, U8};
use rustc_hash::FxHashMap;

use crate::nest::{
    Access, Home, Nest, NestBufferId, NodeOp, PerBuffer, Program, ProgramStep, Store,
};

/// A temporary that holds an input's values in a wider type.
#[derive(Clone)]
struct Widened {
    source: Access,
    element: ElementType,
    /// The step that makes it.
    step: usize,
}

pub fn run(program: &mut Program) {
    let sources = widened_operands(program);
    let mut is_dropped = vec![false; program.steps.len()];
    sources
        .iter()
        .flatten()
        .for_each(|it| is_dropped[it.step] = true);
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
                if let Some(Widened { source, .. }) = &sources[operand.buffer] {
                    operand.buffer = source.buffer;
                    operand.element = source.element;
                    operand.at.offset += source.at.offset;
                }
            }
        }
    }
}

/// Those that only products read, and at a time when the input still has those values.
fn widened_operands(program: &Program) -> PerBuffer<Option<Widened>> {
    let mut sources: PerBuffer<Option<Widened>> = index_vec![None; program.buffers.len()];
    let mut is_reached: PerBuffer<bool> = index_vec![false; program.buffers.len()];
    let is_fixed = |buffer: NestBufferId| {
        matches!(
            program.buffers[buffer].home,
            Home::Input(_) | Home::Constant(_)
        )
    };
    // The windows on inputs that this straight run of steps has opened, and where.
    let mut opened = FxHashMap::default();
    for (at, step) in program.steps.iter().enumerate() {
        let holds = |source: &Access, since: usize| {
            is_fixed(source.buffer) || opened.get(&source.buffer).is_some_and(|&open| open < since)
        };
        let mut narrow = Vec::new();
        if let ProgramStep::Nest(nest) = step {
            if let Some((from, to)) = widening(program, nest).filter(|(from, _)| holds(from, at))
                && !std::mem::replace(&mut is_reached[to.buffer], true)
            {
                sources[to.buffer] = Some(Widened {
                    source: from.clone(),
                    element: to.element,
                    step: at,
                });
                continue;
            }
            narrow.extend(
                nest.product()
                    .into_iter()
                    .flat_map(|(_, it)| [&it.stationary, &it.moving]),
            );
        }
        narrow.retain(|operand| {
            let widened = sources[operand.buffer].as_ref();
            widened.is_some_and(|it| it.element == operand.element && holds(&it.source, it.step))
        });
        // Neither of bf16 and f16 holds the other.
        let stored = |it: &Access| Some(sources[it.buffer].as_ref()?.source.element);
        if let [a, b] = narrow[..]
            && matches!(
                [a, b].map(stored),
                [Some(Bf16), Some(F16)] | [Some(F16), Some(Bf16)]
            )
        {
            narrow.pop();
        }
        step.for_each_access(|access, _| {
            is_reached[access.buffer] = true;
            if !narrow.iter().any(|narrow| std::ptr::eq(*narrow, access)) {
                sources[access.buffer] = None;
            }
        });
        match step {
            ProgramStep::Open(it) if it.under().iter().all(|start| is_fixed(start.buffer)) => {
                _ = opened.insert(it.window.buffer, at)
            }
            ProgramStep::Open(it) | ProgramStep::Close(it) => _ = opened.remove(&it.window.buffer),
            _ if step.is_control() => opened.clear(),
            _ => {}
        }
    }
    sources
}

/// Where a nest reads and writes, if all that it does is fill a temporary with values in a wider
/// type.
fn widening<'a>(program: &Program, nest: &'a Nest) -> Option<(&'a Access, &'a Access)> {
    let ([Store { to, value }], [load, conversions @ ..]) = (&nest.stores[..], &nest.nodes.raw[..])
    else {
        return None;
    };
    let NodeOp::Load(from) = &load.op else {
        return None;
    };
    let is_exact = |wide: ElementType| match from.element {
        Bf16 | F16 => wide == F32,
        byte => {
            (matches!(byte, S8 | U8) || byte.fp8().is_some()) && matches!(wide, Bf16 | F16 | F32)
        }
    };
    let buffer = &program.buffers[to.buffer];
    let widens = *value == nest.nodes.last_idx()
        && is_exact(to.element)
        && conversions
            .iter()
            .all(|it| it.op == NodeOp::Convert && is_exact(it.element));
    let is_whole = nest.reach(&to.at) * to.element.bytes() == buffer.bytes;
    (widens && is_whole && buffer.home == Home::Temporary && from.at.strides == to.at.strides)
        .then_some((from, to))
}
