//! The event-driven model.
//!
//! Each engine is a sequencer and a unit, with a short queue between them. The sequencer carries
//! out control instructions and starts transfers itself, and so runs ahead of the unit. Both keep
//! their own time and go on without the agenda until they meet a wait, which is only ever tested at
//! the agenda's present time.

mod agenda;
mod array;
mod dma;
mod engine;

use std::fmt::Write;

use opentrn_isa::cost::Costs;
use opentrn_isa::{Chip, Engine, Update, UpdateMode, Wait, WaitMode};
use opentrn_sim::{Place, Semaphores};
use rustc_hash::FxHashMap;

use self::agenda::{Agenda, Item};
use self::array::Array;
use self::dma::Dma;
use self::engine::Line;
use crate::error::{Error, Result};
use crate::timeline::{Event, Moment};
use crate::{Plan, Timeline};

/// A plan has no operand in a register.
const NO_REGISTERS: &[u32; Chip::REGISTERS] = &[0; Chip::REGISTERS];

struct Core {
    semaphores: Semaphores,
    changed: [Moment; Chip::SEMAPHORES],
    /// For each semaphore, a bit for each engine that waits for it.
    waiters: [u8; Chip::SEMAPHORES],
    array: Array,
}

struct Model<'a> {
    plan: &'a Plan,
    costs: &'a Costs,
    now: f64,
    agenda: Agenda,
    lines: Vec<Line>,
    cores: Vec<Core>,
    dma: Dma,
    /// Who has reached each barrier, and when. The key is a core for its engines' barrier, or the
    /// id of the cores'.
    barriers: FxHashMap<(bool, u32), Vec<(usize, Moment)>>,
    events: Vec<Event>,
}

impl Plan {
    pub fn time(&self, costs: &Costs) -> Result<Timeline> {
        let core = |_| Core {
            semaphores: Semaphores::new(),
            changed: [Moment::at(0.0); Chip::SEMAPHORES],
            waiters: [0; Chip::SEMAPHORES],
            array: Array::default(),
        };
        let turns: usize = self.streams.iter().map(|stream| stream.turns.len()).sum();
        let mut model = Model {
            plan: self,
            costs,
            now: 0.0,
            agenda: Agenda::default(),
            lines: (0..self.streams.len())
                .map(|number| Line::new(number, costs))
                .collect(),
            cores: (0..self.cores()).map(core).collect(),
            dma: Dma::new(self, costs),
            barriers: FxHashMap::default(),
            events: Vec::with_capacity(turns + self.transfers.len()),
        };
        model.run();
        model.check_finished()?;
        Ok(Timeline {
            events: model.events,
            dma_activity: model.dma.activity,
        })
    }
}

impl Model<'_> {
    fn run(&mut self) {
        (0..self.lines.len()).for_each(|line| self.advance(line));
        loop {
            let next = self.agenda.next_time();
            let moved = self.dma.next_done();
            self.now = next.min(moved);
            if self.now == f64::INFINITY {
                return;
            } else if moved <= next {
                let event = self.dma.finish(&mut self.events);
                self.complete_transfer(event);
                continue;
            }
            match self.agenda.pop() {
                Item::Wake(line) => self.advance(line),
                Item::Update(update, event) => self.apply(update, event),
                Item::Transfer(event) => {
                    self.dma
                        .start(self.now, event, self.plan, self.costs, &mut self.events)
                }
            }
        }
    }

    fn complete_transfer(&mut self, index: u32) {
        if let Some(transfer) = self.plan.transfer(&self.events[index as usize]) {
            self.signal(transfer.done, index);
        }
    }

    /// Has the update follow the end of an event.
    fn signal(&mut self, update: Update, event: u32) {
        if update.mode != UpdateMode::None {
            let time = self.events[event as usize].end + self.costs.signal_ns;
            self.agenda.push(time, Item::Update(update, event));
        }
    }

    fn apply(&mut self, update: Update, event: u32) {
        let number = usize::from(self.events[event as usize].core);
        let semaphore = usize::from(update.semaphore);
        let core = &mut self.cores[number];
        core.semaphores.update(&update, NO_REGISTERS);
        core.changed[semaphore] = Moment {
            time: self.now,
            cause: Some(event),
        };
        self.wake_waiters(number, semaphore);
    }

    fn wake_waiters(&mut self, core: usize, semaphore: usize) {
        let waiters = std::mem::take(&mut self.cores[core].waiters[semaphore]);
        for engine in Engine::ALL
            .into_iter()
            .filter(|&engine| waiters >> engine as u8 & 1 == 1)
        {
            self.advance(crate::plan::stream_number(core, engine));
        }
    }

    /// When an instruction that is otherwise `ready` passes its waits. With `None`, the engine is
    /// woken to ask again.
    fn pass(
        &mut self,
        line: usize,
        by_unit: bool,
        waits: &[Wait; 2],
        mut ready: Moment,
    ) -> Option<Moment> {
        let waits = || waits.iter().filter(|wait| wait.mode != WaitMode::None);
        if waits().next().is_none() {
            return Some(ready);
        }
        let Line {
            core: number,
            engine,
            alarms,
            ..
        } = &mut self.lines[line];
        if ready.time > self.now {
            if std::mem::replace(&mut alarms[usize::from(by_unit)], ready.time) != ready.time {
                self.agenda.push(ready.time, Item::Wake(line));
            }
            return None;
        }
        let core = &mut self.cores[*number];
        if let Some(unmet) = waits().find(|wait| !core.semaphores.allows(wait, NO_REGISTERS)) {
            core.waiters[usize::from(unmet.semaphore)] |= 1 << *engine as u8;
            return None;
        }
        for wait in waits() {
            let semaphore = usize::from(wait.semaphore);
            ready = ready.or_later(core.changed[semaphore]);
            if matches!(
                wait.mode,
                WaitMode::EventSetThenClear | WaitMode::EventClearThenSet
            ) {
                core.semaphores.pass(wait);
                core.changed[semaphore] = ready;
                let first = crate::plan::stream_number(*number, Engine::Pe);
                (first..first + Engine::ALL.len())
                    .for_each(|line| self.agenda.push(self.now, Item::Wake(line)));
            }
        }
        Some(ready)
    }

    fn check_finished(&self) -> Result<()> {
        let mut blocked = String::new();
        for (line, stream) in self.lines.iter().zip(&self.plan.streams) {
            let Some(turn) = stream.turns.get(line.oldest_turn()) else {
                continue;
            };
            let place = Place {
                core: line.core,
                engine: line.engine,
                index: turn.slot as usize,
            };
            let semaphores = &self.cores[line.core].semaphores;
            let unmet = turn
                .waits
                .iter()
                .find(|wait| !semaphores.allows(wait, NO_REGISTERS));
            let reason = unmet.map(|wait| semaphores.describe(wait, NO_REGISTERS));
            let reason = reason
                .as_deref()
                .unwrap_or("the others to reach this barrier");
            let _ = write!(
                blocked,
                "\n  {place}: {}\n    waits for {reason}",
                self.plan.text(place)
            );
        }
        if blocked.is_empty() {
            Ok(())
        } else {
            Err(Error::Program(format!(
                "deadlock: no engine can go on{blocked}"
            )))
        }
    }
}
