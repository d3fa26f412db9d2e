//! Turns the graph's edges into waits on semaphores.
//!
//! - Every computation adds 1 to its engine's semaphore, and an engine completes its instructions
//!   in order. It may start one before the last is complete, so it waits for its own results too.
//!   Only the tensor engine need not.
//! - Transfers finish in any order. So none starts while a wait could mistake it for an earlier one
//!   on the same semaphore: each wait is for all the transfers started on it so far, and the next
//!   starts only after those.
//! - Each engine keeps a vector clock of what it knows to be complete, and leaves out the waits
//!   that this implies.

use std::rc::Rc;

use index_vec::IndexVec;
use opentrn_isa::Wait;
use smallvec::SmallVec;

use super::graph::{Graph, NodeId};
use crate::ir::Engine;

/// Above every semaphore that the back end uses: all its queues together have fewer.
pub(crate) const SEMAPHORES: usize = 128;
/// Those below belong to the runtime.
pub(crate) const FIRST_SEMAPHORE: u8 = 3;
pub(crate) const FIRST_DMA_SEMAPHORE: u8 = 8;

/// For each semaphore, a count that it is known to have reached. Most programs use few, so it ends
/// at the last that is not zero. An engine shares its clock with the events that it starts.
#[derive(Clone, Default)]
struct Clock(Rc<[u32]>);

impl Clock {
    fn of(&self, semaphore: u8) -> u32 {
        self.0.get(usize::from(semaphore)).copied().unwrap_or(0)
    }

    /// Learns that an event is complete, and all that was known when it started.
    fn learn(&mut self, event: &Event) {
        let slot = usize::from(event.semaphore);
        let length = event.known.0.len().max(slot + 1);
        if self.0.len() < length {
            self.0 = (0..length).map(|slot| self.of(slot as u8)).collect();
        }
        let counts = Rc::make_mut(&mut self.0);
        for (own, other) in counts.iter_mut().zip(&event.known.0[..]) {
            *own = (*own).max(*other);
        }
        counts[slot] = event.count;
    }
}

/// What an operation adds to a semaphore when it is complete.
#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub semaphore: u8,
    pub amount: u32,
    /// Whether several transfers may be under way on the semaphore at once.
    pub batched: bool,
}

impl Signal {
    /// The vendor's numbering.
    pub const fn of(engine: Engine) -> Signal {
        let semaphore = match engine {
            Engine::Pool => 3,
            Engine::Act => 4,
            Engine::Pe => 5,
            Engine::Dve => 6,
            Engine::Sp => 7,
        };
        Signal {
            semaphore,
            amount: 1,
            batched: false,
        }
    }
}

/// The completion of one operation.
#[derive(Clone)]
struct Event {
    semaphore: u8,
    count: u32,
    batched: bool,
    /// Its place among all operations.
    serial: u32,
    /// What was known when it started.
    known: Clock,
}

#[derive(Default)]
struct Completion {
    /// An operation's own, or for a join the last of each semaphore.
    events: SmallVec<[Event; 2]>,
    /// How many nodes have yet to wait for it.
    waiters: u32,
}

pub(crate) struct Synchroniser<'a> {
    graph: &'a Graph,
    /// For each node, how many wait for it, and once it has started the place of its `completions`.
    entries: IndexVec<NodeId, u32>,
    /// Of the nodes that have started and are still to be waited for.
    completions: Vec<Completion>,
    spare_completions: Vec<u32>,
    /// Those of the schedule that are still to come.
    takeovers: &'a [[NodeId; 2]],
    known: [Clock; Engine::ALL.len()],
    /// The last operation started on each semaphore.
    latest: Vec<Option<Event>>,
    /// Whether anything has waited for the semaphore since then.
    awaited: [bool; SEMAPHORES],
    serial: u32,
    needed: Vec<Event>,
}

impl<'a> Synchroniser<'a> {
    pub fn new(
        graph: &'a Graph,
        waiters: IndexVec<NodeId, u32>,
        takeovers: &'a [[NodeId; 2]],
    ) -> Self {
        Synchroniser {
            graph,
            entries: waiters,
            completions: Vec::new(),
            spare_completions: Vec::new(),
            takeovers,
            known: Default::default(),
            latest: vec![None; SEMAPHORES],
            awaited: [false; SEMAPHORES],
            serial: 0,
            needed: Vec::new(),
        }
    }

