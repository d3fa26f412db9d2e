//! The record of a run: its steps, what they touched, and what they waited for.
//!
//! An actor is an engine or a DMA queue. A step is one instruction or one transfer. Each actor
//! counts its steps in ticks, two for each: the odd one when it has read, the even one when it has
//! written.

use std::collections::VecDeque;

use foldhash::HashMap;
use index_vec::IndexVec;
use opentrn_isa::{Engine, Op, Update, Wait};
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Barrier, Effect, Memory, Queue};

use crate::order::{Semaphores, Signal};
use crate::shadow::{Extent, Loop, entry, number_of};

/// Steps and touches together. They take about 2 GB.
pub const MAX_ENTRIES: usize = 1 << 25;

index_vec::define_index_type! {
    /// A position in [`Trace::steps`].
    pub struct StepId = u32;
    DEFAULT = StepId::from_raw_unchecked(0);
}

/// What else a step knows, beside its actor's past and its waits.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    None,
    /// Its engine's earlier steps are complete.
    Drain,
    /// It is a transfer, which this step started.
    Trigger(StepId),
    /// It drains, and then joins or leaves the meeting with this number.
    Arrive(u32),
    Leave(u32),
}

#[derive(Clone, Copy)]
pub struct TraceStep {
    core: u8,
    engine: Engine,
    index: u32,
    pub actor: u32,
    /// The even one.
    pub tick: u32,
    /// How many of its actor's earlier steps wrote something other than a register.
    work: u32,
    pub link: Link,
}

