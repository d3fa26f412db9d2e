//! Which unfinished tasks a new one has to follow: those that write a byte which it touches, and
//! those that read a byte which it writes.
//!
//! Each footprint is filed under every stretch of memory that it reaches into. An entry goes when
//! its task has finished, or when a later write includes it, since whatever must follow the entry
//! then follows that write. In a long list a task has one entry for each region, so a list grows
//! with the tasks, and not with the small pieces of work that a recording joins into one.

use smallvec::SmallVec;

use super::footprint::{Footprint, Touch, Use};
use super::graph::Ticket;
use super::work::Site;

/// Stretches of any memory share so many lists. SBUF and PSUM of two cores have 272 stretches.
const LISTS: usize = 512;
/// Going through so many entries takes about as long as planning a piece of work.
const LONG_LIST: usize = 128;

pub(super) type Earlier = SmallVec<[Ticket; 8]>;

#[derive(Default)]
struct List {
    writes: Vec<(Footprint, Ticket)>,
    reads: Vec<(Footprint, Ticket)>,
}

pub(super) struct Hazards {
    lists: Vec<List>,
}

fn lists_of(footprint: &Footprint, shift: u32) -> impl Iterator<Item = usize> + use<> {
    // A prime past the 128 stretches of SBUF, so that regions start in different lists.
    let first = footprint.region * 131;
    let stretches = footprint.start >> shift..=(footprint.end - 1) >> shift;
    stretches.take(LISTS).map(move |n| (first + n) % LISTS)
}

fn enter(entries: &mut Vec<(Footprint, Ticket)>, footprint: &Footprint, ticket: Ticket) {
    if entries.len() >= LONG_LIST {
        let newest_first = entries.iter_mut().rev();
        let mut own = newest_first.take_while(|entry| entry.1 == ticket);
        if let Some((same, _)) = own.find(|entry| entry.0.region == footprint.region) {
            return same.reach_over(footprint);
        }
    }
    entries.push((*footprint, ticket));
}

impl Hazards {
    pub fn new() -> Hazards {
        Hazards {
            lists: (0..LISTS).map(|_| List::default()).collect(),
        }
    }

    /// The tasks to follow, in order. `oldest` is the first that may be unfinished.
    pub fn before(&self, touches: &[Touch], oldest: Ticket, site: &Site) -> Earlier {
        let mut earlier = Earlier::new();
        for touch in touches.iter().filter(|touch| site.may_change(&touch.0)) {
            let shift = site.stretch_shift(touch.0.region);
            self.find(touch, shift, oldest, &mut earlier);
        }
        earlier.sort_unstable();
        earlier.dedup();
        earlier
    }

    pub fn add(&mut self, touches: &[Touch], oldest: Ticket, ticket: Ticket, site: &Site) {
        for touch in touches.iter().filter(|touch| site.may_change(&touch.0)) {
            self.file(touch, site.stretch_shift(touch.0.region), oldest, ticket);
        }
    }

    fn find(&self, touch: &Touch, shift: u32, oldest: Ticket, earlier: &mut Earlier) {
        let (footprint, usage) = touch;
        for list in lists_of(footprint, shift).map(|n| &self.lists[n]) {
            let reads = if *usage == Use::Read {
                0
            } else {
                list.reads.len()
            };
            for entries in [&list.writes[..], &list.reads[..reads]] {
                // Each list is in the order of its tickets.
                for (other, ticket) in entries.iter().rev().take_while(|entry| entry.1 >= oldest) {
                    if other.overlaps(footprint) && earlier.last() != Some(ticket) {
                        earlier.push(*ticket);
                    }
                }
            }
        }
    }

    fn file(&mut self, touch: &Touch, shift: u32, oldest: Ticket, ticket: Ticket) {
        let (footprint, usage) = touch;
        for n in lists_of(footprint, shift) {
            let List { writes, reads } = &mut self.lists[n];
            if *usage == Use::Read {
                if reads.len() == reads.capacity() {
                    reads.retain(|entry| entry.1 >= oldest);
                }
                enter(reads, footprint, ticket);
            } else {
                let stays = |(other, earlier): &(Footprint, Ticket)| {
                    *earlier >= oldest
                        && !(other.region == footprint.region && footprint.includes(other))
                };
                reads.retain(stays);
                writes.retain(stays);
                enter(writes, footprint, ticket);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small pieces in one stretch, in no order, as a recording joins them.
    #[test]
    fn a_list_grows_with_its_tasks_and_loses_none_of_their_bytes() {
        const SHIFT: u32 = 20;
        const TASKS: usize = 20;
        const PIECES: usize = 100;
        let mut starts = Vec::from_iter((0..TASKS * PIECES).map(|n| 16 * n));
        fastrand::Rng::with_seed(3).shuffle(&mut starts);
        // The two regions share their lists.
        let piece = |n: usize| {
            let footprint = Footprint::solid(n % 2 * LISTS, 1 << (n % 3), starts[n]..starts[n] + 8);
            (footprint, Ticket((n / PIECES) as u64))
        };
        for usage in [Use::Read, Use::Overwrite] {
            let mut hazards = Hazards::new();
            for (footprint, ticket) in (0..starts.len()).map(piece) {
                hazards.file(&(footprint, usage), SHIFT, Ticket(0), ticket);
            }
            let List { writes, reads } = &hazards.lists[0];
            assert!(writes.len() + reads.len() <= LONG_LIST + 2 * TASKS);
            for (footprint, ticket) in (0..starts.len()).map(piece) {
                let mut earlier = Earlier::new();
                hazards.find(&(footprint, Use::Update), SHIFT, Ticket(0), &mut earlier);
                assert!(earlier.contains(&ticket), "{footprint:?}");
            }
        }
    }
}
