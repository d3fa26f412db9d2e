//! Changes how small temporaries lie, so that large arrays can be reached as they are.
//!
//! - Weights that are [transposed in squares](crate::tile::squares) have their depth in lanes. The
//!   other operand gets its depth outermost, so that each lane of it is one run.
//! - The partitions hold one axis. Two short ones, such as positions and sequences, cannot be
//!   joined while a small operand depends on only one, so that operand is repeated along the other.

use index_vec::index_vec;
use opentrn_backend::ir::Chip;
use rustc_hash::FxHashMap;

use crate::nest::{
    Access, Affine, Axis, AxisKind, Buffer, Home, Nest, NestBufferId, NodeOp, PerAxis, PerBuffer,
    Program, ProgramStep, Store,
};
use crate::tile::squares;

/// An operand is repeated only if the nest has so many times the points of the copy. A guess.
const LEAST_USES: usize = 4;

pub fn run(program: &mut Program, chip: &Chip) {
    if !chip.transpose_mode {
        put_depths_outermost(program, chip);
    }
    join_short_axes(program);
}

/// If one operand of a nest's product comes in squares: the other, the depth's axis and its lanes.
pub fn beside_squares<'a>(
    program: &Program,
    nest: &'a Nest,
    chip: &Chip,
) -> Option<(&'a Access, usize, usize)> {
    let (_, product) = nest.product().filter(|(_, it)| it.slides.is_empty())?;
    let mut operands = [&product.stationary, &product.moving];
    operands.sort_by_key(|it| nest.reach(&it.at));
    let [small, large] = operands;
    let is_depth = |&axis: &usize| nest.axes[axis].is_reduced() && large.at.strides[axis] == 1;
    let depth = (0..nest.axes.len()).find(is_depth)?;
    let lanes = squares::lanes(chip, nest.axes[depth].size, large.element.bytes())?;
    (program.buffers[large.buffer].home != Home::Temporary).then_some((small, depth, lanes))
}

/// The same places in a matrix of `[rows, columns]` that has been transposed, if they are affine.
fn turned(nest: &Nest, at: &Affine, [rows, columns]: [i64; 2]) -> Option<Affine> {
    let steps = at.strides.iter().zip(&nest.axes);
    let reach = steps.map(|(stride, axis)| stride % columns * (axis.size as i64 - 1));
    let fits = at.strides.iter().all(|&stride| stride >= 0)
        && at.offset % columns + reach.sum::<i64>() < columns;
    let moved = |place: i64| place % columns * rows + place / columns;
    fits.then(|| Affine {
        offset: moved(at.offset),
        strides: at.strides.iter().copied().map(moved).collect(),
    })
}

/// A product writes its result as easily one way as the other. What it loads beside that result is
/// turned too.
fn put_depths_outermost(program: &mut Program, chip: &Chip) {
    let mut users: PerBuffer<Vec<usize>> = index_vec![Vec::new(); program.buffers.len()];
    let mut pending = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        step.for_each_access(|access, _| users[access.buffer].push(at));
        if let ProgramStep::Nest(nest) = step
            && let Some((operand, depth, _)) = beside_squares(program, nest, chip)
            && operand.at.strides[depth] == 1
        {
            pending.push((operand.clone(), nest.axes[depth].size));
        }
    }
    while let Some((operand, columns)) = pending.pop() {
        let mut steps = std::mem::take(&mut users[operand.buffer]);
        steps.dedup();
        let Buffer { home, bytes } = &program.buffers[operand.buffer];
        let row_bytes = columns * operand.element.bytes();
        let shape = [bytes / row_bytes, columns].map(|size| size as i64);
        let is_own = |access: &Access| access.buffer == operand.buffer;
        let with_turned = |&at: &usize| {
            let ProgramStep::Nest(nest) = &program.steps[at] else {
                return None;
            };
            nest.product().filter(|(_, it)| it.slides.is_empty())?;
            let mut new = nest.clone();
            for access in new.accesses_mut().filter(|it| is_own(it)) {
                (access.element == operand.element).then_some(())?;
                access.at = turned(nest, &access.at, shape)?;
            }
            Some(new)
        };
        let is_matrix = *home == Home::Temporary && bytes.is_multiple_of(row_bytes);
        let nests = is_matrix.then(|| steps.iter().map(with_turned).collect::<Option<Vec<_>>>());
        for (&at, new) in steps.iter().zip(nests.flatten().unwrap_or_default()) {
            let old = std::mem::replace(&mut program.steps[at], ProgramStep::Nest(new));
            let ProgramStep::Nest(old) = old else {
                continue;
            };
            for store in old.stores.iter().filter(|it| is_own(&it.to)) {
                let alike = old.loads().filter(|load| load.at == store.to.at);
                pending.extend(alike.map(|load| (load.clone(), columns)));
            }
        }
    }
}