impl TraceStep {
    /// For a transfer, the instruction that started it.
    pub fn place(&self) -> Place {
        Place {
            core: self.core.into(),
            engine: self.engine,
            index: self.index as usize,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    Update,
}

pub struct Touch {
    pub step: StepId,
    /// A position in [`Trace::memories`].
    pub memory: u32,
    pub writes: bool,
    /// Of a write: whether its step reads the same bytes first.
    pub also_reads: bool,
    depth: u8,
    first_loop: u32,
    start: usize,
    run: usize,
}

#[derive(Default)]
struct Actor {
    step: StepId,
    tick: u32,
    work: u32,
    /// Of a queue: the instructions whose transfers have not begun.
    triggers: VecDeque<StepId>,
    /// Of an engine at a barrier.
    meeting: u32,
}

pub struct Trace {
    cores: usize,
    drain: u8,
    pub steps: IndexVec<StepId, TraceStep>,
    /// In the order of their steps.
    pub touches: Vec<Touch>,
    loops: Vec<Loop>,
    /// Each memory that was touched, and whether it was written.
    pub memories: Vec<Option<(Memory, bool)>>,
    pub semaphores: Semaphores,
    /// The engines, then the queues as they come into use.
    actors: Vec<Actor>,
    /// Which of two engines fills a queue first depends on the schedule, so each has an actor of
    /// its own there.
    queues: HashMap<(Queue, Engine), usize>,
    /// The actor whose transfer each queue carried out last.
    running: HashMap<Queue, usize>,
    /// How often each party has come to each barrier.
    arrivals: HashMap<(Barrier, usize), u32>,
    pub meetings: HashMap<(Barrier, usize, u32), u32>,
    /// By engine and register, the step that loaded it from SBUF, until something reads it.
    unused_loads: HashMap<(usize, usize), StepId>,
    /// For each such step, the tick of its engine's first step that used the value.
    pub loads: HashMap<StepId, u32>,
}

fn engine_actor(place: Place) -> usize {
    place.core * Engine::ALL.len() + place.engine as usize
}

impl Trace {
    pub fn new(cores: usize) -> Trace {
        Trace {
            cores,
            drain: Op::Drain(Default::default()).opcode().code,
            steps: IndexVec::new(),
            touches: Vec::new(),
            loops: Vec::new(),
            memories: Vec::new(),
            semaphores: Semaphores::default(),
            actors: (0..cores * Engine::ALL.len())
                .map(|_| Actor::default())
                .collect(),
            queues: HashMap::default(),
            running: HashMap::default(),
            arrivals: HashMap::default(),
            meetings: HashMap::default(),
            unused_loads: HashMap::default(),
            loads: HashMap::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        // A step's clock grows with the number of queues.
        self.steps.len() * self.actors.len().div_ceil(32) + self.touches.len() >= MAX_ENTRIES
    }

    pub fn engines(&self) -> usize {
        self.cores * Engine::ALL.len()
    }

    pub fn actors(&self) -> usize {
        self.actors.len()
    }

    pub fn step(&self, id: StepId) -> &TraceStep {
        &self.steps[id]
    }

    pub fn is_transfer(&self, id: StepId) -> bool {
        self.step(id).actor as usize >= self.engines()
    }

    /// The instruction's own step, which for a transfer is its trigger.
    pub fn issuer(&self, mut id: StepId) -> StepId {
        while let Link::Trigger(trigger) = self.step(id).link {
            id = trigger;
        }
        id
    }

    /// Between two steps of one actor, counting only those that write more than registers.
    /// Neighbours are 1 apart.
    pub fn distance(&self, earlier: StepId, later: StepId) -> u32 {
        self.step(later).work - self.step(earlier).work
    }

    pub fn extent(&self, touch: &Touch) -> Extent {
        Extent::new(
            touch.start,
            touch.run,
            &self.loops[touch.first_loop as usize..][..touch.depth.into()],
        )
    }

    pub fn touches_at(&self, step: StepId) -> impl Iterator<Item = &Touch> {
        let rest = self.touches[self.touches.partition_point(|touch| touch.step < step)..].iter();
        rest.take_while(move |touch| touch.step == step)
    }

    pub fn touches_of(&self, step: StepId) -> impl Iterator<Item = (Memory, usize)> {
        self.touches_at(step)
            .filter_map(|touch| Some((self.memories[touch.memory as usize]?.0, touch.start)))
    }

    fn push(&mut self, actor: usize, place: Place, link: Link) {
        let state = &mut self.actors[actor];
        state.step = self.steps.next_idx();
        state.tick += 2;
        let core = place.core as u8;
        let engine = place.engine;
        let index = place.index as u32;
        self.steps.push(TraceStep {
            core,
            engine,
            index,
            actor: actor as u32,
            tick: state.tick,
            work: state.work,
            link,
        });
    }

    fn signal_of(&self, actor: usize) -> Signal {
        Signal {
            step: self.actors[actor].step,
            actor: actor as u32,
            tick: self.actors[actor].tick,
        }
    }

    fn queue_actor(&mut self, place: Place, queue: Queue) -> usize {
        *self.queues.entry((queue, place.engine)).or_insert_with(|| {
            self.actors.push(Actor::default());
            self.actors.len() - 1
        })
    }

    /// Comes before its instruction is issued.
    pub fn wait(&mut self, place: Place, wait: Wait) {
        let actor = engine_actor(place);
        let waiter = Signal {
            step: self.steps.next_idx(),
            actor: actor as u32,
            tick: self.actors[actor].tick + 2,
        };
        self.semaphores.wait(place.core, wait, waiter);
    }

    pub fn issue(&mut self, place: Place, opcode: u8) {
        self.push(
            engine_actor(place),
            place,
            if opcode == self.drain {
                Link::Drain
            } else {
                Link::None
            },
        );
    }

    pub fn update(&mut self, place: Place, update: Update) {
        self.semaphores
            .update(place.core, update, self.signal_of(engine_actor(place)));
    }

    pub fn arrive(&mut self, place: Place, barrier: Barrier) {
        let actor = engine_actor(place);
        let (scope, party) = if barrier == Barrier::Engines {
            (place.core, actor)
        } else {
            (0, place.core)
        };
        let round = self.arrivals.entry((barrier, party)).or_default();
        *round += 1;
        // Nobody can come for the round after next before everyone has left this one, so two
        // meetings serve.
        let fresh = self.meetings.len() as u32;
        let meeting = *self
            .meetings
            .entry((barrier, scope, *round % 2))
            .or_insert(fresh);
        self.actors[actor].meeting = meeting;
        match &mut self.steps[self.actors[actor].step].link {
            // `copy_to_core` arrives again once it has been released and has copied.
            Link::Leave(_) => self.push(actor, place, Link::Arrive(meeting)),
            link => *link = Link::Arrive(meeting),
        }
    }

    pub fn release(&mut self, place: Place) {
        self.push(
            engine_actor(place),
            place,
            Link::Leave(self.actors[engine_actor(place)].meeting),
        );
    }

    /// The engine learns of all who have arrived, sets every semaphore to zero, and arrives again
    /// to tell them.
    pub fn reset_at_barrier(&mut self, place: Place) {
        self.release(place);
        opentrn_sim::cleared(&[u32::MAX; 8], false).for_each(|update| self.update(place, update));
        self.push(
            engine_actor(place),
            place,
            Link::Arrive(self.actors[engine_actor(place)].meeting),
        );
    }

    pub fn enqueue(&mut self, place: Place, queue: Queue) {
        let trigger = self.actors[engine_actor(place)].step;
        let actor = self.queue_actor(place, queue);
        self.actors[actor].triggers.push_back(trigger);
    }

    pub fn start_transfer(&mut self, place: Place, queue: Queue) {
        let actor = self.queue_actor(place, queue);
        self.running.insert(queue, actor);
        let link = self.actors[actor]
            .triggers
            .pop_front()
            .map_or(Link::None, Link::Trigger);
        self.push(actor, place, link);
    }

    /// The running transfers of two queues each learn all that the other knows and has done.
    pub fn meet(&mut self, queues: [Queue; 2]) {
        let fresh = self.meetings.len() as u32;
        let meeting = *self
            .meetings
            .entry((Barrier::Cores(u32::MAX), 0, 0))
            .or_insert(fresh);
        let running = queues
            .map(|queue| self.running[&queue])
            .map(|actor| (actor, *self.step(self.actors[actor].step)));
        for link in [
            Some(Link::Arrive(meeting)),
            Some(Link::Leave(meeting)),
            None,
        ] {
            running.iter().for_each(|(actor, step)| {
                self.push(*actor, step.place(), link.unwrap_or(step.link))
            });
        }
    }

    pub fn finish_transfer(&mut self, queue: Queue, semaphore: u8, amount: u32) {
        self.semaphores.add(
            queue.core,
            semaphore,
            amount,
            self.signal_of(self.running[&queue]),
        );
    }

    pub fn touch(&mut self, effect: &Effect) {
        let actor = effect
            .queue
            .map_or(engine_actor(effect.place), |queue| self.running[&queue]);
        let Actor {
            step, ref mut work, ..
        } = self.actors[actor];
        if effect
            .write
            .is_some_and(|write| !matches!(write.memory, Memory::Registers(..)))
        {
            *work = self.steps[step].work + 1;
        }
        for (read, _) in effect
            .reads
            .iter()
            .filter(|(read, _)| Some(read) != effect.write.as_ref())
        {
            self.record(step, read, Use::Read);
        }
        if let Some(write) = &effect.write {
            let is_read = effect.reads.iter().any(|(read, _)| read == write);
            self.record(step, write, if is_read { Use::Update } else { Use::Write });
        }
        self.follow_loads(actor, effect);
    }

    fn follow_loads(&mut self, actor: usize, effect: &Effect) {
        let Actor { step, tick, .. } = self.actors[actor];
        let is_register = |access: &&Access| matches!(access.memory, Memory::Registers(..));
        for read in effect
            .reads
            .iter()
            .map(|(read, _)| read)
            .filter(is_register)
        {
            self.loads.extend(
                self.unused_loads
                    .remove(&(actor, read.start()))
                    .map(|load| (load, tick)),
            );
        }
        if let Some(register) = effect.write.as_ref().filter(is_register) {
            match effect
                .reads
                .iter()
                .any(|(read, _)| matches!(read.memory, Memory::Sbuf(_)))
            {
                true => self.unused_loads.insert((actor, register.start()), step),
                false => self.unused_loads.remove(&(actor, register.start())),
            };
        }
    }

    fn record(&mut self, step: StepId, access: &Access, usage: Use) {
        // An engine's own state follows its instructions in order.
        if access.run() == 0
            || matches!(
                access.memory,
                Memory::Latches(_) | Memory::Array(_) | Memory::Staging(_)
            )
        {
            return;
        }
        let writes = usage != Use::Read;
        let also_reads = usage == Use::Update;
        let extent = Extent::of(access);
        let memory = number_of(access.memory, self.cores);
        entry(&mut self.memories, memory)
            .get_or_insert((access.memory, false))
            .1 |= writes;
        let Extent { start, run, .. } = extent;
        let depth = extent.loops().len() as u8;
        let first_loop = self.loops.len() as u32;
        self.touches.push(Touch {
            step,
            memory: memory as u32,
            writes,
            also_reads,
            depth,
            first_loop,
            start,
            run,
        });
        self.loops.extend_from_slice(extent.loops());
    }
}
