//! Why a run in which nothing can move has not reached its end.

use std::fmt::Write;

use opentrn_isa::Engine;

use super::Schedule;
use crate::Place;
use crate::error::{Result, error};
use crate::operation::Task;

impl Schedule<'_, '_, '_> {
    pub(super) fn check_finished(&self) -> Result {
        let mut blocked = String::new();
        for (number, core) in self.cores.iter().enumerate() {
            for (engine, stream) in Engine::ALL.into_iter().zip(&core.streams) {
                let place = Place {
                    core: number,
                    engine,
                    index: stream.next,
                };
                let Some(step) = self.step(place) else {
                    if stream.calls.in_function() {
                        let unfinished =
                            error!(Illegal, "the function that ends here has no return");
                        let last = Place {
                            index: place.index - 1,
                            ..place
                        };
                        return Err(self.program.cores[number].blame(unfinished, last));
                    }
                    continue;
                };
                let unmet = step
                    .waits
                    .iter()
                    .filter(|wait| !core.semaphores.allows(wait, &stream.registers));
                let reason = match step.task {
                    Task::EngineBarrier if stream.arrived => {
                        "the other engines to reach this barrier".into()
                    }
                    Task::Return { .. } if stream.arrived => {
                        "the other engines to return too".into()
                    }
                    Task::CopyToCore { .. } if stream.arrived => {
                        "the other core to copy too".into()
                    }
                    Task::CoreBarrier(_) if stream.arrived => {
                        "the other core to reach this barrier".into()
                    }
                    _ => unmet
                        .map(|wait| core.semaphores.describe(wait, &stream.registers))
                        .collect::<Vec<_>>()
                        .join("; and for "),
                };
                let _ = write!(
                    blocked,
                    "\n  {place}: {}\n    waits for {reason}",
                    self.program.cores[number].text(place)
                );
            }
        }
        if blocked.is_empty() {
            Ok(())
        } else {
            Err(error!(Deadlock, "no engine can go on{blocked}"))
        }
    }
}
