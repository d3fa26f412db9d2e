//! A closer look at a piece of HBM with unordered accesses, which may be harmless: both cores often
//! store one result.
//!
//! A read can see any store that it does not precede, unless another store lies between the two in
//! every schedule. If all that each read can see hold the same bytes, and so do all that can be the
//! last, then every schedule reads the same values and leaves the same ones. Unordered stores are
//! then only a warning.

use std::ops::Range;

use foldhash::HashMap;

use super::Mark;
use crate::shadow::{Hull, Pages};
use crate::stores::{Stores, Values};
use crate::trace::Trace;

/// How many stores a byte remembers, beside those that can be the last. It covers two cores that
/// each write it four times.
const REMEMBERED: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verdict {
    Race,
    EqualStores,
    /// A load whose tile nothing reads.
    UnusedLoad,
}

#[derive(Clone, Copy)]
struct Store {
    mark: Mark,
    touch: u32,
    /// Whether it follows a store that is forgotten, which whatever does not follow it might see.
    hides: bool,
}

#[derive(Clone, Copy)]
struct Read {
    mark: Mark,
    /// The touch of the store that it saw, if that is remembered.
    saw: Option<u32>,
}

/// What a byte remembers, in the order of this run.
#[derive(Clone, Default)]
struct Past {
    stores: Vec<Store>,
    /// Each actor's last, and its last that saw an earlier store.
    reads: Vec<Read>,
}

/// Two accesses to report, unless two stores wrote the same bytes.
#[derive(Clone, Copy)]
struct Doubt {
    verdict: Verdict,
    marks: [Mark; 2],
    unless_equal: Option<[u32; 2]>,
}

impl Doubt {
    fn race(marks: [Mark; 2], unless_equal: Option<[u32; 2]>) -> Doubt {
        Doubt {
            verdict: Verdict::Race,
            marks,
            unless_equal,
        }
    }
}

struct Judge<'a, F> {
    stores: &'a Stores,
    is_safe: F,
}

impl<F: Fn(Mark, Mark) -> bool> Judge<'_, F> {
    fn precedes(&self, earlier: Mark, later: Mark) -> bool {
        earlier.step == later.step || (self.is_safe)(earlier, later)
    }

    /// Whether a later one of these stores, which `counts`, surely follows the one at `position`.
    fn is_hidden(
        &self,
        stores: &[Store],
        position: usize,
        counts: impl Fn(&Store) -> bool,
    ) -> bool {
        stores[position + 1..]
            .iter()
            .any(|later| counts(later) && self.precedes(stores[position].mark, later.mark))
    }

    fn read(&self, past: &mut Past, mark: Mark) -> Vec<Doubt> {
        let is_before = |store: &Store| self.precedes(store.mark, mark);
        let mut doubts = Vec::new();
        if let Some(seen) = past.stores.last() {
            if !past.stores.iter().any(is_before) {
                doubts.push(Doubt::race([seen.mark, mark], None));
            }
            for (position, store) in past.stores.iter().enumerate() {
                if self.is_hidden(&past.stores, position, is_before) {
                    continue;
                }
                if !is_before(store) && (store.hides || !self.stores.remembers(store.touch)) {
                    doubts.push(Doubt::race([store.mark, mark], None));
                } else if store.touch != seen.touch {
                    let unordered = [store, seen].into_iter().find(|each| !is_before(each));
                    let marks =
                        unordered.map_or([store.mark, seen.mark], |store| [store.mark, mark]);
                    doubts.push(Doubt::race(marks, Some([store.touch, seen.touch])));
                }
            }
        }
        let saw = past.stores.last().map(|store| store.touch);
        let is_own = |read: &Read| read.mark.actor == mark.actor;
        let older = past
            .reads
            .iter()
            .rfind(|read| is_own(read) && read.saw != saw)
            .copied();
        past.reads.retain(|read| !is_own(read));
        past.reads
            .extend(older.map(|read| Read { saw: None, ..read }));
        past.reads.push(Read { mark, saw });
        doubts
    }

    fn store(&self, past: &mut Past, mark: Mark, touch: u32) -> Vec<Doubt> {
        let reads = past
            .reads
            .iter()
            .filter(|read| !self.precedes(read.mark, mark));
        let mut doubts = Vec::from_iter(
            reads.map(|read| Doubt::race([read.mark, mark], read.saw.map(|saw| [saw, touch]))),
        );
        for (position, old) in past
            .stores
            .iter()
            .enumerate()
            .filter(|(_, old)| !self.precedes(old.mark, mark))
        {
            let marks = [old.mark, mark];
            if !self.stores.remembers(old.touch) || !self.stores.remembers(touch) {
                doubts.push(Doubt::race(marks, None));
            } else if !self.is_hidden(&past.stores, position, |_| true) {
                doubts.push(Doubt {
                    verdict: Verdict::EqualStores,
                    marks,
                    unless_equal: None,
                });
            }
        }
        past.stores.push(Store {
            mark,
            touch,
            hides: false,
        });
        let mut hidden = (0..past.stores.len())
            .filter(|&position| self.is_hidden(&past.stores, position, |_| true));
        if let Some(oldest) = hidden.next().filter(|_| past.stores.len() > REMEMBERED) {
            let forgotten = past.stores.remove(oldest);
            let heir = past.stores[oldest..]
                .iter_mut()
                .find(|later| self.precedes(forgotten.mark, later.mark));
            heir.into_iter().for_each(|heir| heir.hides = true);
        }
        doubts
    }

    fn end(&self, Past { stores, .. }: &Past) -> Vec<Doubt> {
        let Some((last, others)) = stores.split_last() else {
            return Vec::new();
        };
        let rivals = others
            .iter()
            .enumerate()
            .filter(|(position, _)| !self.is_hidden(stores, *position, |_| true));
        rivals
            .map(|(_, rival)| Doubt::race([rival.mark, last.mark], Some([rival.touch, last.touch])))
            .collect()
    }
}

