//! Joining a trace's records to a program's instructions.
//!
//! The runtime adds instructions to a stream and takes some out, and the trace lists which. So each
//! record finds its slot of the NEFF by that list, and never by its time. A trace whose opcodes then
//! differ from the NEFF's is refused.

use opentrn_isa::{Engine, Instruction, Op, SLOT_BYTES, Slot, Update, UpdateMode, Wait};
use opentrn_neff::{Core, Neff, Origin};
use opentrn_sim::Place;

use super::{CoreTrace, EngineTrace, Trace};
use crate::error::{Error, Result};
use crate::timeline::{Event, Moment, united};
use crate::{Timeline, Workload};

/// The runtime rewrites the opcodes from this one on, and `dma`'s register forms into several.
const FIRST_PSEUDO_OPCODE: u8 = 0xc0;

fn foreign(cause: std::fmt::Arguments) -> Error {
    Error::BadInput(format!(
        "this trace is of another program: {cause}; pass the NEFF that was running"
    ))
}

impl Trace {
    /// The NEFF's own instructions, without the runtime's preamble, and the transfers whose
    /// semaphores were recorded.
    pub fn join(&self, workload: &Workload) -> Result<Timeline> {
        if self.chip != workload.chip || self.cores.len() != workload.cores() {
            let chip = self.chip.name;
            let cores = self.cores.len();
            return Err(foreign(format_args!(
                "it ran on {cores} of the cores of {chip}"
            )));
        }
        let mut timeline = Timeline::default();
        let mut origin = f64::INFINITY;
        for (number, core) in self.cores.iter().enumerate() {
            let mut events = Vec::new();
            for (engine, traced) in Engine::ALL.into_iter().zip(&core.engines) {
                traced.check(workload, number, engine)?;
                events.extend(traced.events(workload, number, engine));
            }
            events.sort_by(|a, b| a.start.total_cmp(&b.start));
            // A core with nothing to do starts and ends at a time of its own.
            if events
                .iter()
                .any(|event| event.opcode().name != "set_ordering")
            {
                origin = origin.min(events[0].start);
                timeline.events.extend(core.transfers(workload, &events));
                timeline.events.extend(events);
            }
        }
        if timeline.events.is_empty() {
            return Err(Error::BadInput(
                "this trace records none of the program's instructions".into(),
            ));
        }
        for event in &mut timeline.events {
            event.start -= origin;
            event.end = (event.end - origin).max(event.start);
            event.busy = (event.start, event.end);
            event.enabled = Moment::at(event.start);
        }
        let total = timeline.total_ns();
        let within =
            |&(start, end): &(f64, f64)| ((start - origin).max(0.0), (end - origin).min(total));
        let packets = |core: &CoreTrace| {
            core.packets
                .iter()
                .map(within)
                .filter(|(start, end)| start < end)
                .collect()
        };
        timeline.dma_activity = self.cores.iter().map(packets).map(united).collect();
        Ok(timeline)
    }

    /// The program as far as the trace itself holds it, for a trace whose NEFF is lost. It has no
    /// transfers, and no waits for them.
    pub fn program(&self) -> Neff {
        let core = |core: &CoreTrace| {
            let streams = core.engines.each_ref().map(EngineTrace::own_instructions);
            let updates = streams
                .iter()
                .flatten()
                .map(|it| it.update)
                .filter(|&update| update != Update::default());
            let raised: Vec<u8> = updates.map(|update| update.semaphore).collect();
            let encode = |mut instruction: Instruction| {
                if !raised.contains(&instruction.wait.semaphore) {
                    instruction.wait = Wait::default();
                }
                instruction.encode()
            };
            let streams = streams.map(|stream| {
                stream
                    .into_iter()
                    .flat_map(encode)
                    .collect::<Vec<u8>>()
                    .into()
            });
            Core {
                streams,
                ..Core::default()
            }
        };
        let target = self.chip.generation;
        let cores = self.cores.iter().map(core).collect();
        Neff {
            target,
            inputs: Vec::new(),
            outputs: Vec::new(),
            cores,
            origin: Origin::default(),
        }
    }
}

