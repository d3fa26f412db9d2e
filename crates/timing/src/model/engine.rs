//! One engine: its sequencer, its unit, and the queue between them.
//!
//! The sequencer takes the turns in order. It hands a computation to the queue, whose waits the unit
//! tests when it gets there, and carries out all else itself. So it runs ahead of the unit, except
//! that whatever others can see waits until the unit has drained.

use std::collections::VecDeque;

use opentrn_isa::cost::{Compute, Control, Costs, Time};
use opentrn_isa::{Engine, UpdateMode};

use super::{Item, Model};
use crate::ids::{EngineId, EventId, TurnId};
use crate::timeline::{Event, Moment};
use crate::workload::{Action, Script, Turn};

/// How many instructions a sequencer is ahead of its unit in traces, when it can be.
const fn queue_depth(engine: Engine) -> usize {
    match engine {
        Engine::Pe => 32,
        Engine::Dve => 10,
        _ => 2,
    }
}

#[derive(Clone, Copy)]
pub(super) enum Half {
    Sequencer,
    Unit,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Barrier {
    /// Of this core.
    Engines(usize),
    /// With this id.
    Cores(u32),
}

#[derive(Clone, Copy)]
enum AtBarrier {
    No,
    Waiting,
    Released(Moment),
}

pub(crate) struct EngineState {
    /// How many turns the sequencer has taken.
    taken: usize,
    sequencer_free: Moment,
    unit_free: Moment,
    /// When all that the unit has begun is in memory.
    drained: Moment,
    /// Turns that the unit has yet to begin, and when each was handed over.
    queue: VecDeque<(TurnId, Moment)>,
    /// When each free place in the queue became free.
    places: VecDeque<Moment>,
    at_barrier: AtBarrier,
    /// For each [`Half`], the time for which it last asked to be woken.
    pub(super) alarms: [f64; 2],
}

impl EngineState {
    pub(super) fn new(engine: Engine, costs: &Costs) -> EngineState {
        let awake = Moment::at(costs.waking(engine));
        EngineState {
            taken: 0,
            sequencer_free: awake,
            unit_free: awake,
            drained: awake,
            queue: VecDeque::new(),
            places: vec![awake; queue_depth(engine)].into(),
            at_barrier: AtBarrier::No,
            alarms: [-1.0; 2],
        }
    }

    /// The first of its turns that has not begun.
    pub(super) fn oldest<'a>(&self, script: &'a Script) -> Option<&'a Turn> {
        match self.queue.front() {
            Some(&(turn, _)) => Some(&script.turns[turn]),
            None => script.turns.get(self.taken),
        }
    }
}

