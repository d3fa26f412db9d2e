//! Joins nests, so that a value goes from its producer to its consumers without leaving its tile.
//!
//! A nest waits until a later step depends on it. It is then merged into that step if it can be,
//! and otherwise put just before it. Waiting nests never depend on one another, so any order of
//! them is right.

use index_vec::index_vec;

use super::merge::merge;
use crate::nest::{Axis, Home, Nest, NodeOp, PerBuffer, PerNode, Program, ProgramStep};

/// How many steps a nest may wait. The longer it waits, the longer its operands must be kept. The
/// number is a guess.
const PATIENCE: usize = 256;
/// Fewer elements than a bank of PSUM holds cost next to nothing to store in a wider type.
const LEAST_KEPT_NARROW: usize = 128 * 512;

struct Fuser<'a> {
    program: &'a mut Program,
    /// By the position of the last step in each.
    waiting: Vec<Option<Nest>>,
    /// For each buffer, nests that were waiting when they read it, or wrote it.
    readers: PerBuffer<Vec<usize>>,
    writer: PerBuffer<Option<usize>>,
    /// For each buffer, how many accesses in the whole program still read it.
    reads: PerBuffer<usize>,
    summed: PerBuffer<bool>,
}

/// For each buffer, whether it or something made of it, element for element, is reduced.
fn summed(steps: &[ProgramStep], count: usize) -> PerBuffer<bool> {
    let mut summed = index_vec![false; count];
    for step in steps.iter().rev() {
        if let ProgramStep::Nest(nest) = step
            && nest.product().is_none()
            && (nest.axes.iter().any(Axis::is_reduced)
                || nest.stores.iter().any(|store| summed[store.to.buffer]))
        {
            nest.loads().for_each(|load| summed[load.buffer] = true);
        }
    }
    summed
}

pub fn run(program: &mut Program) {
    let steps = std::mem::take(&mut program.steps);
    let count = program.buffers.len();
    let mut reads: PerBuffer<usize> = index_vec![0; count];
    for step in &steps {
        step.for_each_access(|access, writes| reads[access.buffer] += usize::from(!writes));
    }
    let readers = index_vec![Vec::new(); count];
    let writer = index_vec![None; count];
    let mut fuser = Fuser {
        program,
        waiting: vec![None; steps.len()],
        readers,
        writer,
        reads,
        summed: summed(&steps, count),
    };
    let mut oldest = 0;
    for (at, step) in steps.into_iter().enumerate() {
        let overdue = if step.is_control() {
            at
        } else {
            at.saturating_sub(PATIENCE).max(oldest)
        };
        (std::mem::replace(&mut oldest, overdue)..overdue).for_each(|nest| fuser.release(nest));
        fuser.add(at, step);
    }
    (oldest..fuser.waiting.len()).for_each(|nest| fuser.release(nest));
}

impl Fuser<'_> {
    fn add(&mut self, at: usize, step: ProgramStep) {
        let mut earlier = Vec::new();
        step.for_each_access(|access, writes| {
            earlier.extend(self.writer[access.buffer]);
            if writes {
                earlier.append(&mut self.readers[access.buffer]);
            }
        });
        earlier.sort_unstable();
        earlier.dedup();
        let ProgramStep::Nest(mut nest) = step else {
            earlier.into_iter().for_each(|nest| self.release(nest));
            return self.program.steps.push(step);
        };
        for &position in earlier.iter().rev() {
            let Some(producer) = &self.waiting[position] else {
                continue;
            };
            if producer.product().is_some() && self.widens_for_a_sum(&nest) {
                continue;
            }
            if let Some(merged) = merge(producer, &nest) {
                merged
                    .loads()
                    .for_each(|access| self.reads[access.buffer] += 1);
                producer
                    .loads()
                    .chain(nest.loads())
                    .for_each(|access| self.reads[access.buffer] -= 1);
                self.waiting[position] = None;
                nest = merged;
            }
        }
        earlier.into_iter().for_each(|nest| self.release(nest));
        self.prune(&mut nest);
        nest.loads()
            .for_each(|access| self.readers[access.buffer].push(at));
        nest.stores
            .iter()
            .for_each(|store| self.writer[store.to.buffer] = Some(at));
        let awaited = nest
            .stores
            .iter()
            .any(|store| self.reads[store.to.buffer] > 0);
        self.waiting[at] = Some(nest);
        if !awaited {
            self.release(at);
        }
    }

    /// Whether a nest only widens a value that must be stored anyway, on its way to a reduction, as
    /// a norm does. A matmul's epilogue would have to store the wide values too.
    fn widens_for_a_sum(&self, nest: &Nest) -> bool {
        let ([from, to], [store]) = (&nest.nodes.raw[..], &nest.stores[..]) else {
            return false;
        };
        to.op == NodeOp::Convert
            && nest.extent(|_| true) >= LEAST_KEPT_NARROW
            && from.element.bytes() < to.element.bytes()
            && from.loads().any(|load| self.reads[load.buffer] > 1)
            && self.summed[store.to.buffer]
    }

    fn release(&mut self, position: usize) {
        if let Some(nest) = self.waiting[position]
            .take()
            .filter(|nest| !nest.stores.is_empty())
        {
            self.program.steps.push(ProgramStep::Nest(nest));
        }
    }

    /// Drops the stores that nothing reads, and the nodes that only they needed.
    fn prune(&mut self, nest: &mut Nest) {
        let buffers = &self.program.buffers;
        nest.stores.retain(|store| {
            self.reads[store.to.buffer] > 0 || buffers[store.to.buffer].home != Home::Temporary
        });
        let needed = nest.needed(nest.stores.iter().map(|store| store.value), |_| false);
        if !needed.contains(&false) {
            return;
        }
        let mut new_ids = PerNode::with_capacity(needed.len());
        for (mut node, needed) in std::mem::take(&mut nest.nodes).into_iter().zip(needed) {
            new_ids.push(nest.nodes.next_idx());
            if needed {
                node.operands
                    .iter_mut()
                    .for_each(|operand| *operand = new_ids[*operand]);
                nest.nodes.push(node);
            } else {
                node.loads()
                    .for_each(|access| self.reads[access.buffer] -= 1);
            }
        }
        nest.stores
            .iter_mut()
            .for_each(|store| store.value = new_ids[store.value]);
    }
}
