//! What NKI asks of the indices of a transfer or a gather, which only a run can tell.

use foldhash::{HashMap, HashSet};
use opentrn_isa::Generation;
use opentrn_sim::Place;
use opentrn_sim::observer::{Effect, Flow, Memories};

use crate::finding::fold;
use crate::{Finding, Kind, Subject};

/// NKI's functions that gather within partitions. Other programs may rely on what a miss gives.
const GATHERS: [&str; 3] = ["nc_n_gather", "gather_flattened", "local_gather"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Breach {
    Repeated,
    PartlySkipped,
    PastTheEnd,
}

#[derive(Default)]
pub struct Indices {
    /// Of the transfer that is running: the indices that it has read, the runs that it has moved,
    /// and where it added.
    read: usize,
    moved: usize,
    updated: HashSet<usize>,
    repeats: bool,
    /// For each core, the length of its gather table.
    entries: HashMap<usize, usize>,
    /// Whether a kernel has gathered, so that other indices could give other findings.
    pub has_gathered: bool,
    breaches: Vec<(Place, Breach)>,
    seen: HashSet<(Place, Breach)>,
}

impl Indices {
    pub fn start(&mut self) {
        self.read = 0;
        self.moved = 0;
        self.repeats = false;
        self.updated.clear();
    }

    pub fn note(&mut self, subject: &Subject, effect: &Effect, memories: &Memories) {
        match &effect.write {
            _ if effect.queue.is_none() => self.note_gather(subject, effect, memories),
            None => {
                self.read += effect
                    .reads
                    .iter()
                    .filter(|(_, flow)| matches!(flow, Flow::Address))
                    .count()
            }
            Some(write) if self.read > 0 => {
                self.moved += 1;
                let adds = effect.reads.iter().any(|(read, _)| read == write);
                self.repeats |= adds && !self.updated.insert(write.start());
            }
            Some(_) => {}
        }
    }

    fn note_gather(&mut self, subject: &Subject, effect: &Effect, memories: &Memories) {
        let place = effect.place;
        self.entries
            .extend(effect.table_entries().map(|entries| (place.core, entries)));
        let entries = self.entries.get(&place.core).copied().unwrap_or(0);
        let Some(is_past) = effect.gathers_past_the_end(entries, memories) else {
            return;
        };
        if subject
            .sources
            .location(place)
            .is_some_and(|location| GATHERS.contains(&location.kind.as_str()))
        {
            self.has_gathered = true;
            self.add(place, Breach::PastTheEnd, is_past);
        }
    }

    fn add(&mut self, place: Place, breach: Breach, occurs: bool) {
        self.breaches
            .extend((occurs && self.seen.insert((place, breach))).then_some((place, breach)));
    }

    pub fn finish(&mut self, place: Place) {
        self.add(place, Breach::Repeated, self.repeats);
        self.add(
            place,
            Breach::PartlySkipped,
            (1..self.read).contains(&self.moved),
        );
    }

    pub fn describe(self, subject: &Subject) -> Vec<Finding> {
        let folded = fold(self.breaches, |&(place, breach)| {
            (subject.likeness(place), breach)
        });
        let describe = |((place, breach), repeats)| {
            let (kind, message, help) = match (
                breach,
                subject.sources.location(place)?.kind.as_str(),
            ) {
                (Breach::Repeated, "dma_compute") => (
                    Kind::Illegal,
                    "`dma_compute` scatters to the same index twice, but its indices must be \
                     unique",
                    "add up the rows that share an index first, or give each a transfer of its own",
                ),
                (Breach::PartlySkipped, "dma_transpose")
                    if subject.program.chip().generation == Generation::Trn2 =>
                {
                    (
                        Kind::Portability,
                        "an indirect `dma_transpose` has both valid and skipped indices",
                        "gather with `dma_copy` and then transpose, or point the unused \
                         indices at a valid row",
                    )
                }
                (Breach::PastTheEnd, _) => (
                    Kind::OutOfBounds,
                    "an index of a gather lies past the end of its data",
                    "a chip's result is undefined there, so clamp the indices first",
                ),
                _ => return None,
            };
            let finding = Finding::new(
                kind,
                message.into(),
                vec![subject.site(place, "this takes the indices")],
            );
            Some(Finding {
                help: vec![help.into()],
                repeats,
                ..finding
            })
        };
        folded.into_iter().filter_map(describe).collect()
    }
}
