//! From a call to one rank's schedule. Nothing here moves a byte.
//!
//! The data is cut into one chunk for each rank. An algorithm is a list of stages (`stages`), each
//! a simple pattern among some of the ranks (`patterns`). A reduce-scatter goes through the stages,
//! an all-gather goes through them backwards, and an all-reduce does both.

mod patterns;
mod stages;

pub use stages::Algorithm;

use self::patterns::Builder;
use crate::{Call, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
    Scratch,
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

/// The terms, combined in order. With one term it is a copy.
#[derive(Clone, Debug)]
pub(crate) struct Sum {
    pub dst: Slice,
    pub terms: Vec<Slice>,
}

/// Transfers that go on at once, and the sums that follow. Between two ranks, the nth send meets
/// the nth receive.
#[derive(Clone, Debug, Default)]
pub(crate) struct RankStep {
    pub sends: Vec<(u32, Slice)>,
    pub receives: Vec<(u32, Slice)>,
    pub sums: Vec<Sum>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    pub steps: Vec<RankStep>,
    pub scratch_bytes: usize,
}

impl Slice {
    pub fn range(self) -> std::ops::Range<usize> {
        self.start..self.start + self.len
    }
}

/// The schedule of the rank at `position` in the group. The algorithm must be one that serves the
/// call.
pub(crate) fn compose(call: &Call, algorithm: Algorithm, position: usize) -> Schedule {
    let rank = call.group[position];
    let size = call.group.len();
    let part = |buffer, n: usize, parts: usize| {
        let len = call.input_bytes() / parts;
        Slice {
            buffer,
            start: n * len,
            len,
        }
    };
    let input = part(Buffer::Input, 0, 1);
    let output = part(Buffer::Output, 0, 1);
    match call.kind {
        Kind::AllReduce(_) | Kind::ReduceScatter(_) | Kind::AllGather => {
            let stages = algorithm.stages(call, position);
            let mut builder = Builder::new(call, position);
            if call.kind != Kind::AllGather {
                stages.iter().for_each(|stage| builder.reduce(stage));
            }
            builder.settle();
            if !matches!(call.kind, Kind::ReduceScatter(_)) {
                stages.iter().rev().for_each(|stage| builder.gather(stage));
            }
            builder.finish()
        }
        Kind::AllToAll | Kind::AllToAllV => {
            let parts = |buffer| {
                call.group
                    .iter()
                    .enumerate()
                    .map(move |(n, &peer)| (peer, part(buffer, n, size)))
            };
            exchange(rank, parts(Buffer::Input), parts(Buffer::Output))
        }
        Kind::Permute => exchange(
            rank,
            call.pairs
                .iter()
                .filter(|[source, _]| *source == rank)
                .map(|&[_, target]| (target, input)),
            call.pairs
                .iter()
                .filter(|[_, target]| *target == rank)
                .map(|&[source, _]| (source, output)),
        ),
        Kind::Send | Kind::Receive => {
            let only = |sender: usize, slice| {
                (position == sender).then_some((call.group[1 - position], slice))
            };
            exchange(
                rank,
                only(0, input).into_iter(),
                only(1, output).into_iter(),
            )
        }
    }
}

/// One step of direct transfers, in which what a rank sends itself is copied.
pub(crate) fn exchange(
    rank: u32,
    sends: impl Iterator<Item = (u32, Slice)>,
    receives: impl Iterator<Item = (u32, Slice)>,
) -> Schedule {
    let (kept, sends): (Vec<_>, _) = sends.partition(|&(peer, _)| peer == rank);
    let (placed, receives): (Vec<_>, _) = receives.partition(|&(peer, _)| peer == rank);
    let sums = kept
        .into_iter()
        .zip(placed)
        .map(|((_, src), (_, dst))| Sum {
            dst,
            terms: vec![src],
        })
        .collect();
    Schedule {
        steps: vec![RankStep {
            sends,
            receives,
            sums,
        }],
        scratch_bytes: 0,
    }
}
