//! When to stop and ask, and which engines may move meanwhile.

use std::collections::HashMap;

use opentrn_isa::{Engine, Update};
use opentrn_sanitize::Subject;
use opentrn_sim::observer::{Control, Effect, Memories, Observer, Queue, State};
use opentrn_sim::{Error, Place};

use crate::breakpoint::{Breakpoint, Trigger};
use crate::residents::Residents;
use crate::{Console, show};

type Unit = (usize, Engine);

pub(crate) enum Goal {
    Start,
    Continue,
    /// The others are held.
    Engine {
        engine: Unit,
        left: u64,
    },
    /// In each round every engine that can move runs one instruction.
    Rounds {
        left: u64,
        moved: Vec<Unit>,
    },
    Quit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The user left before the program ended.
    Left,
    /// The program finished, deadlocked or failed, as the run's own result says.
    Ended,
}

pub struct Debugger<'a> {
    pub(crate) subject: &'a Subject<'a>,
    pub(crate) console: &'a mut dyn Console,
    pub(crate) core: usize,
    pub(crate) breakpoints: Vec<Breakpoint>,
    pub(crate) last_number: usize,
    pub(crate) residents: Residents<'a>,
    goal: Goal,
    ending: Ending,
    /// What the watches have seen since the machine was last at rest.
    hits: Vec<String>,
    /// The last instruction of each engine, and the last to change a semaphore.
    previous: HashMap<Unit, Place>,
    signaller: Option<Place>,
    /// Instructions that have been stopped at, and may now run.
    excused: Vec<Place>,
    /// Some engine was held under an earlier goal, so a standstill says nothing yet.
    is_stale: bool,
}

impl<'a> Debugger<'a> {
    pub fn new(subject: &'a Subject<'a>, console: &'a mut dyn Console) -> Debugger<'a> {
        Debugger {
            subject,
            console,
            core: 0,
            breakpoints: Default::default(),
            last_number: 0,
            residents: Default::default(),
            goal: Goal::Start,
            ending: Ending::Left,
            hits: Default::default(),
            previous: Default::default(),
            signaller: Default::default(),
            excused: Default::default(),
            is_stale: false,
        }
    }

    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Shows `lines`, and takes commands until one resumes.
    fn prompt(&mut self, lines: Vec<String>, state: &State) {
        lines.iter().for_each(|line| self.console.write(line));
        self.is_stale = true;
        self.goal = loop {
            let Some(line) = self.console.read() else {
                break Goal::Quit;
            };
            match self.command(&line, state) {
                Ok(Some(goal)) => break goal,
                Err(cause) if !self.console.complain(&cause) => break Goal::Quit,
                _ => {}
            }
        };
        self.residents.focus = None;
    }

    /// The machine can still be looked at, but not resumed.
    fn post_mortem(&mut self, lines: Vec<String>, state: &State) {
        self.ending = Ending::Ended;
        self.prompt(lines, state);
        while !matches!(self.goal, Goal::Quit) {
            self.prompt(vec!["the program has ended".into()], state);
        }
    }

    /// What to say, if the goal is reached or a watch has fired.
    fn news(&mut self, state: &State) -> Option<Vec<String>> {
        for Breakpoint {
            number: id,
            trigger,
            ..
        } in &mut self.breakpoints
        {
            let Trigger::Semaphore {
                core,
                number,
                least,
                seen,
            } = trigger
            else {
                continue;
            };
            let now = state.semaphore(*core, *number);
            let before = std::mem::replace(seen, now);
            if least.map_or(before != now, |least| before < least && least <= now) {
                let by = self
                    .signaller
                    .map(|place| format!(", after {}", show::instruction(self.subject, place)));
                self.hits.push(format!(
                    "breakpoint {id}: s{number} went from {before} to {now}{}",
                    by.unwrap_or_default()
                ));
            }
        }
        let mut lines = std::mem::take(&mut self.hits);
        match self.goal {
            Goal::Quit => return None,
            Goal::Start | Goal::Rounds { left: 0, .. } => {
                lines.extend(show::engines(self.subject, state))
            }
            Goal::Engine {
                engine: (core, engine),
                left: 0,
            } => {
                self.residents.focus = state.next(core, engine);
                lines.push(show::engine(self.subject, state, core, engine));
            }
            _ if lines.is_empty() => return None,
            _ => {}
        }
        Some(lines)
    }

    fn is_over(&self, state: &State) -> bool {
        (0..self.subject.program.core_count()).all(|core| {
            Engine::ALL
                .iter()
                .all(|&each| state.next(core, each).is_none())
        })
    }
}

impl Observer for Debugger<'_> {
    fn admit(&mut self, place: Place, state: &State) -> Control {
        let unit = (place.core, place.engine);
        loop {
            if let Some(lines) = self.news(state) {
                self.prompt(lines, state);
                continue;
            }
            let is_first_step = match &self.goal {
                Goal::Quit => return Control::Stop,
                Goal::Engine { engine, .. } if *engine != unit => return Control::Hold,
                Goal::Rounds { moved, .. } if moved.contains(&unit) => return Control::Hold,
                Goal::Engine { left: 1, .. } | Goal::Rounds { left: 1, .. } => true,
                _ => false,
            };
            let previous = self.previous.get(&unit).copied();
            let hit = self
                .breakpoints
                .iter()
                .find(|each| each.trigger.stops_before(place, previous));
            let Some(hit) = hit.filter(|_| !is_first_step && !self.excused.contains(&place)) else {
                break;
            };
            self.excused.push(place);
            self.residents.focus = Some(place);
            self.prompt(
                vec![format!(
                    "breakpoint {}: {}",
                    hit.number,
                    show::instruction(self.subject, place)
                )],
                state,
            );
        }
        match &mut self.goal {
            Goal::Engine { left, .. } => *left -= 1,
            Goal::Rounds { moved, .. } => moved.push(unit),
            _ => {}
        }
        self.excused.retain(|&excused| excused != place);
        self.previous.insert(unit, place);
        Control::Go
    }

