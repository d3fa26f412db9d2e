//! Writing down what the loop and the plan do, and following which registers came from memory.

use std::ops::Range;

use foldhash::HashSet;
use opentrn_isa::{Chip, Engine, Register};
use opentrn_num::Element;
use opentrn_tensors::poison::HUGE_PAGE;

use super::super::dispatch::{Demand, LEAST_TASK_CYCLES};
use super::super::footprint::Touch;
use super::super::graph::Ticket;
use super::super::hazards::{Earlier, Hazards};
use super::super::work::{Site, Touches, Work};
use super::history::MAX_KEPT_BYTES;
use super::{Conditions, Event, Origin, Progress, Recording, RegisterFile, Varying};
use crate::Place;
use crate::execute::{Answer, Question};
use crate::host::Used;
use crate::operation::{Alu, DmaWork, Operation, Registers};
use crate::variables::Span;

/// A larger DMA may be a tile of weights or a step of a chain, whose copy the plan can leave out
/// only if it knows the address. One token's keys for a layer take a few KiB.
const MAX_VARYING_BYTES: usize = 16 << 10;
/// What the smallest piece of work takes: about 100 ns.
const START_CYCLES: usize = 300;
/// Small pieces of work in a row are one task, up to about 10 microseconds.
const MAX_JOINED_CYCLES: usize = 32_000;

pub(crate) struct Recorder {
    recording: Recording,
    /// What a replay has done of this run, and the loop has yet to reach.
    ahead: Progress,
    hazards: Hazards,
    /// By ticket: whether the task is made of small work.
    is_small: Vec<bool>,
    /// By register file: a bit for each register that may hold another value in another run.
    varying: Vec<u64>,
    /// That of the instruction that is running.
    file: RegisterFile,
    /// That instruction, if it is a DMA that may have other addresses in another run.
    origin: Option<Origin>,
    /// Each with its region, and its position there.
    pages: HashSet<(usize, usize)>,
}

fn registers_in(mask: u64) -> impl Iterator<Item = Register> {
    let all = 0..(u64::BITS - mask.leading_zeros()) as u8;
    all.filter(move |n| mask >> n & 1 == 1).map(Register)
}

/// Of tasks and questions.
impl Recorder {
    pub(in super::super) fn new(conditions: Conditions, ahead: Progress, cores: usize) -> Self {
        Recorder {
            recording: Recording {
                conditions,
                bytes: size_of::<Recording>(),
                ..Recording::default()
            },
            ahead,
            hazards: Hazards::new(),
            is_small: Vec::new(),
            varying: vec![0; cores * Engine::ALL.len()],
            file: RegisterFile::default(),
            origin: None,
            pages: HashSet::default(),
        }
    }

    pub fn is_catching_up(&self) -> bool {
        self.ahead.works > 0 || !self.ahead.answers.is_empty()
    }

    /// Whether it has grown too large to keep, and the run no longer needs it.
    #[inline]
    pub(in super::super) fn is_spent(&self) -> bool {
        self.recording.bytes > MAX_KEPT_BYTES && !self.is_catching_up()
    }

    pub fn finish(self, instructions: u64, used: Vec<[Used; 3]>) -> Option<Recording> {
        let mut recording = (!self.is_spent()).then_some(self.recording)?;
        recording.events.shrink_to_fit();
        recording.works.shrink_to_fit();
        recording.earlier.shrink_to_fit();
        Some(Recording {
            instructions,
            used,
            ..recording
        })
    }

    fn push(&mut self, event: Event) {
        self.recording.bytes += size_of::<Event>();
        self.recording.events.push(event);
    }

    fn next_ticket(&self) -> Ticket {
        Ticket(self.is_small.len() as u64)
    }

    /// All tasks before it have finished when the last one so far is added.
    fn oldest(&self) -> Ticket {
        let reach = self.recording.conditions.window as u64 + 1;
        Ticket(self.next_ticket().0.saturating_sub(reach))
    }

    fn list(&mut self, earlier: &[Ticket]) -> Range<usize> {
        let start = self.recording.earlier.len();
        self.recording.bytes += size_of_val(earlier);
        self.recording.earlier.extend_from_slice(earlier);
        start..start + earlier.len()
    }

    /// Comes before all that is planned for a transfer which varies.
    pub(in super::super) fn work_out(&mut self, origin: Origin, touches: Touches) {
        self.recording.bytes += size_of::<Varying>() + size_of::<DmaWork>();
        self.push(Event::WorkOut(Box::new(Varying { origin, touches })));
    }

    /// Returns whether a replay has done the work already.
    pub(in super::super) fn work(
        &mut self,
        work: &Work,
        touches: &[Touch],
        varies: bool,
        site: &Site,
    ) -> bool {
        let earlier = self.hazards.before(touches, self.oldest(), site);
        let mut demand = Demand::of(work, touches, site);
        let is_small = demand.cycles < LEAST_TASK_CYCLES;
        demand.cycles += START_CYCLES;
        if varies {
            let event = Event::Transfer {
                demand,
                earlier: self.list(&earlier),
            };
            self.is_small.push(is_small);
            self.push(event);
        } else {
            let position = self.recording.works.len();
            self.recording.bytes += work.bytes_held();
            self.recording.works.push(work.clone());
            if !(is_small && self.join_last_task(demand, &earlier)) {
                let event = Event::Task {
                    works: position..position + 1,
                    demand,
                    earlier: self.list(&earlier),
                };
                self.is_small.push(is_small);
                self.push(event);
            }
        }
        let ticket = Ticket(self.next_ticket().0 - 1);
        self.hazards.add(touches, self.oldest(), ticket, site);
        let is_done = self.ahead.works > 0;
        self.ahead.works -= usize::from(is_done);
        is_done
    }

