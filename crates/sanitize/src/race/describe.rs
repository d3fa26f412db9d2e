//! Races in words, with the waits that would end them.

use foldhash::HashSet;
use opentrn_isa::WaitMode;
use opentrn_sim::Place;

use super::hazards::WINDOW;
use super::{Mark, Race, Races, Verdict, writes};
use crate::finding::fold;
use crate::order::{Fixer, Order};
use crate::trace::Trace;
use crate::{Finding, Fix, Kind, Severity, Site, Subject};

struct Describer<'a> {
    subject: &'a Subject<'a>,
    trace: &'a Trace,
    fixer: Fixer<'a>,
    /// The instructions that read what nothing had written.
    fresh_readers: &'a HashSet<Place>,
}

impl Races {
    pub fn describe(
        &self,
        subject: &Subject,
        trace: &Trace,
        order: &Order,
        fresh_readers: &HashSet<Place>,
    ) -> Vec<Finding> {
        if self.list.is_empty() {
            return Vec::new();
        }
        let describer = Describer {
            subject,
            trace,
            fixer: Fixer::new(order, subject.program.core_count()),
            fresh_readers,
        };
        let likeness = |mark: Mark| {
            (
                subject.likeness(trace.step(mark.step).place()),
                writes(mark),
            )
        };
        // The race that stands for its like is the first in the program's text, whatever the
        // schedule.
        let is_outweighed = |race: &Race| {
            let places = race.marks.map(|mark| trace.step(mark.step).place());
            race.verdict != Verdict::Race
                && self
                    .positions
                    .contains_key(&(Verdict::Race, race.memory, places))
        };
        let mut races = Vec::from_iter(self.list.iter().filter(|race| !is_outweighed(race)));
        races.sort_by_key(|race| {
            race.writer_first(trace)
                .map(|mark| trace.step(mark.step).place().index)
        });
        let mut folded = fold(races, |race| {
            (
                race.verdict,
                race.memory,
                race.writer_first(trace).map(likeness),
            )
        });
        folded.sort_by_key(|(race, _)| race.marks[1].step);
        folded
            .into_iter()
            .map(|(race, repeats)| Finding {
                repeats,
                ..describer.race(race)
            })
            .collect()
    }
}

impl Race {
    /// So that a race reads the same whichever access this schedule ran first.
    fn writer_first(&self, trace: &Trace) -> [Mark; 2] {
        let [earlier, later] = self.marks;
        let position = |mark: Mark| {
            Some(trace.step(mark.step).place()).map(|place| (place.core, place.engine, place.index))
        };
        let keeps_order = match self.marks.map(writes) {
            _ if earlier.actor == later.actor => true,
            [true, true] => position(earlier) <= position(later),
            [is_write, _] => is_write,
        };
        if keeps_order {
            [earlier, later]
        } else {
            [later, earlier]
        }
    }
}

fn verb(mark: Mark) -> &'static str {
    if writes(mark) { "writes" } else { "reads" }
}

