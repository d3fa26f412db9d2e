//! The event-driven model.
//!
//! Each engine is a sequencer and a unit, with a short queue between them. Both keep their own time
//! and go on without the agenda until they meet a wait, which is only ever tested at the agenda's
//! present time: by then every update that could change its outcome has been applied. Each event
//! remembers the last thing that it waited for, which is all that the critical path needs.

mod agenda;
mod array;
mod dma;
mod engine;

use std::fmt::Write;

use index_vec::IndexVec;
use opentrn_isa::cost::Costs;
use opentrn_isa::{Chip, Engine, Update, UpdateMode, Wait, WaitMode};
use opentrn_sim::{Place, Semaphores};
use rustc_hash::FxHashMap;

use self::agenda::{Agenda, Item};
use self::array::Array;
use self::dma::Dma;
use self::engine::{Barrier, EngineState, Half};
use crate::error::{Error, Result};
use crate::ids::{EngineId, EventId};
use crate::timeline::{Event, Moment};
use crate::{Timeline, Workload};

/// A workload has no operand in a register.
const NO_REGISTERS: &[u32; Chip::REGISTERS] = &[0; Chip::REGISTERS];

struct Core {
    semaphores: Semaphores,
    changed: [Moment; Chip::SEMAPHORES],
    /// For each semaphore, a bit for each engine that waits for it.
    waiters: [u8; Chip::SEMAPHORES],
    array: Array,
}

struct Model<'a> {
    workload: &'a Workload,
    costs: &'a Costs,
    now: f64,
    agenda: Agenda,
    engines: IndexVec<EngineId, EngineState>,
    cores: Vec<Core>,
    dma: Dma,
    /// Who has reached each barrier, and when.
    barriers: FxHashMap<Barrier, Vec<(EngineId, Moment)>>,
    events: IndexVec<EventId, Event>,
}

impl Workload {
    pub fn time(&self, costs: &Costs) -> Result<Timeline> {
        let core = |_| Core {
            semaphores: Semaphores::new(),
            changed: [Moment::default(); Chip::SEMAPHORES],
            waiters: [0; Chip::SEMAPHORES],
            array: Array::default(),
        };
        let engine = |id: EngineId| EngineState::new(id.engine(), costs);
        let turns: usize = self.scripts.iter().map(|script| script.turns.len()).sum();
        let mut model = Model {
            workload: self,
            costs,
            now: 0.0,
            agenda: Agenda::default(),
            engines: self.engines().map(engine).collect(),
            cores: (0..self.cores()).map(core).collect(),
            dma: Dma::new(self),
            barriers: FxHashMap::default(),
            events: IndexVec::with_capacity(turns + self.transfers.len()),
        };
        model.run();
        model.check_finished()?;
        Ok(Timeline {
            events: model.events,
            dma_activity: model.dma.activity,
        })
    }

    fn engines(&self) -> impl Iterator<Item = EngineId> {
        self.scripts.indices()
    }
}

impl Model<'_> {
    fn run(&mut self) {
        self.workload.engines().for_each(|id| self.advance(id));
        loop {
            let next = self.agenda.next_time();
            let moved = self.dma.next_done();
            self.now = next.min(moved);
            if self.now == f64::INFINITY {
                return;
            } else if moved <= next {
                let event = self.dma.finish(&mut self.events);
                if let Some(transfer) = self.workload.transfer(&self.events[event]) {
                    self.signal(transfer.done, event);
                }
                continue;
            }
            match self.agenda.pop() {
                Item::Wake(id) => self.advance(id),
                Item::Update(update, event) => self.apply(update, event),
                Item::Transfer(id) => {
                    let event = &mut self.events[id];
                    self.dma
                        .start(self.now, id, event, self.workload, self.costs);
                }
            }
        }
    }

    /// Has the update follow the end of an event.
    fn signal(&mut self, update: Update, event: EventId) {
        if update.mode != UpdateMode::None {
            let time = self.events[event].end + self.costs.signal_ns;
            self.agenda.push(time, Item::Update(update, event));
        }
    }

    fn apply(&mut self, update: Update, event: EventId) {
        let number = usize::from(self.events[event].core);
        let semaphore = usize::from(update.semaphore);
        let core = &mut self.cores[number];
        core.semaphores.update(&update, NO_REGISTERS);
        core.changed[semaphore] = Moment::after(event, self.now);
        let waiters = std::mem::take(&mut core.waiters[semaphore]);
        for engine in Engine::ALL {
            if waiters >> engine as u8 & 1 == 1 {
                self.advance(EngineId::of(number, engine));
            }
        }
    }

    /// When an instruction that is otherwise `ready` passes its waits. With `None`, the engine is
    /// woken to ask again.
    fn pass(
        &mut self,
        id: EngineId,
        half: Half,
        waits: &[Wait; 2],
        mut ready: Moment,
    ) -> Option<Moment> {
        let waits = || waits.iter().filter(|wait| wait.mode != WaitMode::None);
        if waits().next().is_none() {
            return Some(ready);
        }
        if ready.time > self.now {
            let alarm = &mut self.engines[id].alarms[half as usize];
            if std::mem::replace(alarm, ready.time) != ready.time {
                self.agenda.push(ready.time, Item::Wake(id));
            }
            return None;
        }
        let core = &mut self.cores[id.core()];
        if let Some(unmet) = waits().find(|wait| !core.semaphores.allows(wait, NO_REGISTERS)) {
            core.waiters[usize::from(unmet.semaphore)] |= 1 << id.engine() as u8;
            return None;
        }
        for wait in waits() {
            let semaphore = usize::from(wait.semaphore);
            ready = ready.or_later(core.changed[semaphore]);
            if let WaitMode::EventSetThenClear | WaitMode::EventClearThenSet = wait.mode {
                core.semaphores.pass(wait);
                core.changed[semaphore] = ready;
                for engine in Engine::ALL {
                    let other = EngineId::of(id.core(), engine);
                    self.agenda.push(self.now, Item::Wake(other));
                }
            }
        }
        Some(ready)
    }

    fn check_finished(&self) -> Result<()> {
        let mut blocked = String::new();
        for id in self.workload.engines() {
            let Some(turn) = self.engines[id].oldest(&self.workload.scripts[id]) else {
                continue;
            };
            let place = Place {
                core: id.core(),
                engine: id.engine(),
                index: turn.slot as usize,
            };
            let semaphores = &self.cores[id.core()].semaphores;
            let mut waits = turn.waits.iter();
            let reason = match waits.find(|wait| !semaphores.allows(wait, NO_REGISTERS)) {
                Some(unmet) => semaphores.describe(unmet, NO_REGISTERS),
                None => "the others to reach this barrier".into(),
            };
            let text = self.workload.text(place);
            let _ = write!(blocked, "\n  {place}: {text}\n    waits for {reason}");
        }
        if blocked.is_empty() {
            return Ok(());
        }
        Err(Error::Program(format!(
            "deadlock: no engine can go on{blocked}"
        )))
    }
}