    fn stalled(&mut self, state: &State) -> bool {
        if let Some(lines) = self.news(state) {
            self.prompt(lines, state);
        }
        let is_over = self.is_over(state);
        match &mut self.goal {
            Goal::Quit => {}
            _ if std::mem::take(&mut self.is_stale) => {}
            _ if is_over => self.post_mortem(vec!["the program has finished".into()], state),
            Goal::Engine { left, .. } => *left = 0,
            Goal::Rounds { left, moved } if !moved.is_empty() => {
                *left -= 1;
                *moved = Vec::new();
            }
            _ => {
                let lines = [
                    vec!["deadlock: no engine can go on".into()],
                    show::engines(self.subject, state),
                ];
                self.post_mortem(lines.concat(), state);
            }
        }
        !matches!(self.goal, Goal::Quit)
    }

    fn failed(&mut self, error: &Error, state: &State) {
        self.residents.focus = error.place;
        self.post_mortem(vec![format!("stopped: {error}")], state);
    }

    fn after(&mut self, effect: &Effect, _: &Memories) {
        let Some(write) = &effect.write else { return };
        self.residents.note_write(self.subject, effect.place, write);
        for each in self
            .breakpoints
            .iter()
            .filter(|each| each.trigger.is_hit_by(write))
        {
            let line = format!(
                "breakpoint {}: written by {}",
                each.number,
                show::instruction(self.subject, effect.place)
            );
            self.hits
                .extend((!self.hits.contains(&line)).then_some(line));
        }
    }

    fn signalled(&mut self, place: Place, _: Update) {
        self.signaller = Some(place);
    }

    fn transfer_finished(&mut self, place: Place, _: Queue, _: u8, _: u32) {
        self.signaller = Some(place);
    }
}