impl EngineTrace {
    fn own_slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        let slots = self
            .origins
            .iter()
            .zip(self.stream.as_chunks::<SLOT_BYTES>().0);
        slots.filter_map(|(origin, slot)| Some(((*origin)? as usize, slot)))
    }

    fn own_instructions(&self) -> Vec<Instruction> {
        let mut stream = Vec::new();
        for (origin, slot) in self
            .own_slots()
            .filter(|(origin, _)| *origin < 2 * self.origins.len())
        {
            stream.resize(origin, Op::Label(Default::default()).into());
            let instruction = Instruction::decode(slot, 0)
                .ok()
                .filter(|it| !matches!(it.op, Op::DeviceDma(_)));
            // Like any opcode that the runtime rewrites, this matches whatever the trace has.
            stream.push(instruction.unwrap_or(Op::Rearm(Default::default()).into()));
        }
        stream
    }

    fn check(&self, workload: &Workload, core: usize, engine: Engine) -> Result<()> {
        let tasks = &workload.script(core, engine).tasks;
        let mut matched = 0;
        for (index, slot) in self.own_slots() {
            let code = tasks.get(index).map(|task| task.row.opcode().code);
            if !code.is_some_and(|code| code == slot[0] || code >= FIRST_PSEUDO_OPCODE) {
                return Err(foreign(format_args!(
                    "they differ at {}",
                    Place {
                        core,
                        engine,
                        index
                    }
                )));
            }
            matched = index + 1;
        }
        match tasks[matched..]
            .iter()
            .position(|task| task.row.opcode().code < FIRST_PSEUDO_OPCODE)
        {
            Some(more) => Err(foreign(format_args!(
                "it lacks {}",
                Place {
                    core,
                    engine,
                    index: matched + more
                }
            ))),
            None => Ok(()),
        }
    }

    fn events<'a>(
        &'a self,
        workload: &'a Workload,
        core: usize,
        engine: Engine,
    ) -> impl Iterator<Item = Event> + 'a {
        self.executions
            .iter()
            .filter_map(move |&(loaded, start, end)| {
                let slot = (*self.origins.get(loaded as usize)?)?;
                let row = workload.script(core, engine).tasks[slot as usize].row;
                let busy = (start, end);
                let enabled = Moment::at(start);
                Some(Event {
                    core: core as u8,
                    engine,
                    slot,
                    row,
                    is_transfer: false,
                    share: 1.0,
                    start,
                    end,
                    busy,
                    enabled,
                })
            })
    }
}

impl CoreTrace {
    /// A transfer is done when its semaphore has risen by the amounts of all that were started on
    /// it until then.
    fn transfers(&self, workload: &Workload, events: &[Event]) -> Vec<Event> {
        // For each semaphore: the next record, the value before it, and by how much it is ahead of
        // the transfers.
        let mut progress: Vec<(usize, u32, i64)> = (0..=u8::MAX)
            .map(|number| (self.semaphores.partition_point(|it| it.0 < number), 0, 0))
            .collect();
        let finish = |event: &Event| {
            let done = workload
                .transfer(event)
                .map(|it| it.done)
                .filter(|done| done.mode == UpdateMode::Add)?;
            let (next, last, ahead) = &mut progress[usize::from(done.semaphore)];
            *ahead -= i64::from(done.value);
            while *ahead < 0 {
                let &(_, time, value) = self
                    .semaphores
                    .get(*next)
                    .filter(|it| it.0 == done.semaphore)?;
                // After it was cleared, a semaphore counts from 0 again.
                let rise = if value > *last { value - *last } else { value };
                *ahead += if time < events[0].start {
                    0
                } else {
                    rise.into()
                };
                *next += 1;
                *last = value;
            }
            // If it rose further at once, the chip dropped the record that would tell when.
            if *ahead > 0 {
                return None;
            }
            let &(_, end, _) = self
                .semaphores
                .get(next.checked_sub(1)?)
                .filter(|it| it.0 == done.semaphore)?;
            Some(Event {
                is_transfer: true,
                end,
                ..*event
            })
        };
        events.iter().filter_map(finish).collect()
    }
}
