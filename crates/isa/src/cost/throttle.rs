//! The clock of the Tensor Engine, which follows its load.
//!
//! The chip runs the array at half its clock until a window of time finds it busy, and then at the
//! full clock until one finds it idle. The windows run freely, so a program cannot know where they
//! fall: this follows several evenly spaced possibilities, and the clock is their mean. Matmuls
//! must be given in the order of their starts.
//!
//! Only the rows in use count. So matmuls over 64 partitions keep a full clock, but never earn one:
//! in Jerry2423/kda-for-trainium they take twice as long until a burst of transposes precedes them.

use super::{Costs, MatmulWork, Time};

/// The possibilities that are followed. With eight, the clock moves in steps of a sixteenth.
const PHASES: usize = 8;

#[derive(Default)]
pub struct Throttle {
    /// Time is cut into slices, `PHASES` to a window. This one is being filled.
    slice: u64,
    /// The time worked in each of the latest slices.
    worked: [f64; PHASES],
    released: [bool; PHASES],
}

impl Throttle {
    /// What a matmul takes that starts at `start`.
    pub fn multiply(&mut self, start: f64, work: &MatmulWork, costs: &Costs) -> Time {
        if costs.throttle_window_ns == 0.0 {
            return costs.matmul(costs.moving_columns(work, 1.0));
        }
        self.pass(start, start, 0.0, costs);
        let released = self.released.iter().filter(|&&released| released).count();
        let slowness = 2.0 / (1.0 + released as f64 / PHASES as f64);
        let columns_ns = costs.moving_columns(work, slowness);
        self.pass(start, start + columns_ns, work.share_of_rows(), costs);
        costs.matmul(columns_ns)
    }

    /// The array is idle until `start`, and then works until `end` on a `share` of its rows.
    fn pass(&mut self, start: f64, end: f64, share: f64, costs: &Costs) {
        let width = costs.throttle_window_ns / PHASES as f64;
        let last = (end / width) as u64;
        // Three windows of the same leave nothing of the state before them.
        self.slice = self.slice.max(last.saturating_sub(3 * PHASES as u64));
        loop {
            let from = self.slice as f64 * width;
            let phase = self.slice as usize % PHASES;
            let more = share * (end.min(from + width) - start.max(from)).max(0.0);
            self.worked[phase] = (self.worked[phase] + more).min(width);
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
