//! One core's semaphores and events.

use opentrn_isa::{Chip, Update, UpdateMode, Wait, WaitMode};

use crate::operation::{DecodedSlot, Registers};

pub struct Semaphores {
    counts: [u32; Chip::SEMAPHORES],
    events: [bool; Chip::SEMAPHORES],
}

/// The modes from this one on take their operand from a register.
const FIRST_REGISTER_MODE: u8 = 128;

fn operand(mode: u8, value: u32, registers: &Registers) -> u32 {
    if mode >= FIRST_REGISTER_MODE {
        registers[value as usize]
    } else {
        value
    }
}

impl DecodedSlot {
    /// A bit for each register that its waits and its updates read.
    pub fn registers_of_semaphores(&self) -> u64 {
        let waits = self.waits.map(|wait| (wait.mode as u8, wait.value));
        let updates = self.updates.map(|update| (update.mode as u8, update.value));
        let operands = waits.into_iter().chain(updates);
        let in_registers = operands.filter(|&(mode, _)| mode >= FIRST_REGISTER_MODE);
        in_registers.fold(0, |mask, (_, number)| mask | 1 << number)
    }
}

pub(crate) fn resolved_wait(wait: &Wait, registers: &Registers) -> Wait {
    use WaitMode::*;
    let mode = match wait.mode {
        EqRegister => Eq,
        LtRegister => Lt,
        LeRegister => Le,
        GtRegister => Gt,
        GeRegister => Ge,
        mode => mode,
    };
    Wait {
        mode,
        value: operand(wait.mode as u8, wait.value, registers),
        ..*wait
    }
}

pub(crate) fn resolved_update(update: &Update, registers: &Registers) -> Update {
    use UpdateMode::*;
    let mode = match update.mode {
        AddRegister => Add,
        AddRegisterOnRead => AddOnRead,
        SubtractRegister => Subtract,
        SubtractRegisterOnRead => SubtractOnRead,
        WriteRegister => Write,
        WriteRegisterOnRead => WriteOnRead,
        mode => mode,
    };
    Update {
        mode,
        value: operand(update.mode as u8, update.value, registers),
        ..*update
    }
}

/// The updates that a clear amounts to.
pub fn cleared(mask: &[u32; 8], events: bool) -> impl Iterator<Item = Update> {
    let mode = if events {
        UpdateMode::ClearEvent
    } else {
        UpdateMode::Write
    };
    let chosen = (0..=u8::MAX).filter(|&n| mask[usize::from(n / 32)] >> (n % 32) & 1 == 1);
    chosen.map(move |semaphore| Update {
        mode,
        semaphore,
        value: 0,
    })
}

/// A bit for each of these semaphores, as [`cleared`] takes them.
pub fn mask_of(semaphores: impl IntoIterator<Item = u8>) -> [u32; 8] {
    let mut mask = [0; 8];
    semaphores
        .into_iter()
        .for_each(|n| mask[usize::from(n / 32)] |= 1 << (n % 32));
    mask
}

impl Default for Semaphores {
    fn default() -> Semaphores {
        Semaphores::new()
    }
}

impl Semaphores {
    pub fn count(&self, semaphore: u8) -> u32 {
        self.counts[usize::from(semaphore)]
    }

    pub fn event(&self, event: u8) -> bool {
        self.events[usize::from(event)]
    }

    pub fn new() -> Semaphores {
        Semaphores {
            counts: [0; Chip::SEMAPHORES],
            events: [false; Chip::SEMAPHORES],
        }
    }

    #[inline]
    pub fn allows(&self, wait: &Wait, registers: &Registers) -> bool {
        use WaitMode::*;
        let count = self.counts[usize::from(wait.semaphore)];
        let event = self.events[usize::from(wait.semaphore)];
        let value = operand(wait.mode as u8, wait.value, registers);
        match wait.mode {
            None => true,
            Eq | EqRegister => count == value,
            Lt | LtRegister => count < value,
            Le | LeRegister => count <= value,
            Gt | GtRegister => count > value,
            Ge | GeRegister => count >= value,
            EventSet | EventSetThenClear => event,
            EventClear | EventClearThenSet => !event,
        }
    }

    /// What passing a wait does.
    pub fn pass(&mut self, wait: &Wait) {
        if matches!(
            wait.mode,
            WaitMode::EventSetThenClear | WaitMode::EventClearThenSet
        ) {
            self.events[usize::from(wait.semaphore)] = wait.mode == WaitMode::EventClearThenSet;
        }
    }

    /// Says what a wait wants and what it finds.
    pub fn describe(&self, wait: &Wait, registers: &Registers) -> String {
        let n = usize::from(wait.semaphore);
        match wait.mode as u8 {
            6..128 => format!(
                "{wait}, and the event is {}",
                if self.events[n] { "set" } else { "clear" }
            ),
            128.. => format!(
                "{wait} with r{} at {}, and s{n} is {}",
                wait.value, registers[wait.value as usize], self.counts[n]
            ),
            _ => format!("{wait}, and s{n} is {}", self.counts[n]),
        }
    }

    /// An instruction is one step here, so an update on reading and one on completion are the same.
    #[inline]
    pub fn update(&mut self, update: &Update, registers: &Registers) {
        use UpdateMode::*;
        let n = usize::from(update.semaphore);
        let count = &mut self.counts[n];
        let value = operand(update.mode as u8, update.value, registers);
        match update.mode {
            None => {}
            SetEvent | SetEventOnRead => self.events[n] = true,
            ClearEvent | ClearEventOnRead => self.events[n] = false,
            Increment | IncrementOnRead => *count = count.wrapping_add(1),
            Decrement | DecrementOnRead => *count = count.wrapping_sub(1),
            Add | AddOnRead | AddRegister | AddRegisterOnRead => *count = count.wrapping_add(value),
            Subtract | SubtractOnRead | SubtractRegister | SubtractRegisterOnRead => {
                *count = count.wrapping_sub(value)
            }
            Write | WriteOnRead | WriteRegister | WriteRegisterOnRead => *count = value,
        }
    }

    /// All that [`cleared`] gives, at once.
    pub fn clear(&mut self, mask: &[u32; 8], events: bool) {
        fn zero<T: Copy + Default>(values: &mut [T], mask: &[u32; 8]) {
            for (values, &word) in values
                .chunks_mut(32)
                .zip(mask)
                .filter(|(_, word)| **word != 0)
            {
                for (bit, value) in values.iter_mut().enumerate() {
                    *value = if word & 1 << bit != 0 {
                        T::default()
                    } else {
                        *value
                    };
                }
            }
        }
        if events {
            zero(&mut self.events, mask);
        } else {
            zero(&mut self.counts, mask);
        }
    }

    pub fn add(&mut self, semaphore: u8, amount: u32) {
        let count = &mut self.counts[usize::from(semaphore)];
        *count = count.wrapping_add(amount);
    }
}
