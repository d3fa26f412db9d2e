//! When a collective happens.
//!
//! Like a DMA, it is queued by its instruction and signals once it is done. Each core has one such
//! queue. The cores of one rank meet: the nth collective of one waits for the nth of the other.

use opentrn_collectives::Communicator;
use opentrn_isa::{Register, UpdateMode};

use super::{Call, Pending, Schedule};
use crate::decode::{CollectiveTask, Decoder};
use crate::error::{Result, error};
use crate::evidence::Reliance;
use crate::execute::Prepared;
use crate::host::Running;
use crate::observer::Queue;
use crate::operation::{Operation, RegisterInput, Registers, Task};
use crate::{Error, ErrorKind, Place};

impl<'a> Schedule<'a, '_, '_> {
    fn peers(&self) -> &'a Communicator {
        self.options
            .peers
            .expect("a run that needs one is given one")
    }

    fn decode(
        &self,
        place: Place,
        index: u32,
        registers: &Registers,
        call: Call,
    ) -> Result<CollectiveTask> {
        let code = &self.program.cores[place.core];
        let (instruction, extension) = &code.collectives.instructions[index as usize];
        let relies = Reliance::default();
        Decoder {
            arguments: call.arguments,
            ..code.decoder(place.engine, registers, &relies)
        }
        .collective(&instruction.op, extension.as_ref())
    }

    pub(super) fn start_collective(&mut self, place: Place, index: u32) -> Result {
        let code = &self.program.cores[place.core];
        let peers = self.peers();
        let registers = self.cores[place.core].streams[place.engine as usize].registers;
        let call = self.cores[place.core].streams[place.engine as usize]
            .calls
            .current();
        let CollectiveTask::LoadRank(register, ring) =
            self.decode(place, index, &registers, call)?
        else {
            let queue = Queue {
                core: place.core,
                index: code.queues.count(),
            };
            self.emulator.tell(|observer| observer.queued(place, queue));
            self.cores[place.core].collectives.push_back(Pending {
                place,
                queue,
                registers,
                call,
            });
            return Ok(());
        };
        let mut rank = peers.rank();
        if let Some((group, hops)) = ring {
            let group = code.collectives.group(group, rank, peers.ranks())?;
            let upstream = group
                .iter()
                .rev()
                .cycle()
                .skip_while(|&&member| member != rank);
            rank = upstream.copied().nth(hops.into()).unwrap_or(rank);
        }
        let targets: [Register; 8] = [register; 8];
        let values = [RegisterInput::Constant(rank.into()); 8];
        let registers = &mut self.cores[place.core].streams[place.engine as usize].registers;
        self.emulator.execute(
            place.core,
            &Operation::SetRegisters {
                targets,
                values,
                count: 1,
            },
            None,
            registers,
        )
    }

    /// Returns whether one was carried out. Unless it is `patient`, it does not wait for the other
    /// core.
    pub(super) fn finish_collective(&mut self, patient: bool) -> Result<bool> {
        let mut cores = self.cores.iter().zip(&self.program.cores);
        if patient
            && cores
                .any(|(core, code)| code.collectives.communicates && core.collectives.is_empty())
        {
            return Ok(false);
        }
        let due: Vec<_> = self
            .cores
            .iter_mut()
            .filter_map(|core| core.collectives.pop_front())
            .collect();
        let prepared = due.iter().map(|each| {
            self.prepare(each)
                .map_err(|error| self.blame(error, each.place))
        });
        match &prepared.collect::<Result<Vec<_>>>()?[..] {
            [one, other] if one.is_same(other) => self.carry_out(&due, one)?,
            each => due
                .chunks(1)
                .zip(each)
                .try_for_each(|(alone, prepared)| self.carry_out(alone, prepared))?,
        }
        Ok(!due.is_empty())
    }

    fn index(&self, place: Place) -> u32 {
        let Some(Task::Collective(index)) = self.step(place).map(|step| step.task) else {
            unreachable!("it was queued")
        };
        index
    }

    fn prepare(
        &self,
        Pending {
            place,
            registers,
            call,
            ..
        }: &Pending,
    ) -> Result<Prepared> {
        let CollectiveTask::Communicate(request) =
            self.decode(*place, self.index(*place), registers, *call)?
        else {
            return Err(error!(Illegal, "this instruction moves no data"));
        };
        self.emulator
            .prepare_collective(place.core, *request, self.peers())
    }

    /// A message about several ranks already shows each one's instruction.
    fn blame(&self, mut error: Error, place: Place) -> Error {
        if error.kind == ErrorKind::Collective && error.to_string().contains('\n') {
            error.place = Some(place);
            return error;
        }
        self.program.cores[place.core].blame(error, place)
    }

    fn carry_out(&mut self, due: &[Pending], prepared: &Prepared) -> Result {
        let first = &due[0];
        let peers = self.peers();
        let meet = |schedule: &mut Self| {
            schedule.emulator.tell(|observer| {
                due[1..]
                    .iter()
                    .for_each(|other| observer.met(first.queue, other.queue))
            });
        };
        self.emulator.tell(|observer| {
            due.iter()
                .for_each(|each| observer.transfer_started(each.place, each.queue))
        });
        meet(self);
        self.emulator.host.running = Running {
            place: first.place,
            queue: Some(first.queue),
        };
        let places: Vec<_> = due.iter().map(|each| each.place).collect();
        self.emulator
            .collective(prepared, &places, peers)
            .map_err(|error| self.blame(error, first.place))?;
        meet(self);
        for &Pending { place, queue, .. } in due {
            let update = self.program.cores[place.core].collectives.instructions
                [self.index(place) as usize]
                .0
                .update;
            let amount = match update.mode {
                UpdateMode::Increment => 1,
                UpdateMode::Add => update.value,
                _ => 0,
            };
            self.cores[place.core]
                .semaphores
                .add(update.semaphore, amount);
            self.emulator.tell(|observer| {
                observer.transfer_finished(place, queue, update.semaphore, amount)
            });
        }
        Ok(())
    }
}
