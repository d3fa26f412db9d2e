//! One engine: its sequencer, its unit, and the queue between them.

use std::collections::VecDeque;

use opentrn_isa::cost::{Costs, Time};
use opentrn_isa::{Engine, UpdateMode};

use super::{Item, Model};
use crate::plan::{Launch, Turn, Work};
use crate::timeline::{Event, Moment};

/// The order in which the runtime releases the engines.
const WAKING: [Engine; 5] = [
    Engine::Sp,
    Engine::Dve,
    Engine::Pool,
    Engine::Act,
    Engine::Pe,
];

/// How many instructions a sequencer is ahead of its unit in traces, when it can be.
const fn queue_depth(engine: Engine) -> usize {
    match engine {
        Engine::Pe => 32,
        Engine::Dve => 10,
        _ => 2,
    }
}

#[derive(Clone, Copy)]
enum Barrier {
    Ahead,
    Reached,
    Released(Moment),
}

pub(super) struct Line {
    pub core: usize,
    pub engine: Engine,
    /// The sequencer's next turn.
    next: usize,
    sequencer_free: Moment,
    unit_free: Moment,
    /// When all that the unit has begun is in memory.
    drained: Moment,
    /// Turns that the unit has yet to begin, and when each was handed over.
    queue: VecDeque<(usize, Moment)>,
    /// When each free place in the queue became free.
    places: VecDeque<Moment>,
    barrier: Barrier,
    /// The times for which the sequencer and the unit last asked to be woken.
    pub alarms: [f64; 2],
}

impl Line {
    pub fn new(number: usize, costs: &Costs) -> Line {
        let engine = Engine::ALL[number % Engine::ALL.len()];
        let awake = Moment::at(
            WAKING.iter().take_while(|&&other| other != engine).count() as f64 * costs.wake_ns,
        );
        Line {
            core: number / Engine::ALL.len(),
            engine,
            next: 0,
            sequencer_free: awake,
            unit_free: awake,
            drained: awake,
            queue: VecDeque::new(),
            places: vec![awake; queue_depth(engine)].into(),
            barrier: Barrier::Ahead,
            alarms: [-1.0; 2],
        }
    }

    /// The first turn that has not begun.
    pub fn oldest_turn(&self) -> usize {
        self.queue.front().map_or(self.next, |&(turn, _)| turn)
    }
}