impl Describer<'_> {
    fn place(&self, mark: Mark) -> Place {
        self.trace.step(mark.step).place()
    }

    fn actor(&self, mark: Mark) -> &'static str {
        if self.trace.is_transfer(mark.step) {
            "a DMA"
        } else {
            self.place(mark).engine.name()
        }
    }

    fn site(&self, mark: Mark) -> Site {
        let doer = if self.trace.is_transfer(mark.step) {
            "the DMA that this starts"
        } else {
            "this"
        };
        self.subject
            .site(self.place(mark), format!("{doer} {}", verb(mark)))
    }

    fn race(&self, race: &Race) -> Finding {
        let marks @ [first, second] = race.writer_first(self.trace);
        let mut bytes = self.subject.bytes(race.memory, race.hull);
        let noun = format!("bytes of {}", bytes.memory.to_uppercase());
        let cores_differ = self.place(first).core != self.place(second).core;
        let [one, other] = marks.map(|mark| match cores_differ {
            true => format!("{} on core {}", self.actor(mark), self.place(mark).core),
            false => self.actor(mark).to_owned(),
        });
        let one = if one == other && self.trace.is_transfer(first.step) {
            "another DMA".into()
        } else {
            one
        };
        let message = match first.actor == second.actor {
            true if self.trace.is_transfer(first.step) => {
                format!(
                    "a DMA {} {noun} that an earlier one of its queue may still be using",
                    verb(second)
                )
            }
            true => format!(
                "{other} {} {noun} that its own earlier instruction may still be {}",
                verb(second),
                if writes(first) { "writing" } else { "reading" }
            ),
            false => format!(
                "{other} {} {noun} that {one} {}, and nothing orders the two",
                verb(second),
                verb(first)
            ),
        };
        if race.memory.pitch().is_some() {
            let far_sides = marks
                .iter()
                .flat_map(|mark| self.trace.touches_of(mark.step));
            let mut tensors = far_sides
                .take(64)
                .filter_map(|(memory, at)| self.subject.variable(memory, at));
            bytes.tensor = tensors.next().map(|variable| variable.name.into());
        }
        let mut finding = Finding::new(
            Kind::Race,
            message,
            marks.map(|mark| self.site(mark)).into(),
        );
        finding.bytes = Some(bytes);
        if race.verdict == Verdict::EqualStores {
            let message =
                format!("{other} stores the same {noun} as {one}, and nothing orders the two");
            let notes = vec![
                "this does no harm as long as both orders give the same values, as they do here"
                    .into(),
            ];
            return Finding {
                severity: Severity::Warning,
                message,
                notes,
                ..finding
            };
        }
        if race.verdict == Verdict::UnusedLoad {
            let notes = vec![
                "this does no harm as long as nothing reads the loaded tile, and here nothing does"
                    .into(),
            ];
            return Finding {
                severity: Severity::Warning,
                notes,
                ..finding
            };
        }
        if first.actor == second.actor {
            finding
                .notes
                .push(match self.trace.is_transfer(first.step) {
                    true => "the transfers of one queue finish in order, but overlap".into(),
                    false => format!(
                        "an engine's instructions overlap unless they are {WINDOW} or more apart"
                    ),
                });
        }
        if cores_differ {
            finding.help.push(
                "put a `core_barrier` on both cores, after one access is complete and \
                     before the other"
                    .into(),
            );
        }
        // A read that found nothing written can only be meant to come second.
        let read_too_soon =
            !writes(race.marks[0]) && self.fresh_readers.contains(&self.place(second));
        for [from, to] in
            [[0, 1], [1, 0]]
                .into_iter()
                .take(if read_too_soon || first.actor == second.actor {
                    1
                } else {
                    2
                })
        {
            if let Some((wait, update)) = self.fixer.wait_for(marks[from], marks[to].step) {
                let wait = wait.to_string();
                let update = update.map(|update| update.to_string());
                finding.fixes.push(Fix {
                    first: from,
                    second: to,
                    wait,
                    update,
                });
            }
        }
        let help = finding
            .fixes
            .iter()
            .enumerate()
            .map(|(n, fix)| self.help(&finding.sites, marks, fix, n > 0));
        finding.help.extend(Vec::from_iter(help));
        finding
    }

    fn help(&self, sites: &[Site], marks: [Mark; 2], fix: &Fix, is_alternative: bool) -> String {
        let first = sites[fix.first].name();
        let second = sites[fix.second].name();
        let wait = &fix.wait;
        let update = fix
            .update
            .as_ref()
            .map(|update| format!("add `update={update}` to {first}, and "));
        // A slot has room for one wait, and for one value, which an update may have taken.
        let is_taken = self
            .subject
            .program
            .instruction_at(self.place(marks[fix.second]))
            .is_none_or(|instruction| {
                instruction.wait.mode != WaitMode::None || instruction.update.mode.takes_value()
            });
        let wait = if is_taken {
            format!("put `nop wait={wait}` before")
        } else {
            format!("add `wait={wait}` to")
        };
        let condition = if is_alternative {
            format!("or, if {first} must come first, ")
        } else {
            String::new()
        };
        format!("{condition}{}{wait} {second}", update.unwrap_or_default())
    }
}