impl Model<'_> {
    pub(super) fn advance(&mut self, id: EngineId) {
        while self.sequence(id).is_some() | self.execute(id).is_some() {}
    }

    /// Adds an event that takes no time yet.
    fn begin(&mut self, id: EngineId, turn: &Turn, enabled: Moment) -> EventId {
        let time = enabled.time;
        self.events.push(Event {
            core: id.core() as u8,
            engine: id.engine(),
            slot: turn.slot,
            row: self.workload.scripts[id].tasks[turn.slot as usize].row,
            is_transfer: false,
            share: turn.share,
            start: time,
            end: time,
            busy: (time, time),
            enabled,
        })
    }

    /// Gives an event its time from when it was last enabled, and returns when its engine is free
    /// again.
    fn spend(&mut self, id: EventId, time: Time, turn: &Turn) -> Moment {
        let event = &mut self.events[id];
        event.busy = (event.enabled.time, event.enabled.time + time.busy);
        event.end = event.busy.1 + time.latency;
        let free = Moment::after(id, event.busy.1);
        for update in turn.updates {
            self.signal(update, id);
        }
        free
    }

    /// Moves the sequencer on by one instruction, if it can be.
    fn sequence(&mut self, id: EngineId) -> Option<()> {
        let costs = self.costs;
        let script = &self.workload.scripts[id];
        let state = &mut self.engines[id];
        let turn = script.turns.get(state.taken)?;
        let action = script.tasks[turn.slot as usize].action;
        let updates = turn.updates.iter().any(|it| it.mode != UpdateMode::None);
        let control = match action {
            Action::Control(Control::Nothing)
                if !updates && turn.waits == [Default::default(); 2] =>
            {
                state.taken += 1;
                return Some(());
            }
            Action::Compute(_) => {
                let handed = state.sequencer_free.or_later(state.places.pop_front()?);
                state.queue.push_back((TurnId::new(state.taken), handed));
                state.sequencer_free = handed.delayed(costs.issue_ns);
                state.taken += 1;
                return Some(());
            }
            Action::Control(control) => control,
            Action::Clear(_) => Control::Drain,
            Action::ReturnAndReset => Control::Return,
            Action::Transfer(_) => Control::Plain,
        };
        let barrier = match control {
            Control::EngineBarrier | Control::Return => Some(Barrier::Engines(id.core())),
            Control::CoreBarrier(number) => Some(Barrier::Cores(number)),
            _ => None,
        };
        let mut ready = state.sequencer_free;
        if updates || barrier.is_some() || control == Control::Drain {
            let is_drained = state.queue.is_empty();
            ready = is_drained.then_some(ready.or_later(state.drained))?;
        }
        let enabled = match state.at_barrier {
            AtBarrier::No => {
                let enabled = self.pass(id, Half::Sequencer, &turn.waits, ready)?;
                if let Some(barrier) = barrier {
                    self.reach(id, barrier, enabled);
                    return Some(());
                }
                enabled
            }
            AtBarrier::Waiting => return None,
            AtBarrier::Released(moment) => moment,
        };
        let time = match action {
            Action::Transfer(transfer) => costs.launch(self.workload.transfers[transfer].launch),
            _ => Time {
                busy: costs.control(control),
                latency: 0.0,
            },
        };
        let event = self.begin(id, turn, enabled);
        let free = self.spend(
            event,
            Time {
                latency: 0.0,
                ..time
            },
            turn,
        );
        let state = &mut self.engines[id];
        state.sequencer_free = free;
        state.at_barrier = AtBarrier::No;
        state.taken += 1;
        match action {
            Action::Clear(clear) => {
                for &update in &self.workload.clears[clear] {
                    self.signal(update, event);
                }
            }
            Action::ReturnAndReset if id.engine() == Engine::Sp => {
                // Signals that were given before the barrier have arrived by then.
                let time = enabled.time + costs.signal_ns + costs.barrier_ns;
                for update in opentrn_sim::cleared(&[u32::MAX; 8], false) {
                    self.agenda.push(time, Item::Update(update, event));
                }
            }
            Action::Transfer(_) => {
                let transfer = self.events.next_idx();
                self.events.push(Event {
                    is_transfer: true,
                    enabled: free,
                    ..self.events[event]
                });
                let arrival = free.time + time.latency;
                self.agenda.push(arrival, Item::Transfer(transfer));
            }
            _ => {}
        }
        Some(())
    }

    fn reach(&mut self, id: EngineId, barrier: Barrier, moment: Moment) {
        self.engines[id].at_barrier = AtBarrier::Waiting;
        let arrivals = self.barriers.entry(barrier).or_default();
        arrivals.push((id, moment));
        let expected = match barrier {
            Barrier::Engines(_) => Engine::ALL.len(),
            Barrier::Cores(_) => self.cores.len(),
        };
        if arrivals.len() == expected {
            let moments = arrivals.iter().map(|&(_, moment)| moment);
            let last = moments.fold(moment, Moment::or_later);
            for (id, _) in arrivals.drain(..) {
                self.engines[id].at_barrier = AtBarrier::Released(last);
                self.agenda.push(last.time.max(self.now), Item::Wake(id));
            }
        }
    }

    /// Has the unit begin one instruction, if it can.
    fn execute(&mut self, id: EngineId) -> Option<()> {
        let costs = self.costs;
        let script = &self.workload.scripts[id];
        let state = &self.engines[id];
        let &(turn, handed) = state.queue.front()?;
        let turn = &script.turns[turn];
        let Action::Compute(work) = &script.tasks[turn.slot as usize].action else {
            unreachable!("only computations are handed to a unit");
        };
        let ready = handed
            .or_later(state.unit_free)
            .or_later(self.cores[id.core()].array.free_for(work));
        let start = self.pass(id, Half::Unit, &turn.waits, ready)?;
        let event = self.begin(id, turn, start);
        let array = &mut self.cores[id.core()].array;
        let enabled = &mut self.events[event].enabled;
        let mut time = match work {
            Compute::Matmul(matmul) => {
                *enabled = enabled.or_later(array.loaded);
                array.multiply(enabled.time, event, matmul, costs)
            }
            _ => costs.compute(id.engine(), work),
        };
        time.busy += f64::from(turn.operator_steps) / costs.pool_ghz;
        if let Compute::Weights(_) = work {
            array.loaded = Moment::after(event, start.time + time.busy);
        }
        let begun = Moment::after(event, enabled.time);
        let free = self.spend(event, time, turn);
        let state = &mut self.engines[id];
        state.unit_free = if id.engine() == Engine::Pe {
            begun
        } else {
            free
        };
        state.drained = state.drained.or_later(free.delayed(time.latency));
        state.queue.pop_front();
        state.places.push_back(Moment::after(event, start.time));
        Some(())
    }
}
