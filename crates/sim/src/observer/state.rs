//! The whole machine between two instructions.

use opentrn_isa::{Engine, Wait, WaitMode};

use super::{Barrier, Memories};
use crate::operation::Task;
use crate::schedule::Core;
use crate::semaphores::resolved_wait;
use crate::{Place, Program};

pub struct State<'a> {
    pub memories: Memories<'a>,
    pub(crate) program: &'a Program,
    pub(crate) cores: &'a [Core],
}

impl State<'_> {
    /// The instruction that runs next, or `None` at the end of the stream.
    pub fn next(&self, core: usize, engine: Engine) -> Option<Place> {
        let place = Place {
            core,
            engine,
            index: self.cores[core].streams[engine as usize].next,
        };
        self.program.step(place).map(|_| place)
    }

    pub fn registers(&self, core: usize, engine: Engine) -> &[u32] {
        &self.cores[core].streams[engine as usize].registers
    }

    pub fn semaphore(&self, core: usize, number: u8) -> u32 {
        self.cores[core].semaphores.count(number)
    }

    pub fn event(&self, core: usize, number: u8) -> bool {
        self.cores[core].semaphores.event(number)
    }

    /// The barrier that the engine has reached and not left.
    pub fn barrier(&self, core: usize, engine: Engine) -> Option<Barrier> {
        let step = self.program.step(self.next(core, engine)?)?;
        step.task
            .barrier()
            .filter(|_| self.cores[core].streams[engine as usize].arrived)
    }

    /// The waits that keep the engine from its next instruction.
    pub fn unmet(&self, core: usize, engine: Engine) -> Vec<Wait> {
        let Core {
            streams,
            semaphores,
            ..
        } = &self.cores[core];
        let stream = &streams[engine as usize];
        let step = self
            .next(core, engine)
            .and_then(|place| self.program.step(place))
            .filter(|_| !stream.arrived);
        let waits = step
            .iter()
            .flat_map(|step| &step.waits)
            .filter(|wait| wait.mode != WaitMode::None);
        let unmet = waits.filter(|wait| !semaphores.allows(wait, &stream.registers));
        unmet
            .map(|wait| resolved_wait(wait, &stream.registers))
            .collect()
    }
}

impl Task {
    pub(crate) fn barrier(self) -> Option<Barrier> {
        match self {
            Task::EngineBarrier | Task::Return { .. } => Some(Barrier::Engines),
            Task::CoreBarrier(id) | Task::CopyToCore { barrier: id, .. } => {
                Some(Barrier::Cores(id))
            }
            _ => None,
        }
    }
}
