//! Cuts a collective and the matmuls beside it into pieces, so that they form a pipeline.
//!
//! The wide side of a collective is the buffer that has a share for each rank: the source of a
//! reduce-scatter, or the result of an all-gather. An all-reduce's source has one share. A piece
//! takes the same band of each share, which becomes a buffer of its own, and one run of the narrow
//! side. The nests that reach the wide side are cut along the axis that walks those bands.
//!
//! Ranks pair their collectives by order, and may each have a graph of their own. So the number of
//! pieces must be one on which they all agree: only a graph that says that all ranks run it is cut.

use index_vec::index_vec;
use opentrn_backend::ir::{Chip, CollectiveKind};

use super::time_of;
use crate::cores::Cut;
use crate::cores::footprint::touches;
use crate::cores::halve::part_of_nest;
use crate::cores::price::{Pricer, Time};
use crate::cores::propose::Seam;
use crate::cores::shrink::Bands;
use crate::nest::{Buffer, Exchange, Home, Nest, NestBufferId, PerBuffer, Program, ProgramStep};

/// With more, the pipeline's ends are already an eighth of it, and each piece loads the weights
/// again.
const PIECES: [usize; 3] = [2, 4, 8];
/// Less is within the error of the prices.
const LEAST_SHARE: f64 = 0.05;

/// A collective's pieces, and those of each nest beside it.
struct Pipeline {
    wide: NestBufferId,
    /// In the wide side, for each piece.
    bands: Vec<Bands>,
    /// Each step's position, and its nest for each piece.
    nests: Vec<(usize, Vec<Nest>)>,
}

/// With a seed, which is for tests, every collective that can be is cut.
pub fn run(program: &mut Program, chip: &'static Chip, seed: Option<u64>) {
    let mut users: PerBuffer<Vec<usize>> = index_vec![Vec::new(); program.buffers.len()];
    for (at, step) in program.steps.iter().enumerate() {
        step.for_each_access(|access, _| users[access.buffer].push(at));
    }
    let pricer = Pricer::new(program, chip);
    let mut is_taken = vec![false; program.steps.len()];
    let mut pipelines = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        if let ProgramStep::Exchange(exchange) = step
            && let Some(pipeline) = best(program, &pricer, chip, (at, exchange), &users, seed)
            && pipeline.nests.iter().all(|&(at, _)| !is_taken[at])
        {
            pipeline
                .nests
                .iter()
                .for_each(|&(at, _)| is_taken[at] = true);
            pipelines.push((at, (**exchange).clone(), pipeline));
        }
    }
    let mut steps = Vec::from_iter(program.steps.drain(..).map(|step| vec![step]));
    for (at, exchange, Pipeline { wide, bands, nests }) in pipelines {
        let bytes = program.buffers[wide].bytes / bands.len();
        let declare = |_| {
            program.buffers.push(Buffer {
                home: Home::Temporary,
                bytes,
            })
        };
        let buffers = Vec::from_iter((0..bands.len()).map(declare));
        steps[at] = (0..buffers.len())
            .map(|number| piece_of(&exchange, wide, &buffers, number))
            .collect();
        for (at, nests) in nests {
            let moved =
                nests
                    .into_iter()
                    .zip(&bands)
                    .zip(&buffers)
                    .map(|((mut nest, bands), &buffer)| {
                        for access in nest.accesses_mut().filter(|access| access.buffer == wide) {
                            bands.fit(access);
                            access.buffer = buffer;
                        }
                        nest.simplify_axes();
                        ProgramStep::Nest(nest)
                    });
            steps[at] = moved.collect();
        }
    }
    program.steps = steps.into_iter().flatten().collect();
}

fn piece_of(
    exchange: &Exchange,
    wide: NestBufferId,
    buffers: &[NestBufferId],
    number: usize,
) -> ProgramStep {
    let mut piece = exchange.clone();
    for (access, count) in [&mut piece.src, &mut piece.dst] {
        *count /= buffers.len();
        if access.buffer == wide {
            access.buffer = buffers[number];
        } else {
            access.at.offset += (number * *count) as i64;
        }
    }
    ProgramStep::Exchange(Box::new(piece))
}

