//! Puts fusions in the place of the nests whose work they do, where that is cheaper.

use opentrn_backend::ir::Chip;

use super::family::{self, Family, Turn};
use super::import::Source;
use super::search::Target;
use super::steps::Steps;
use super::{Fusion, Role, price, private, search};
use crate::nest::{Affine, Axis, Buffer, Nest, NodeOp, PerBuffer, Program, ProgramStep};
use crate::passes::MOST_REVISITED;

/// A few tiles of large values. Fewer stay in SBUF anyway, and small graphs pay for no search.
const LEAST_POINTS: usize = 1 << 16;
/// The prices are coarse, and a matmul on its own has a finer search, so a fusion must win by a
/// margin. A guess.
const MARGIN: f64 = 0.95;
/// With a reduction between two matmuls it is the other way round. On their own, such nests want the
/// large value in different layouts, and their price has none of those transposes. A guess.
const LAYOUTS_MARGIN: f64 = 1.5;

/// For `seed`, see [`Options::fusion_seed`](crate::Options::fusion_seed).
pub fn run(program: &mut Program, chip: &'static Chip, seed: Option<u64>) {
    let target = Target { chip, seed };
    let is_seed =
        |step: &ProgramStep| matches!(step, ProgramStep::Nest(it) if large(it, target).is_some());
    if !program.steps.iter().any(is_seed) {
        return;
    }
    private::copy_shared_operands(program);
    let buffers = &mut program.buffers;
    let mut steps = Steps::new(std::mem::take(&mut program.steps), buffers.len());
    let mut at = 0;
    while at < steps.count() {
        let count = buffers.len();
        match cheaper(&steps, at, target, buffers) {
            // Another step has this place now.
            Some((family, fusions)) => replace(&mut steps, family, fusions),
            None => {
                buffers.truncate(count);
                at += 1;
            }
        }
    }
    program.steps = steps.finish();
}

/// Of a nest that sums along one long axis, the largest access that does.
fn large(nest: &Nest, target: Target) -> Option<&Affine> {
    let reduced = nest.axes.iter().filter(|axis| axis.is_reduced());
    if reduced.count() != 1 {
        return None;
    }
    let sweeping = nest.loads().filter(|load| nest.sweeps(&load.at));
    let largest = sweeping.max_by_key(|load| nest.reach(&load.at))?;
    let is_large = nest.reach(&largest.at) >= LEAST_POINTS
        && nest.extent(Axis::is_reduced) >= Chip::PARTITIONS;
    (is_large || target.seed.is_some() && nest.extent(Axis::is_reduced) > 1).then_some(&largest.at)
}

fn cheaper(
    steps: &Steps,
    start: usize,
    target: Target,
    buffers: &mut PerBuffer<Buffer>,
) -> Option<(Family, Vec<Vec<Fusion>>)> {
    let nest = steps.nest(start)?;
    let large = large(nest, target)?;
    // A large value that others need too is loaded, and not computed twice.
    let mut kept = Vec::new();
    let family = loop {
        let source = Source {
            buffers,
            steps,
            kept: &kept,
        };
        let family = family::find(source, start, large)?;
        if family.shared.is_empty() {
            break family;
        }
        kept.extend(family.shared);
    };
    let graph = &family.graph;
    let has = |role: Role| graph.traits.indices().any(|id| graph.role(id) == role);
    let reduces = nest
        .nodes
        .iter()
        .any(|it| matches!(it.op, NodeOp::Reduce(_)));
    let is_too_long = graph.size(graph.long) > MOST_REVISITED && family.replaced.len() > 1;
    let is_forced = target.seed.is_some();
    if !(is_forced || has(Role::Spread) || reduces && (has(Role::Along) || is_too_long)) {
        return None;
    }
    let replaced = family.replaced.iter().filter_map(|&at| steps.nest(at));
    let apart: f64 = replaced
        .map(|nest| price::alone(nest, buffers, target.chip))
        .sum();
    let (fusions, together) = search::best(&family, target, buffers)?;
    let fits = fusions.iter().map(Vec::len).sum::<usize>() <= family.members();
    let is_between = reduces && has(Role::Spread) && has(Role::Along);
    let margin = if is_between { LAYOUTS_MARGIN } else { MARGIN };
    (fits && (is_forced || together < margin * apart)).then_some((family, fusions))
}

fn replace(steps: &mut Steps, family: Family, mut fusions: Vec<Vec<Fusion>>) {
    family.replaced.iter().for_each(|&at| _ = steps.take(at));
    let mut order = Vec::new();
    for turn in family.order {
        match turn {
            Turn::Step(at) => order.extend(steps.take(at)),
            Turn::Group(group) => {
                let own = fusions[group].drain(..);
                order.extend(own.map(|fusion| ProgramStep::Fusion(Box::new(fusion))));
            }
        }
    }
    for (at, step) in family.window.zip(order) {
        steps.put(at, step);
    }
}