    /// The count that the semaphore has when everything started so far is complete.
    pub fn total(&self, semaphore: u8) -> u32 {
        self.latest[usize::from(semaphore)]
            .as_ref()
            .map_or(0, |event| event.count)
    }

    /// Collects the last event on each semaphore that the node needs.
    fn collect(&mut self, node: NodeId, wanted: impl Fn(&Event) -> bool) {
        let is_own = |[later, _]: &&[NodeId; 2]| *later == node;
        let own = self.takeovers.iter().take_while(is_own).count();
        let takeovers = self.takeovers.split_off(..own).unwrap_or_default();
        let edges = self.graph.predecessors(node).iter();
        let awaited = edges.filter(|edge| edge.waits()).map(|edge| edge.node());
        for before in awaited.chain(takeovers.iter().map(|[_, earlier]| *earlier)) {
            let place = self.entries[before];
            let completion = &mut self.completions[place as usize];
            for event in completion.events.iter().filter(|event| wanted(event)) {
                match self
                    .needed
                    .iter_mut()
                    .find(|other| other.semaphore == event.semaphore)
                {
                    Some(other) if other.count < event.count => *other = event.clone(),
                    Some(_) => {}
                    None => self.needed.push(event.clone()),
                }
            }
            completion.waiters -= 1;
            if completion.waiters == 0 {
                completion.events.clear();
                self.spare_completions.push(place);
            }
        }
    }

    /// Keeps what is `needed` as the node's events, if anything waits for it.
    fn keep(&mut self, node: NodeId) {
        let events = self.needed.drain(..);
        let waiters = self.entries[node];
        if waiters > 0 {
            let place = self.spare_completions.pop().unwrap_or_else(|| {
                self.completions.push(Completion::default());
                self.completions.len() as u32 - 1
            });
            self.entries[node] = place;
            let completion = &mut self.completions[place as usize];
            completion.events.extend(events);
            completion.waiters = waiters;
        }
    }

    pub fn join(&mut self, node: NodeId) {
        self.collect(node, |_| true);
        self.keep(node);
    }

    /// Adds the waits that the node's operation needs, the latest first.
    pub fn start(&mut self, node: NodeId, engine: Engine, signal: Signal, waits: &mut Vec<Wait>) {
        let known = self.known[engine as usize].clone();
        let slot = usize::from(signal.semaphore);
        let in_order = |event: &Event| engine == Engine::Pe && event.semaphore == signal.semaphore;
        self.collect(node, |event| {
            known.of(event.semaphore) < event.count && !in_order(event)
        });
        drop(known);
        if signal.semaphore >= FIRST_DMA_SEMAPHORE && (self.awaited[slot] || !signal.batched) {
            self.needed.extend(self.latest[slot].clone());
        }
        self.wait_for_needed(engine, waits);
        self.serial += 1;
        let count = self.total(signal.semaphore) + signal.amount;
        let known = self.known[engine as usize].clone();
        let event = Event {
            semaphore: signal.semaphore,
            count,
            batched: signal.batched,
            serial: self.serial,
            known,
        };
        self.needed.push(event.clone());
        self.keep(node);
        self.latest[slot] = Some(event);
        self.awaited[slot] = false;
    }

    fn wait_for_needed(&mut self, engine: Engine, waits: &mut Vec<Wait>) {
        self.needed
            .sort_unstable_by_key(|event| std::cmp::Reverse(event.serial));
        for mut event in self.needed.drain(..) {
            let slot = usize::from(event.semaphore);
            let known = &mut self.known[engine as usize];
            if known.of(event.semaphore) >= event.count {
                continue;
            }
            if let Some(latest) = self.latest[slot].as_ref().filter(|_| event.batched) {
                // Only the end of a batch is a count that means anything.
                match latest.known.of(event.semaphore) {
                    complete if complete >= event.count => event.count = complete,
                    _ => {
                        event = latest.clone();
                        self.awaited[slot] = true;
                    }
                }
            }
            known.learn(&event);
            waits.push(Wait::at_least(event.semaphore, event.count));
        }
    }

    /// Adds the waits after which every transfer is complete. The counts then start again from
    /// zero.
    pub fn end_block(&mut self, engine: Engine, waits: &mut Vec<Wait>) {
        self.needed.extend(
            self.latest[FIRST_DMA_SEMAPHORE.into()..]
                .iter()
                .flatten()
                .cloned(),
        );
        self.wait_for_needed(engine, waits);
        self.known = Default::default();
        self.latest.fill(None);
    }
}