/// `None` if no pipeline gains enough.
fn best(
    program: &Program,
    pricer: &Pricer,
    chip: &'static Chip,
    (at, exchange): (usize, &Exchange),
    users: &PerBuffer<Vec<usize>>,
    seed: Option<u64>,
) -> Option<Pipeline> {
    let ((wide, count), (_, share)) = match exchange.kind {
        CollectiveKind::AllReduce | CollectiveKind::ReduceScatter => (&exchange.src, &exchange.dst),
        CollectiveKind::AllGather => (&exchange.dst, &exchange.src),
        _ => return None,
    };
    let width = wide.element.bytes();
    let buffer = &program.buffers[wide.buffer];
    let mut others = users[wide.buffer].clone();
    others.retain(|&other| other != at);
    others.dedup();
    let nests = others.iter().map(|&other| match &program.steps[other] {
        ProgramStep::Nest(nest) => Some((other, nest)),
        _ => None,
    });
    let nests: Vec<(usize, &Nest)> = nests.collect::<Option<_>>()?;
    if buffer.home != Home::Temporary
        || buffer.bytes != count * width
        || exchange.src.0.buffer == exchange.dst.0.buffer
        || nests.iter().all(|(_, nest)| nest.product().is_none())
    {
        return None;
    }
    let work = |nest: &Nest| pricer.step(&ProgramStep::Nest(nest.clone()));
    let whole: Time =
        nests.iter().map(|(_, nest)| work(nest)).sum::<Time>() + time_of(exchange, 1, chip);
    let pipelines = PIECES
        .into_iter()
        .filter(|&pieces| share.is_multiple_of(pieces))
        .filter_map(|pieces| {
            let length = (share / pieces * width) as i64;
            let bands = Vec::from_iter((0..pieces as i64).map(|number| Bands {
                period: length * pieces as i64,
                band: number * length..(number + 1) * length,
            }));
            let cut =
                |&(at, nest): &(usize, &Nest)| Some((at, in_bands(nest, wide.buffer, &bands)?));
            let nests: Vec<(usize, Vec<Nest>)> = nests.iter().map(cut).collect::<Option<_>>()?;
            let stages = [
                nests.iter().map(|(_, parts)| work(&parts[0])).sum(),
                time_of(exchange, pieces, chip),
            ];
            // On two cores, each piece takes a barrier. Ranks must agree, so it always counts.
            let time = pieces as Time * (stages[0].max(stages[1]) + pricer.meeting())
                + stages[0].min(stages[1]);
            Some((
                time,
                Pipeline {
                    wide: wide.buffer,
                    bands,
                    nests,
                },
            ))
        });
    if let Some(seed) = seed {
        let (_, pipeline) = pipelines.take(1 + seed as usize % PIECES.len()).last()?;
        return Some(pipeline);
    }
    let (time, pipeline) = pipelines.min_by(|a, b| a.0.total_cmp(&b.0))?;
    (time < (1.0 - LEAST_SHARE) * whole).then_some(pipeline)
}

/// A part of the nest for each piece, that reaches only that piece's bands of the buffer.
fn in_bands(nest: &Nest, buffer: NestBufferId, bands: &[Bands]) -> Option<Vec<Nest>> {
    let access = nest.accesses().find(|access| access.buffer == buffer)?;
    let seam = Seam {
        first: bands[0].band.end,
        period: Some(bands[0].period),
    };
    let Cut {
        axis,
        period,
        first: count,
    } = seam.cut(access, &nest.axes)?;
    let is_even = period == count * bands.len() && nest.axes[axis].size.is_multiple_of(period);
    let has_slides = nest.axes.iter().any(|axis| axis.slide.is_some());
    let is_apart = nest
        .stores
        .iter()
        .all(|store| store.to.at.strides[axis] != 0);
    if !is_even || has_slides || !is_apart || nest.axes[axis].is_reduced() {
        return None;
    }
    let part = |(number, bands): (usize, &Bands)| {
        let part = part_of_nest(nest, axis, period, (number * count, count));
        let mut reached = touches(&ProgramStep::Nest(part.clone())).into_iter();
        let is_within = reached.all(|touch| touch.buffer != buffer || bands.hold(&touch.footprint));
        is_within.then_some(part)
    };
    bands.iter().enumerate().map(part).collect()
}
