//! DMA queues. A transfer runs with the registers of the moment at which it was started, and each
//! queue finishes its transfers in order.

use super::{Pending, Schedule};
use crate::emulator::Emulator;
use crate::error::Result;
use crate::host::Running;
use crate::observer::Queue;
use crate::operation::{Completion, Operation, Task};
use crate::{Error, Place};

/// Far more than the rings of a real queue hold. A loop that outruns its DMA then waits for it.
const MAX_PENDING: usize = 1 << 14;

impl Schedule<'_, '_, '_> {
    pub(super) fn start_transfer(&mut self, place: Place, completion: Completion) -> Result {
        let core = &mut self.cores[place.core];
        let queue = Queue {
            core: place.core,
            index: completion.queue,
        };
        self.emulator.tell(|observer| observer.queued(place, queue));
        let stream = &core.streams[place.engine as usize];
        let mut pending = Pending {
            place,
            queue,
            registers: stream.registers,
            call: stream.calls.current(),
        };
        let Some(queue) = core.queues.get_mut(completion.queue) else {
            return self.transfer(&mut pending);
        };
        queue.push_back(pending);
        if queue.len() > MAX_PENDING {
            self.finish_transfer(place.core, completion.queue)?;
        }
        Ok(())
    }

    pub(super) fn finish_transfer(&mut self, core: usize, queue: usize) -> Result<bool> {
        let Some(mut pending) = self.cores[core].queues[queue].pop_front() else {
            return Ok(false);
        };
        self.transfer(&mut pending)
            .map_err(|error| self.program.cores[core].blame(error, pending.place))?;
        Ok(true)
    }

    fn transfer(
        &mut self,
        Pending {
            place,
            queue,
            registers,
            call,
        }: &mut Pending,
    ) -> Result {
        self.emulator.host.running = Running {
            place: *place,
            queue: Some(*queue),
        };
        self.emulator
            .tell(|observer| observer.transfer_started(*place, *queue));
        let program = self.program;
        let core = place.core;
        let completion = match self.step(*place).map(|step| step.task) {
            Some(Task::Trigger(trigger)) => {
                let block = program.cores[core].block(trigger, *call)?;
                block
                    .transfers
                    .as_ref()
                    .map_err(Error::clone)?
                    .iter()
                    .try_for_each(|each| self.emulator.transfer(each))?;
                block.completion
            }
            Some(Task::Operation(index)) => Emulator::resolved(
                program,
                (core, place.engine, *call),
                index,
                registers,
                |operation, _, _| {
                    let Operation::Dma(dma) = operation else {
                        unreachable!("only DMA is queued")
                    };
                    self.emulator.dma(core, &dma.work).map(|()| dma.completion)
                },
            )?,
            _ => unreachable!("only DMA is queued"),
        };
        self.cores[core]
            .semaphores
            .add(completion.semaphore, completion.amount);
        self.emulator.tell(|observer| {
            observer.transfer_finished(*place, *queue, completion.semaphore, completion.amount)
        });
        Ok(())
    }
}
