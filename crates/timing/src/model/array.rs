//! The tensor engine: weights that load beside the matmul before, and a clock that follows the
//! load.

use opentrn_isa::cost::{Costs, Time, Walk};

use crate::plan::Work;
use crate::timeline::Moment;

const TILES: usize = 16;
/// See [`Throttle`].
const PHASES: usize = 8;

pub(super) struct Array {
    /// When the latest weights are in place.
    loaded: Moment,
    /// When each 32 by 32 part can take its next matmul.
    free: [Moment; TILES],
    /// When the latest matmul leaves room for one on other tiles.
    issued: Moment,
    throttle: Throttle,
}

impl Default for Array {
    fn default() -> Array {
        let start = Moment::at(0.0);
        Array {
            loaded: start,
            free: [start; TILES],
            issued: start,
            throttle: Throttle::default(),
        }
    }
}

fn each_of(tiles: u16) -> impl Iterator<Item = usize> {
    (0..TILES).filter(move |tile| tiles >> tile & 1 == 1)
}

impl Array {
    pub fn free_for(&self, work: Work) -> Moment {
        match work {
            Work::LoadWeights { .. } => self.loaded,
            Work::Matmul { tiles, .. } => each_of(tiles)
                .map(|tile| self.free[tile])
                .fold(self.issued, Moment::or_later),
            _ => Moment::at(0.0),
        }
    }

    pub fn load(&mut self, start: f64, event: u32, busy: f64, costs: &Costs) -> Time {
        self.loaded = Moment {
            time: start + busy,
            cause: Some(event),
        };
        Time {
            busy,
            latency: costs.weights_latency_ns,
        }
    }

    /// Puts `enabled` off until the weights are in place.
    pub fn multiply(
        &mut self,
        enabled: &mut Moment,
        event: u32,
        work: (u32, Walk, u16),
        costs: &Costs,
    ) -> Time {
        let (columns, walk, tiles) = work;
        *enabled = enabled.or_later(self.loaded);
        let slowness = self.throttle.slowness(enabled.time, costs);
        let stream = costs.matmul_stream(columns, walk, slowness);
        self.throttle.work(enabled.time, stream, costs);
        let time = costs.matmul(stream);
        let after = |ns| Moment {
            time: enabled.time + ns,
            cause: Some(event),
        };
        each_of(tiles).for_each(|tile| self.free[tile] = after(time.busy));
        self.issued = after(costs.matmul(0.0).busy);
        time
    }
}

/// The chip runs the array at half its clock until a window of time finds it busy, and until one
/// finds it idle at the full clock. The windows run freely, so a program cannot know where they
/// fall: this follows several evenly spaced possibilities, and the clock is their mean.
#[derive(Default)]
struct Throttle {
    /// Time is cut into slices, `PHASES` to a window. This one is being filled.
    slice: u64,
    /// The time worked in each of the latest slices.
    worked: [f64; PHASES],
    released: [bool; PHASES],
}

impl Throttle {
    /// How many times longer than at the full clock a cycle takes.
    fn slowness(&mut self, time: f64, costs: &Costs) -> f64 {
        if costs.throttle_window_ns == 0.0 {
            return 1.0;
        }
        self.pass(time, time, costs);
        2.0 / (1.0
            + self.released.iter().filter(|&&released| released).count() as f64 / PHASES as f64)
    }

    fn work(&mut self, start: f64, length: f64, costs: &Costs) {
        if costs.throttle_window_ns > 0.0 {
            self.pass(start, start + length, costs);
        }
    }

    /// The array is idle until `start`, and then works until `end`.
    fn pass(&mut self, start: f64, end: f64, costs: &Costs) {
        let width = costs.throttle_window_ns / PHASES as f64;
        let last = (end / width) as u64;
        // Three windows of the same leave nothing of the state before them.
        self.slice = self.slice.max(last.saturating_sub(3 * PHASES as u64));
        loop {
            let from = self.slice as f64 * width;
            let phase = self.slice as usize % PHASES;
            self.worked[phase] = (self.worked[phase]
                + (end.min(from + width) - start.max(from)).max(0.0))
            .min(width);
            if self.slice >= last {
                return;
            }
            let needed = if self.released[phase] {
                costs.throttle_hold_share
            } else {
                costs.throttle_release_share
            };
            self.released[phase] =
                self.worked.iter().sum::<f64>() >= needed * costs.throttle_window_ns;
            self.slice += 1;
            self.worked[self.slice as usize % PHASES] = 0.0;
        }
    }
}