/// The size of axis 1, if it and axis 0 would fill more partitions as one, and only small loads
/// keep them apart.
fn inner_of_joinable(program: &Program, nest: &Nest) -> Option<usize> {
    let is_plain = |axis: &Axis| axis.kind == AxisKind::Plain && axis.size < Chip::PARTITIONS;
    let has_iota = nest.nodes.iter().any(|it| matches!(it.op, NodeOp::Iota(_)));
    let [outer, inner] = [nest.axes.first()?, nest.axes.get(1)?].map(|axis| axis.size);
    let joins = |it: &Access| it.at.strides[0] == it.at.strides[1] * inner as i64;
    let points = nest.extent(|_| true);
    let is_small = |it: &Access| {
        program.buffers[it.buffer].home != Home::Window
            && it.at.strides[1] == 0
            && LEAST_USES * inner * nest.reach(&it.at) <= points
    };
    let is_on_chip = |it: &Access| program.buffers[it.buffer].home == Home::Temporary;
    let suits = nest.axes.iter().all(is_plain)
        && nest.product().is_none()
        && !has_iota
        && outer * inner >= Chip::PARTITIONS
        && nest.stores.iter().all(|store| joins(&store.to))
        && nest.loads().all(|load| joins(load) || is_small(load))
        && (nest.loads()).any(|load| is_on_chip(load) && nest.reach(&load.at) == points);
    suits.then_some(inner)
}

/// A nest that copies what a load reaches to a new buffer, once for each index of axis 1.
fn repeating(nest: &Nest, load: &Access, buffers: &mut PerBuffer<Buffer>) -> (Nest, Access) {
    let mut copy = Nest {
        axes: nest.axes.clone(),
        ..Nest::default()
    };
    let mut at = Affine::constant(0, nest.axes.len());
    let mut count = 1;
    for (number, axis) in copy.axes.iter_mut().enumerate().rev() {
        match number == 1 || load.at.strides[number] != 0 {
            true => at.strides[number] = count as i64,
            false => axis.size = 1,
        }
        count *= axis.size;
    }
    let element = load.element;
    let buffer = buffers.push(Buffer {
        home: Home::Temporary,
        bytes: count * element.bytes(),
    });
    let to = Access {
        buffer,
        element,
        at,
    };
    let origin = nest.nodes.last().map_or(Default::default(), |it| it.origin);
    let value = copy.push(NodeOp::Load(load.clone()), element, &[], origin);
    copy.stores.push(Store {
        value,
        to: to.clone(),
    });
    copy.simplify_axes();
    (copy, to)
}

fn join_short_axes(program: &mut Program) {
    // For each buffer, the repeated copies that still have its values.
    let mut copies: FxHashMap<NestBufferId, Vec<(Access, PerAxis<Axis>, Access)>> =
        FxHashMap::default();
    for mut step in std::mem::take(&mut program.steps) {
        if let ProgramStep::Nest(nest) = &mut step
            && let Some(inner) = inner_of_joinable(program, nest)
        {
            let old = nest.clone();
            for node in &mut nest.nodes {
                let NodeOp::Load(load) = &mut node.op else {
                    continue;
                };
                if load.at.strides[0] == load.at.strides[1] * inner as i64 {
                    continue;
                }
                let known = copies.entry(load.buffer).or_default();
                let same = (known.iter()).position(|it| it.0 == *load && it.1 == old.axes);
                let place = same.unwrap_or_else(|| {
                    let (copy, to) = repeating(&old, load, &mut program.buffers);
                    program.steps.push(ProgramStep::Nest(copy));
                    known.push((load.clone(), old.axes.clone(), to));
                    known.len() - 1
                });
                load.clone_from(&known[place].2);
            }
            nest.simplify_axes();
        }
        if step.is_control() || step == ProgramStep::Barrier {
            copies.clear();
        }
        step.for_each_access(|access, writes| match program.buffers[access.buffer].home {
            Home::Window if writes => copies.clear(),
            _ if writes => drop(copies.remove(&access.buffer)),
            _ => {}
        });
        program.steps.push(step);
    }
}