/// As [`super::history::for_each_conflict`], for the memory at one position of [`Trace::memories`].
pub fn for_each_conflict(
    trace: &Trace,
    stores: &Stores,
    memory: usize,
    is_safe: impl Fn(Mark, Mark) -> bool,
    is_left_out: impl Fn(Mark) -> bool,
    mut report: impl FnMut(Verdict, [Mark; 2], Hull),
) {
    let judge = Judge { stores, is_safe };
    let mut values = Values::new(trace, stores);
    let mut settle = |doubts: &[Doubt], bytes: Range<usize>| {
        for doubt in doubts {
            if !doubt
                .unless_equal
                .is_some_and(|touches| values.agree(touches, bytes.clone()))
            {
                report(
                    doubt.verdict,
                    doubt.marks,
                    Hull::flat(bytes.start, bytes.len()),
                );
            }
        }
    };
    let mut pages = Pages::default();
    let mut pasts = vec![Past::default()];
    // What the present touch makes of each past that it meets, and what it doubts there.
    let mut met: HashMap<u32, (u32, Vec<Doubt>)> = HashMap::default();
    let mut end = 0;
    for (position, touch) in (0..)
        .zip(&trace.touches)
        .filter(|(_, touch)| touch.memory as usize == memory)
    {
        let mark = super::mark_of(trace, touch);
        if is_left_out(mark) {
            continue;
        }
        let extent = trace.extent(touch);
        end = extent.end().max(end);
        met.clear();
        extent.for_each_run(|at| {
            pages.map(at, extent.run, |old, at, len| {
                let (new, doubts) = met.entry(old).or_insert_with(|| {
                    let mut past = pasts[old as usize].clone();
                    let doubts = if touch.writes {
                        judge.store(&mut past, mark, position)
                    } else {
                        judge.read(&mut past, mark)
                    };
                    pasts.push(past);
                    (pasts.len() as u32 - 1, doubts)
                });
                settle(doubts, at..at + len);
                *new
            });
        });
    }
    pages.scan(0, end, |past, at, len| {
        settle(&judge.end(&pasts[past as usize]), at..at + len)
    });
}
