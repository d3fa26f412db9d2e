//! Why nothing can move: a count that nothing reaches, or a cycle of waits.

use opentrn_isa::{Engine, Op, UpdateMode, Wait, WaitMode};
use opentrn_sim::observer::{Barrier, State};
use opentrn_sim::{Place, Program};

use crate::{Finding, Kind, Site, Subject};

/// Each engine that has not finished, when nothing could move.
#[derive(Default)]
pub struct Standstill(Vec<Blocked>);

struct Blocked {
    place: Place,
    barrier: Option<Barrier>,
    /// Each with the count that it finds, and both in words.
    waits: Vec<(Wait, u32, String)>,
}

/// What a blocked engine depends on.
enum Need {
    /// Another blocked engine, and the instruction of it that would help.
    From(usize, Place),
    /// Nothing can help, for this reason.
    Hopeless(String),
}

/// Says what a wait wants and what it finds.
pub fn describe_wait(state: &State, core: usize, wait: Wait) -> String {
    match wait.mode as u8 >= WaitMode::EventSet as u8 {
        true => format!(
            "{wait}, and the event is {}",
            if state.event(core, wait.semaphore) {
                "set"
            } else {
                "clear"
            }
        ),
        false => format!(
            "{wait}, and s{} is {}",
            wait.semaphore,
            state.semaphore(core, wait.semaphore)
        ),
    }
}

impl Standstill {
    pub fn of(program: &Program, state: &State) -> Standstill {
        let engines =
            (0..program.core_count()).flat_map(|core| Engine::ALL.map(|engine| (core, engine)));
        let blocked = engines.filter_map(|(core, engine)| {
            let found = |wait: Wait| {
                (
                    wait,
                    state.semaphore(core, wait.semaphore),
                    describe_wait(state, core, wait),
                )
            };
            let waits = state.unmet(core, engine).into_iter().map(found).collect();
            Some(Blocked {
                place: state.next(core, engine)?,
                barrier: state.barrier(core, engine),
                waits,
            })
        });
        Standstill(blocked.collect())
    }

