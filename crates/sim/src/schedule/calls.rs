//! Calling functions, and returning from them.
//!
//! A call is one engine's own affair. A return is also a barrier of all five, at which a function
//! may have every semaphore set to zero, so that each call counts from the start.

use opentrn_isa::Engine;

use super::Schedule;
use crate::Place;
use crate::error::{Result, ensure, error};
use crate::operation::Task;

/// What a running function's instructions depend on, beside the registers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Call {
    /// How often the engine has called this function before.
    pub number: u32,
    /// The `dge-table` variable that `table(...)` addresses index, if the call brought its own.
    pub arguments: Option<u32>,
}

struct Frame {
    start: u32,
    return_to: usize,
    call: Call,
}

/// One engine's calls.
#[derive(Default)]
pub(crate) struct Calls {
    stack: Vec<Frame>,
    /// By the function's position in the stream.
    counts: foldhash::HashMap<u32, u32>,
    /// The positions of the functions on the stack.
    running: foldhash::HashSet<u32>,
}

impl Calls {
    pub fn current(&self) -> Call {
        self.stack
            .last()
            .map_or_else(Call::default, |frame| frame.call)
    }

    /// Returns the position to go on from. Variable 0 is SBUF, so as `arguments` it stands for
    /// none.
    pub(super) fn enter(&mut self, from: usize, start: u32, arguments: u32) -> Result<usize> {
        let recursive = !self.running.insert(start);
        ensure!(
            !recursive,
            Illegal,
            "a function cannot call itself: it has room for one return address"
        );
        let count = self.counts.entry(start).or_default();
        let call = Call {
            number: *count,
            arguments: (arguments != 0).then_some(arguments),
        };
        *count = count.saturating_add(1);
        self.stack.push(Frame {
            start,
            return_to: from + 1,
            call,
        });
        Ok(start as usize + 1)
    }

    pub(super) fn in_function(&self) -> bool {
        !self.stack.is_empty()
    }
}

impl Schedule<'_, '_, '_> {
    /// Returns the position to go on from. All five engines have reached their returns.
    pub(super) fn leave_function(&mut self, place: Place) -> Result<usize> {
        let calls = &mut self.cores[place.core].streams[place.engine as usize].calls;
        let frame = calls
            .stack
            .pop()
            .ok_or_else(|| error!(Illegal, "no call leads to this return"))?;
        calls.running.remove(&frame.start);
        Ok(frame.return_to)
    }

    /// Done by the last engine to reach a barrier of all five, before any other leaves. They must
    /// agree, or the order of their arrival would decide.
    pub(super) fn reset_semaphores_if_asked(&mut self, place: Place) -> Result {
        let asks = Engine::ALL.map(|engine| {
            let index = self.cores[place.core].streams[engine as usize].next;
            let task = self
                .step(Place {
                    engine,
                    index,
                    ..place
                })
                .map(|step| step.task);
            matches!(
                task,
                Some(Task::Return {
                    resets_semaphores: true
                })
            )
        });
        if !asks.contains(&true) {
            return Ok(());
        }
        ensure!(
            !asks.contains(&false),
            Illegal,
            "only some of the engines that meet here reset the semaphores"
        );
        self.cores[place.core]
            .semaphores
            .clear(&[u32::MAX; 8], false);
        self.emulator
            .tell(|observer| observer.semaphores_reset(place));
        Ok(())
    }
}
