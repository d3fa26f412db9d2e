//! A resident buffer, read with other rows in the partitions than it has.
//!
//! Both sides of a transfer are streams. So if both are row-major, one transfer within SBUF does
//! what a store and a load would, in a third of their latency.

use num_integer::gcd;
use opentrn_backend::ir::{Chip, Dim};

use super::Tiler;
use super::patch::{Window, dim};
use super::pattern::Tile;
use super::route::Runs;

/// The most runs that one DMA engine should move. So many take about as long as the way by HBM.
const MOST_RUNS: i64 = 128;

impl Tiler<'_> {
    /// The partitions that hold exactly the `runs` of a window, if there are such.
    pub(super) fn regrouped(&self, window: &Window, runs: &Runs) -> Option<Tile> {
        let layout = self.memory.layout(window.buffer)?;
        let run = runs.run() as i64;
        let rows = i64::from(window.rows.count);
        let held = layout.inner / window.width();
        let is_row_major = layout.outer == 1
            && layout.inner % window.width() == 0
            && runs.far.len() == 1
            && (rows == 1 || i64::from(window.rows.step) == run);
        if !is_row_major || window.offset % held != 0 || rows * run % held != 0 {
            return None;
        }
        let sources = rows * run / held;
        let engines = rows.min(sources).min(Chip::DMA_ENGINES.into());
        let is_quick = rows * run / gcd(run, held) <= MOST_RUNS * engines;
        let parts = self.memory.parts(&Window {
            rows: dim(sources as usize, held),
            free: vec![Dim::new(held as u32, 1)],
            ..window.clone()
        });
        match &parts[..] {
            [(_, tile)] if is_quick => Some(tile.clone()),
            _ => None,
        }
    }
}