    /// One finding for each cause, with a note for each engine that is only held up by it.
    pub fn describe(&self, subject: &Subject) -> Vec<Finding> {
        let needs: Vec<_> = self
            .0
            .iter()
            .map(|blocked| self.need(subject.program, blocked))
            .collect();
        let next = |n: usize| {
            if let Need::From(other, _) = needs[n] {
                other
            } else {
                n
            }
        };
        let cause_of = |n: usize| {
            let inside = (0..needs.len()).fold(n, |n, _| next(n));
            let mut cycle: Vec<_> =
                std::iter::successors(Some(inside), |&n| Some(next(n)).filter(|&n| n != inside))
                    .collect();
            let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at]).unwrap_or(0);
            cycle.rotate_left(lowest);
            cycle
        };
        let causes = (0..needs.len())
            .map(cause_of)
            .enumerate()
            .filter(|(n, cycle)| cycle[0] == *n);
        let describe = |(first, cycle): (usize, Vec<usize>)| {
            let sites = cycle
                .iter()
                .map(|&n| self.site(subject, n, &needs[n]))
                .collect();
            let message = match &needs[first] {
                Need::Hopeless(reason) => reason.clone(),
                Need::From(..) if cycle.len() == 1 => {
                    format!(
                        "{} waits for a signal that only it can give, later",
                        self.0[first].place.engine
                    )
                }
                Need::From(..) => {
                    let names: Vec<_> = cycle
                        .iter()
                        .chain([&first])
                        .map(|&n| self.0[n].place.engine.name())
                        .collect();
                    format!(
                        "the engines wait for each other in a cycle: {}",
                        names.join(" -> ")
                    )
                }
            };
            let behind = (0..needs.len()).filter(|n| !cycle.contains(n) && cause_of(*n) == cycle);
            let notes = behind.map(|n| {
                format!(
                    "{} is held up by this: it {}",
                    self.0[n].place,
                    self.0[n].reason()
                )
            });
            Finding {
                notes: notes.collect(),
                ..Finding::new(Kind::Deadlock, message, sites)
            }
        };
        causes.map(describe).collect()
    }

    fn site(&self, subject: &Subject, n: usize, need: &Need) -> Site {
        let blocked = &self.0[n];
        let remedy = match *need {
            Need::From(_, place) if blocked.barrier.is_some() => {
                format!("; {place} has not passed")
            }
            Need::From(_, place) => format!(
                "; {} instruction {} would signal it",
                place.engine, place.index
            ),
            Need::Hopeless(_) => String::new(),
        };
        subject.site(blocked.place, format!("{}{remedy}", blocked.reason()))
    }

    fn need(&self, program: &Program, blocked: &Blocked) -> Need {
        let core = blocked.place.core;
        let Some(barrier) = blocked.barrier else {
            let needs = blocked
                .waits
                .iter()
                .map(|&(wait, count, _)| self.signaller(program, blocked.place, wait, count));
            let worst = needs.min_by_key(|need| matches!(need, Need::From(..)));
            return worst.unwrap_or_else(|| Need::Hopeless("an engine cannot go on".into()));
        };
        let takes_part = |other: &Blocked| match barrier {
            Barrier::Engines => other.place.core == core,
            Barrier::Cores(_) => other.place.core != core,
        };
        let will_arrive = |other: &Blocked| {
            remaining(program, other.place)
                .0
                .filter_map(|place| program.instruction_at(place))
                .any(|instruction| {
                    matches!(
                        (instruction.op, barrier),
                        (Op::EngineBarrier(_), Barrier::Engines)
                            | (Op::CoreBarrier(_), Barrier::Cores(_))
                    )
                })
        };
        let late = self.0.iter().position(|other| {
            takes_part(other) && other.barrier != Some(barrier) && will_arrive(other)
        });
        match (late, barrier) {
            (Some(other), _) => Need::From(other, self.0[other].place),
            (None, Barrier::Cores(_)) => {
                Need::Hopeless("the other core never reaches this barrier".into())
            }
            (None, Barrier::Engines) => {
                let first = self
                    .0
                    .iter()
                    .position(|other| takes_part(other) && other.barrier == Some(barrier));
                if let Some(first) = first.filter(|&first| self.0[first].place != blocked.place) {
                    return Need::From(first, self.0[first].place);
                }
                let is_here = |engine| {
                    self.0.iter().any(|other| {
                        (other.place.core, other.place.engine, other.barrier)
                            == (core, engine, Some(barrier))
                    })
                };
                let absent: Vec<_> = Engine::ALL
                    .into_iter()
                    .filter(|&engine| !is_here(engine))
                    .map(Engine::name)
                    .collect();
                Need::Hopeless(format!(
                    "this barrier is never reached by {}",
                    absent.join(", ")
                ))
            }
        }
    }

    /// Looks through what is left of each stream for the signals that a wait needs.
    fn signaller(&self, program: &Program, waiter: Place, wait: Wait, count: u32) -> Need {
        use UpdateMode::*;
        let target = u64::from(wait.value) + u64::from(wait.mode == WaitMode::Gt);
        let rises = matches!(wait.mode, WaitMode::Ge | WaitMode::Gt | WaitMode::Eq)
            && u64::from(count) < target;
        let on_event = wait.mode as u8 >= WaitMode::EventSet as u8;
        let mut most = u64::from(count);
        let mut unbounded = false;
        let mut helper = Option::None;
        for (n, other) in self
            .0
            .iter()
            .enumerate()
            .filter(|(_, other)| other.place.core == waiter.core)
        {
            let (places, loops) = remaining(program, other.place);
            let signals = places.flat_map(|place| {
                program
                    .signals_at(place)
                    .into_iter()
                    .map(move |each| (place, each))
            });
            for (place, update) in signals.filter(|(_, update)| update.semaphore == wait.semaphore)
            {
                let value = u64::from(update.value);
                let (helps, added) = match update.mode {
                    None => (false, Some(0)),
                    SetEvent | SetEventOnRead | ClearEvent | ClearEventOnRead => {
                        (on_event, Option::None)
                    }
                    _ if on_event => (false, Some(0)),
                    Increment | IncrementOnRead => (rises, Some(1)),
                    Add | AddOnRead => (rises, Some(value)),
                    AddRegister | AddRegisterOnRead => (rises, Option::None),
                    Write | WriteOnRead => (!rises || value > 0, Some(value)),
                    WriteRegister | WriteRegisterOnRead => (true, Option::None),
                    _ => (!rises, Some(0)),
                };
                if helps {
                    most += added.unwrap_or(0);
                    unbounded |= loops || added.is_none();
                    helper.get_or_insert((n, place));
                }
            }
        }
        let engine = waiter.engine;
        let semaphore = wait.semaphore;
        match helper {
            Some((n, place)) if !rises || unbounded || most >= target => Need::From(n, place),
            _ if rises => Need::Hopeless(format!(
                "{engine} waits for {wait}, but s{semaphore} can reach only {most}"
            )),
            _ => Need::Hopeless(format!(
                "{engine} waits for {wait}, but nothing that is left brings that about"
            )),
        }
    }
}

impl Blocked {
    fn reason(&self) -> String {
        match self.barrier {
            Some(Barrier::Engines) => "waits for the other engines".into(),
            Some(Barrier::Cores(_)) => "waits for the other core".into(),
            None => format!(
                "waits for {}",
                Vec::from_iter(self.waits.iter().map(|wait| &*wait.2)).join("; and for ")
            ),
        }
    }
}

/// The instructions that an engine may still run, the next first, and whether it may run some
/// again.
fn remaining(program: &Program, next: Place) -> (impl Iterator<Item = Place>, bool) {
    let all = || program.places(next.core, next.engine);
    let is_branch = |place| {
        program
            .instruction_at(place)
            .is_some_and(|each| matches!(each.op, Op::Branch(_)))
    };
    let loops = all().skip(next.index).any(is_branch);
    (
        all()
            .skip(next.index)
            .chain(all().take(if loops { next.index } else { 0 })),
        loops,
    )
}
