//! When a program is recorded, and which recordings a process keeps.
//!
//! A first run is only planned, since most programs of a command run once. After that, each run
//! that could not be replayed is a *miss*, and the 2nd, 4th, 8th and later such are recorded. So a
//! program whose course keeps changing spends ever less of its time on recordings.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use super::Recording;
use crate::host::locked;

/// For all recordings of a process. With the memory that runs keep, it is within the 300 MB that a
/// process may need beyond its tensors. That of a token of SmolLM2-135M takes about a third.
pub(super) const MAX_KEPT_BYTES: usize = 32 << 20;

/// Their bytes, and the recordings from the oldest.
static KEPT: Mutex<(usize, VecDeque<Arc<Recording>>)> = Mutex::new((0, VecDeque::new()));

/// What a plan depends on, beside its program and its answers.
#[derive(Default)]
pub(crate) struct Conditions {
    /// By region, for those that belong to no core.
    pub stale: Vec<bool>,
    pub is_shuffled: bool,
    /// How far back a task knows the ones that it follows.
    pub window: usize,
}

pub(crate) enum Course {
    Plan,
    Record,
    Replay(Arc<Recording>),
}

/// Of one program.
#[derive(Default)]
pub(crate) struct History(Mutex<Past>);

#[derive(Default)]
struct Past {
    recording: Weak<Recording>,
    misses: u64,
}

impl Past {
    /// Returns whether this run is to be recorded.
    fn miss(&mut self) -> bool {
        self.misses += 1;
        self.misses > 1 && self.misses.is_power_of_two()
    }

    fn forget(&mut self) {
        if let Some(own) = std::mem::take(&mut self.recording).upgrade() {
            let (bytes, kept) = &mut *locked(&KEPT);
            let position = kept.iter().rposition(|other| Arc::ptr_eq(other, &own));
            if position
                .and_then(|position| kept.remove(position))
                .is_some()
            {
                *bytes -= own.bytes;
            }
        }
    }
}

impl Drop for Past {
    fn drop(&mut self) {
        self.forget();
    }
}

impl History {
    pub fn course(&self, now: &Conditions, max_steps: u64) -> Course {
        let mut past = locked(&self.0);
        let suits = |recording: &Arc<Recording>| {
            let then = &recording.conditions;
            (&then.stale, then.is_shuffled) == (&now.stale, now.is_shuffled)
                && then.window >= now.window
                && recording.instructions <= max_steps
        };
        match past.recording.upgrade().filter(suits) {
            Some(recording) => Course::Replay(recording),
            None if past.miss() => Course::Record,
            None => Course::Plan,
        }
    }

    /// A replay has reached its end, which makes up for one miss.
    pub fn replayed(&self) {
        let mut past = locked(&self.0);
        past.misses = past.misses.max(2) - 1;
    }

    /// A replay has stopped early. Returns whether to keep the recording of the run that caught up.
    pub fn diverged(&self) -> bool {
        let mut past = locked(&self.0);
        past.forget();
        past.miss()
    }

    pub fn keep(&self, recording: Recording) {
        let mut past = locked(&self.0);
        past.forget();
        let recording = Arc::new(recording);
        past.recording = Arc::downgrade(&recording);
        let (bytes, kept) = &mut *locked(&KEPT);
        *bytes += recording.bytes;
        kept.push_back(recording);
        while *bytes > MAX_KEPT_BYTES {
            *bytes -= kept.pop_front().expect("the bytes are theirs").bytes;
        }
    }
}
