//! `copy_to_core`, which both cores run: each says that it is ready, sends, and waits until the
//! other has sent too.

use super::Schedule;
use crate::Place;
use crate::error::Result;
use crate::host::Running;
use crate::observer::Barrier;
use crate::operation::Task;

impl Schedule<'_, '_, '_> {
    /// The instruction passes `barrier` twice, with its copy in between. Returns whether it is
    /// done.
    pub(super) fn copy_to_core(
        &mut self,
        place: Place,
        barrier: u32,
        operation: u32,
    ) -> Result<bool> {
        let own = &mut self.cores[place.core];
        let number = barrier as usize;
        own.core_barriers[number] += u64::from(!own.streams[place.engine as usize].arrived);
        let reached = own.core_barriers[number];
        let all_reached = |schedule: &Self, count| {
            schedule
                .cores
                .iter()
                .all(|core| core.core_barriers[number] >= count)
        };
        if reached % 2 == 1 && all_reached(self, reached) {
            self.emulator.host.running = Running { place, queue: None };
            self.emulator
                .tell(|observer| observer.released(place, Barrier::Cores(barrier)));
            self.perform(place, Task::Operation(operation))?;
            self.emulator
                .tell(|observer| observer.arrived(place, Barrier::Cores(barrier)));
            self.cores[place.core].core_barriers[number] += 1;
        }
        Ok(all_reached(self, reached.next_multiple_of(2)))
    }
}
