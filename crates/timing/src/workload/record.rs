//! The path that a program takes through its branches, learnt by watching it run.
//!
//! The emulator's order is not the chip's, but each engine's own sequence is the same in any order.
//! So only that is kept: its turns, with what registers and data decided filled in.

use index_vec::{IndexVec, index_vec};
use opentrn_collectives::{Call, Communicator};
use opentrn_isa::cost::Launch;
use opentrn_isa::{Update, Wait, WaitMode};
use opentrn_sim::Place;
use opentrn_sim::observer::{Control, Effect, Memories, Observer, OperatorRun, Queue, State};
use rustc_hash::FxHashMap;

use super::{Action, Collective, Needs, Script, Transfer, Turn, Workload, by_register};
use crate::error::{Error, Result};
use crate::ids::{EngineId, TurnId};

/// Each takes some 150 bytes by the time that it is reported, so this is 1.5 GB.
const MAX_TURNS: usize = 10_000_000;
const HINT: &str = "look for an endless loop with `opentrn debug`";

/// Observes a run in the emulator's fixed order, in which a transfer is done before its instruction
/// retires.
pub struct Recorder {
    workload: Workload,
    /// Each has only the turns so far.
    scripts: IndexVec<EngineId, Script>,
    count: usize,
    /// Of the instruction that is about to be issued.
    waits: Vec<Wait>,
    /// By the transfer that is running.
    written: u64,
    /// Positions in the workload's collectives, by what they ask for.
    priced: FxHashMap<String, usize>,
    /// Whether both cores take part in the running collective.
    shared: bool,
}

impl Recorder {
    pub fn new(workload: Workload) -> Recorder {
        Recorder {
            scripts: index_vec![Script::default(); workload.scripts.len()],
            workload,
            count: 0,
            waits: Vec::new(),
            written: 0,
            priced: FxHashMap::default(),
            shared: false,
        }
    }

    pub fn finish(mut self) -> Result<Workload> {
        if self.count > MAX_TURNS {
            return Err(Error::Unsupported(format!(
                "timing a run of more than {MAX_TURNS} instructions; if it should be shorter, \
                 {HINT}"
            )));
        }
        for (script, recorded) in self.workload.scripts.iter_mut().zip(self.scripts) {
            script.turns = recorded.turns;
        }
        Ok(self.workload)
    }

    fn current(&mut self, place: Place) -> Option<&mut Turn> {
        self.turns(place).last_mut()
    }

    fn turns(&mut self, place: Place) -> &mut IndexVec<TurnId, Turn> {
        &mut self.scripts[EngineId::of(place.core, place.engine)].turns
    }

    fn transfer(&mut self, place: Place) -> Option<&mut Transfer> {
        match self.workload.script(place.core, place.engine).tasks[place.index].action {
            Action::Transfer(id) => Some(&mut self.workload.transfers[id]),
            _ => None,
        }
    }
}

impl Observer for Recorder {
    fn admit(&mut self, _: Place, _: &State) -> Control {
        self.count += 1;
        if self.count > MAX_TURNS {
            Control::Stop
        } else {
            Control::Go
        }
    }

    fn waited(&mut self, _: Place, wait: Wait) {
        self.waits.push(wait);
    }

    fn issued(&mut self, place: Place) {
        let mut turn = self.workload.script(place.core, place.engine).turns[place.index];
        let waits = turn
            .waits
            .iter_mut()
            .filter(|wait| wait.mode != WaitMode::None);
        waits
            .zip(self.waits.drain(..))
            .for_each(|(wait, resolved)| *wait = resolved);
        self.turns(place).push(turn);
    }

    fn signalled(&mut self, place: Place, resolved: Update) {
        let is_it = |update: &&mut Update| {
            by_register(update.mode as u8) && update.semaphore == resolved.semaphore
        };
        if let Some(update) = self
            .current(place)
            .and_then(|turn| turn.updates.iter_mut().find(is_it))
        {
            *update = resolved;
        }
    }

    fn operator_ran(&mut self, place: Place, run: &OperatorRun) {
        if let Some(turn) = self.current(place) {
            turn.operator_steps = run.steps.into_iter().max().unwrap_or(0) as f32;
        }
    }

    fn transfer_started(&mut self, _: Place, _: Queue) {
        self.written = 0;
    }

    fn after(&mut self, effect: &Effect, _: &Memories) {
        self.written += effect.write.map_or(0, |access| access.bytes() as u64);
    }

    fn collective(&mut self, place: Place, call: &Call, peers: &Communicator) {
        let known = &mut self.workload.collectives;
        let position = *self.priced.entry(call.to_string()).or_insert_with(|| {
            let (algorithm, ns) = peers.estimate(call);
            let kind = call.kind.name();
            let bytes = call.input_bytes();
            let algorithm = algorithm.name();
            let ranks = call.group.len();
            known.push(Collective {
                kind,
                algorithm,
                ranks,
                bytes,
                count: 0,
                each_ns: ns.round(),
            });
            known.len() - 1
        });
        known[position].count += usize::from(!self.shared || place.core == 0);
        let ns = known[position].each_ns;
        if let Some(transfer) = self.transfer(place) {
            transfer.collective_ns = Some(ns);
        }
    }

    fn met(&mut self, _: Queue, _: Queue) {
        self.shared = !self.shared;
    }

    fn transfer_finished(&mut self, place: Place, _: Queue, _: u8, _: u32) {
        let Some(&mut Transfer { launch, bytes, .. }) = self.transfer(place) else {
            return;
        };
        let may_skip = self.workload.needs() == Needs::Arithmetic
            && matches!(launch, Launch::Hardware | Launch::Software { .. });
        let share = self.written as f32 / bytes.max(1) as f32;
        if let Some(turn) = self.current(place).filter(|_| may_skip) {
            turn.share = share.min(1.0);
        }
    }
}
