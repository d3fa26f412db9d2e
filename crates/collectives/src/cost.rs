//! What a schedule would take on chips. No trace with a collective is public, so this is
//! uncalibrated.

use crate::compose::{RankStep, compose};
use crate::{Algorithm, Call, Fabric};

/// The SDK's figure for one hop between nodes.
const NETWORK_HOP_NS: f64 = 15_000.0;
/// Traffic to several chips or nodes at once shares links. Two chips of the 4 by 4 torus lie two
/// links apart on average.
const CONGESTION: f64 = 2.0;

/// The time of the slowest rank. Ranks differ only in their role in a pair and in which links they
/// use, and the last two close the ring over its longest link.
pub(crate) fn nanoseconds(call: &Call, algorithm: Algorithm) -> f64 {
    let last = call.group.len() - 1;
    let time = |position: usize| {
        let steps = compose(call, algorithm, position).steps;
        steps
            .iter()
            .map(|step| step_time(step, call.group[position], &call.fabric))
            .sum::<f64>()
    };
    [0, last.saturating_sub(1), last]
        .map(time)
        .into_iter()
        .fold(call.fabric.hop_ns, f64::max)
}

/// One hop's latency, and the time of the busiest of the network, the links between chips, and
/// memory.
fn step_time(step: &RankStep, rank: u32, fabric: &Fabric) -> f64 {
    let mut network = Traffic::default();
    let mut links = Traffic::default();
    let mut memory = 0;
    for &(peer, slice) in &step.sends {
        memory += slice.len;
        if fabric.node(peer) != fabric.node(rank) {
            network.add(fabric.node(peer), slice.len);
        } else if fabric.chip(peer) != fabric.chip(rank) {
            links.add(fabric.chip(peer), slice.len);
        }
    }
    let summed: usize = step.sums.iter().map(|sum| sum.dst.len).sum();
    let latency = match network.first {
        Some(_) => NETWORK_HOP_NS,
        None if step.sends.is_empty() && step.receives.is_empty() => 0.0,
        None => fabric.hop_ns,
    };
    let transfer = (network.load() / fabric.network_rate).max(links.load() / fabric.link_rate);
    latency + transfer.max(memory.max(summed) as f64 / fabric.memory_rate)
}

#[derive(Default)]
struct Traffic {
    bytes: usize,
    first: Option<u32>,
    spread: bool,
}

impl Traffic {
    fn add(&mut self, destination: u32, bytes: usize) {
        self.bytes += bytes;
        self.spread |= *self.first.get_or_insert(destination) != destination;
    }

    fn load(&self) -> f64 {
        self.bytes as f64 * if self.spread { CONGESTION } else { 1.0 }
    }
}