    /// Returns whether the newest work has become a part of the task before it. That task must not
    /// have to wait longer for it.
    fn join_last_task(&mut self, added: Demand, follows: &[Ticket]) -> bool {
        let Recording {
            events,
            earlier: lists,
            bytes,
            ..
        } = &mut self.recording;
        let Some(Event::Task {
            works,
            demand,
            earlier,
        }) = events.last_mut()
        else {
            return false;
        };
        let own = Ticket(self.is_small.len() as u64 - 1);
        let is_small = |ticket: &Ticket| self.is_small[ticket.0 as usize];
        let had = &lists[earlier.clone()];
        let newest = had.iter().max();
        let joins = is_small(&own)
            && demand.core == added.core
            && demand.cycles + added.cycles <= MAX_JOINED_CYCLES
            && (follows.iter()).all(|ticket| is_small(ticket) || Some(ticket) <= newest);
        if joins {
            let is_new = |ticket: &Ticket| *ticket != own && !had.contains(ticket);
            let new: Earlier = follows.iter().copied().filter(is_new).collect();
            *bytes += size_of_val(&new[..]);
            lists.extend(new);
            earlier.end = lists.len();
            works.end += 1;
            demand.cycles += added.cycles;
        }
        joins
    }

    /// Returns the answer, if a replay has got it already.
    pub(in super::super) fn look(
        &mut self,
        question: &Question,
        touches: &[Touch],
        site: &Site,
    ) -> Option<Answer> {
        let earlier = self.hazards.before(touches, self.oldest(), site);
        let event = Event::Look {
            question: Box::new(*question),
            earlier: self.list(&earlier),
        };
        self.push(event);
        self.recording.bytes += size_of::<Question>() + size_of::<Answer>();
        if let Question::Bytes(span) = question {
            self.recording.bytes += span.stream.bytes();
        }
        self.ahead.answers.pop_front()
    }

    /// The run's course depends on the answer that it has just got.
    pub fn expect_answer(&mut self, answer: &Answer) {
        self.push(Event::ExpectAnswer(answer.clone()));
    }

    /// Comes before each write to a region of HBM that can have huge pages.
    pub fn write(&mut self, span: &Span) {
        let pages_of = |bytes: Range<usize>| bytes.start / HUGE_PAGE..bytes.end.div_ceil(HUGE_PAGE);
        if pages_of(span.stream.hull()).all(|page| self.pages.contains(&(span.region, page))) {
            return;
        }
        span.stream.for_each_run(|at| {
            for page in pages_of(at..at + span.stream.run) {
                if self.pages.insert((span.region, page)) {
                    let bytes = page * HUGE_PAGE..(page + 1) * HUGE_PAGE;
                    self.push(Event::Provide(span.region, bytes));
                }
            }
        });
    }
}

/// Of registers. A mask has a bit for each of the running engine's.
impl Recorder {
    /// Comes before all else of an instruction.
    pub fn enter(&mut self, place: Place) {
        self.file = RegisterFile::of(place);
    }

    /// The run's course depends on the values of these registers.
    pub fn expect(&mut self, mask: u64, registers: &Registers) {
        for register in registers_in(mask & self.varying[self.file.0]) {
            let value = registers[usize::from(register.0)];
            self.push(Event::Expect(self.file, register, value));
        }
        self.fix(mask);
    }

    /// These registers have got values that are the same in every run.
    pub fn fix(&mut self, mask: u64) {
        self.varying[self.file.0] &= !mask;
    }

    /// Returns whether any of these registers varies. A replay then has the others too.
    fn varies(&mut self, mask: u64, registers: &Registers) -> bool {
        let varying = self.varying[self.file.0];
        for register in registers_in(mask & !varying).filter(|_| mask & varying != 0) {
            let value = registers[usize::from(register.0)];
            self.push(Event::Set(self.file, register, value));
        }
        mask & varying != 0
    }

    /// The last answer has gone to the registers of `mask`.
    pub fn load(&mut self, element: Element, data: &[u8; 32], mask: u64) {
        self.push(Event::Load(self.file, element, *data));
        self.varying[self.file.0] |= mask;
    }

    /// Comes before it is executed.
    pub fn alu(&mut self, alu: &Alu, registers: &Registers) {
        if self.varies(alu.registers_read(), registers) {
            self.push(Event::Alu(self.file, *alu));
            self.varying[self.file.0] |= alu.registers_written();
        } else {
            self.fix(alu.registers_written());
        }
    }

    /// An operation has been decoded from the registers that `origin` names.
    pub fn decoded(&mut self, operation: &Operation, origin: Origin, registers: &Registers) {
        let Origin::Registers { read, .. } = origin else {
            unreachable!("it has read registers");
        };
        let may_vary = match operation {
            Operation::Dma(dma) => matches!(&dma.work, DmaWork::Direct(transfer)
                if (1..=MAX_VARYING_BYTES).contains(&transfer.dst.span.stream.bytes())),
            _ => false,
        };
        if may_vary {
            self.origin = self.varies(read, registers).then_some(origin);
        } else {
            self.expect(read, registers);
        }
    }

    /// That of the transfer which is being carried out, if it varies.
    pub fn take_origin(&mut self) -> Option<Origin> {
        self.origin.take()
    }
}

const _: () = assert!(Chip::REGISTERS <= u64::BITS as usize);
