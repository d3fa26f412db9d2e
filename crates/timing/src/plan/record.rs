//! The path that a program takes through its branches, learnt by watching it run.

use opentrn_collectives::{Call, Communicator};
use opentrn_isa::{Update, Wait, WaitMode};
use opentrn_sim::Place;
use opentrn_sim::observer::{Control, Effect, Memories, Observer, OperatorRun, Queue, State};
use rustc_hash::FxHashMap;

use super::{Collective, Launch, Needs, Plan, Turn, Work, by_register, stream_number};
use crate::error::{Error, Result};

/// Each takes some 150 bytes by the time that it is reported.
const MAX_TURNS: usize = 10_000_000;
const HINT: &str = "look for an endless loop with `opentrn debug`";

/// Observes a run in the emulator's fixed order, in which a transfer is done before its instruction
/// retires.
pub struct Recorder {
    plan: Plan,
    turns: Vec<Vec<Turn>>,
    count: usize,
    /// Of the instruction that is about to be issued.
    waits: Vec<Wait>,
    /// By the transfer that is running.
    written: u64,
    /// Positions in the plan's collectives, by what they ask for.
    priced: FxHashMap<String, usize>,
    /// Whether both cores take part in the running collective.
    shared: bool,
}

impl Recorder {
    pub fn new(plan: Plan) -> Recorder {
        Recorder {
            turns: vec![Vec::new(); plan.streams.len()],
            plan,
            count: 0,
            waits: Vec::new(),
            written: 0,
            priced: FxHashMap::default(),
            shared: false,
        }
    }

    pub fn finish(mut self) -> Result<Plan> {
        if self.count > MAX_TURNS {
            return Err(Error::Unsupported(format!(
                "timing a run of more than {MAX_TURNS} instructions; if it should be shorter, \
                 {HINT}"
            )));
        }
        self.plan
            .streams
            .iter_mut()
            .zip(self.turns)
            .for_each(|(stream, turns)| stream.turns = turns);
        Ok(self.plan)
    }

    fn current(&mut self, place: Place) -> Option<&mut Turn> {
        self.turns[stream_number(place.core, place.engine)].last_mut()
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
        let mut turn = self.plan.stream(place.core, place.engine).turns[place.index];
        let waits = turn
            .waits
            .iter_mut()
            .filter(|wait| wait.mode != WaitMode::None);
        waits
            .zip(self.waits.drain(..))
            .for_each(|(wait, resolved)| *wait = resolved);
        self.turns[stream_number(place.core, place.engine)].push(turn);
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
        let known = &mut self.plan.collectives;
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
        if let Work::Transfer(index) =
            self.plan.stream(place.core, place.engine).steps[place.index].work
        {
            self.plan.transfers[index as usize].launch = Launch::Collective { ns };
        }
    }

    fn met(&mut self, _: Queue, _: Queue) {
        self.shared = !self.shared;
    }

    fn transfer_finished(&mut self, place: Place, _: Queue, _: u8, _: u32) {
        let Work::Transfer(index) =
            self.plan.stream(place.core, place.engine).steps[place.index].work
        else {
            return;
        };
        let transfer = &self.plan.transfers[index as usize];
        let may_skip = self.plan.needs == Needs::Arithmetic
            && matches!(transfer.launch, Launch::Hardware | Launch::Software);
        let share = self.written as f32 / transfer.bytes.max(1) as f32;
        if let Some(turn) = self.current(place).filter(|_| may_skip) {
            turn.share = share.min(1.0);
        }
    }
}