impl Model<'_> {
    pub(super) fn advance(&mut self, line: usize) {
        while self.sequence(line).is_some() | self.execute(line).is_some() {}
    }

    /// Adds an event that takes no time yet, and returns its position.
    fn begin(&mut self, number: usize, turn: &Turn, enabled: Moment) -> u32 {
        let Line { core, engine, .. } = &self.lines[number];
        let Turn { slot, share, .. } = *turn;
        let row = self.plan.streams[number].steps[slot as usize].row;
        let time = enabled.time;
        let core = *core as u8;
        let engine = *engine;
        let busy = (time, time);
        self.events.push(Event {
            core,
            engine,
            slot,
            row,
            is_transfer: false,
            share,
            start: time,
            end: time,
            busy,
            enabled,
        });
        self.events.len() as u32 - 1
    }

    /// Gives an event its time from when it was last enabled, and returns when its engine is free
    /// again.
    fn spend(&mut self, index: u32, time: Time, turn: &Turn) -> Moment {
        let event = &mut self.events[index as usize];
        event.busy = (event.enabled.time, event.enabled.time + time.busy);
        event.end = event.busy.1 + time.latency;
        let free = Moment {
            time: event.busy.1,
            cause: Some(index),
        };
        turn.updates
            .iter()
            .for_each(|&update| self.signal(update, index));
        free
    }

    /// Moves the sequencer on by one instruction, if it can be.
    fn sequence(&mut self, number: usize) -> Option<()> {
        let costs = self.costs;
        let stream = &self.plan.streams[number];
        let line = &mut self.lines[number];
        let turn = stream.turns.get(line.next)?;
        let work = stream.steps[turn.slot as usize].work;
        let updates = turn
            .updates
            .iter()
            .any(|update| update.mode != UpdateMode::None);
        let busy = match work {
            Work::Nothing if !updates && turn.waits == [Default::default(); 2] => {
                line.next += 1;
                return Some(());
            }
            Work::LoadTables | Work::LoadWeights { .. } | Work::Matmul { .. } | Work::Vector(_) => {
                let handed = line.sequencer_free.or_later(line.places.pop_front()?);
                line.queue.push_back((line.next, handed));
                line.sequencer_free = Moment {
                    time: handed.time + costs.issue_ns,
                    ..handed
                };
                line.next += 1;
                return Some(());
            }
            Work::RegisterAccess => costs.register_access_ns,
            Work::CoreBarrier(_) => costs.dma_finish_ns,
            // The runtime makes two barriers of it, with the reset between them.
            Work::Return { .. } => costs.signal_ns + 2.0 * costs.control_ns,
            Work::Transfer(index) => launch(self.plan.transfers[index as usize].launch, costs).busy,
            _ => costs.control_ns,
        };
        let mut ready = line.sequencer_free;
        // Whatever others can see keeps its place after the unit's work.
        let is_barrier = matches!(
            work,
            Work::EngineBarrier | Work::Return { .. } | Work::CoreBarrier(_)
        );
        if updates || is_barrier || matches!(work, Work::Drain | Work::Clear(_)) {
            ready = line
                .queue
                .is_empty()
                .then_some(ready.or_later(line.drained))?;
        }
        let enabled = match line.barrier {
            Barrier::Ahead => self.pass(number, false, &turn.waits, ready)?,
            Barrier::Reached => return None,
            Barrier::Released(moment) => moment,
        };
        if matches!(self.lines[number].barrier, Barrier::Ahead) {
            match work {
                Work::EngineBarrier | Work::Return { .. } => {
                    return self.reach(number, (false, self.lines[number].core as u32), enabled);
                }
                Work::CoreBarrier(id) => return self.reach(number, (true, id), enabled),
                _ => {}
            }
        }
        let event = self.begin(number, turn, enabled);
        let free = self.spend(event, Time { busy, latency: 0.0 }, turn);
        let line = &mut self.lines[number];
        (line.sequencer_free, line.barrier, line.next) = (free, Barrier::Ahead, line.next + 1);
        match work {
            Work::Clear(index) => self.plan.clears[index as usize]
                .iter()
                .for_each(|&update| self.signal(update, event)),
            Work::Return {
                resets_semaphores: true,
            } if self.lines[number].engine == Engine::Sp => {
                // Signals that were given before the barrier have arrived by then.
                let time = enabled.time + costs.signal_ns + costs.control_ns;
                for update in opentrn_sim::cleared(&[u32::MAX; 8], false) {
                    self.agenda.push(time, Item::Update(update, event));
                }
            }
            Work::Transfer(index) => {
                let latency = launch(self.plan.transfers[index as usize].launch, costs).latency;
                self.events.push(Event {
                    is_transfer: true,
                    enabled: free,
                    ..self.events[event as usize]
                });
                self.agenda
                    .push(free.time + latency, Item::Transfer(event + 1));
            }
            _ => {}
        }
        Some(())
    }

    fn reach(&mut self, number: usize, key: (bool, u32), moment: Moment) -> Option<()> {
        self.lines[number].barrier = Barrier::Reached;
        let arrivals = self.barriers.entry(key).or_default();
        arrivals.push((number, moment));
        if arrivals.len()
            == if key.0 {
                self.cores.len()
            } else {
                Engine::ALL.len()
            }
        {
            let last = arrivals
                .iter()
                .fold(moment, |last, (_, moment)| last.or_later(*moment));
            for (line, _) in arrivals.drain(..) {
                self.lines[line].barrier = Barrier::Released(last);
                self.agenda.push(last.time.max(self.now), Item::Wake(line));
            }
        }
        Some(())
    }

    /// Has the unit begin one instruction, if it can.
    fn execute(&mut self, number: usize) -> Option<()> {
        let costs = self.costs;
        let stream = &self.plan.streams[number];
        let line = &self.lines[number];
        let &(turn, handed) = line.queue.front()?;
        let core = line.core;
        let engine = line.engine;
        let turn = &stream.turns[turn];
        let work = stream.steps[turn.slot as usize].work;
        let ready = handed
            .or_later(line.unit_free)
            .or_later(self.cores[core].array.free_for(work));
        let start = self.pass(number, true, &turn.waits, ready)?;
        let event = self.begin(number, turn, start);
        let array = &mut self.cores[core].array;
        let enabled = &mut self.events[event as usize].enabled;
        let time = match work {
            Work::Vector(work) => {
                let time = costs.vector(engine, &work);
                Time {
                    busy: time.busy + f64::from(turn.operator_steps) / costs.pool_ghz,
                    ..time
                }
            }
            Work::LoadWeights {
                columns,
                walk,
                buses,
            } => array.load(
                start.time,
                event,
                costs.load_weights(columns.into(), walk, buses),
                costs,
            ),
            Work::Matmul {
                columns,
                walk,
                tiles,
                ..
            } => array.multiply(enabled, event, (columns, walk, tiles), costs),
            _ => Time {
                busy: costs.act_tables_ns,
                latency: 0.0,
            },
        };
        let begun = Moment {
            time: enabled.time,
            cause: Some(event),
        };
        let free = self.spend(event, time, turn);
        let line = &mut self.lines[number];
        // The array has its own account of what is taken, so that loads overlap matmuls.
        line.unit_free = if engine == Engine::Pe { begun } else { free };
        line.drained = line.drained.or_later(Moment {
            time: free.time + time.latency,
            ..free
        });
        line.queue.pop_front();
        line.places.push_back(Moment {
            time: start.time,
            ..begun
        });
        Some(())
    }
}

/// The sequencer's time, and from then to the first byte.
fn launch(launch: Launch, costs: &Costs) -> Time {
    let (busy, latency) = match launch {
        Launch::Trigger => (costs.trigger_ns, costs.trigger_start_ns),
        Launch::Indirect => (
            2.0 * costs.trigger_ns,
            2.0 * costs.trigger_start_ns + costs.dma_finish_ns,
        ),
        Launch::Hardware => (costs.hardware_dge_ns, costs.hardware_dge_start_ns),
        Launch::Software => (costs.software_dge_ns, costs.software_dge_start_ns),
        Launch::Collective { .. } => (costs.trigger_ns, costs.trigger_start_ns),
    };
    Time { busy, latency }
}
