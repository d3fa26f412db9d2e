//! What trn1's firmware does for a library from the vendor's compiler, as read off one.
//!
//! The entry point hands over three functions. The last of them takes a table of callbacks, with
//! which it finds its memories and the firmware's C library, and registers the operators. An
//! operator then reads its arguments from the engine's queue of instructions.
//!
//! The firmware's functions lie at addresses that hold no code. A core that arrives at one is
//! served here, and returns.

use std::collections::BTreeMap;
use std::iter::once;
use std::sync::Arc;

use crate::allowance::BYTES_IN_A_STEP;
use crate::core::Core;
use crate::devices::{QUEUE_STRIDE, REGISTERS};
use crate::instruction::{Instruction, Op};
use crate::memory::Shared;
use crate::{Cause, Library, Payload, map};

/// The library asks for this much of the data RAM. The rest is the firmware's.
const LENT_BYTES: u32 = 32 << 10;
/// Where the entry point leaves its three functions, then the table of callbacks, then a heap.
const HANDED: u32 = map::DATA_RAM + LENT_BYTES;
const CALLBACKS: u32 = HANDED + 16;
const HEAP: u32 = HANDED + 64;
/// The least that `malloc` aligns to.
const ALIGNMENT: u32 = 16;

/// Each function lies at its number after this. The C library's numbers are the vendor's, and the
/// callbacks' are ours.
const FUNCTIONS: u32 = 0x2000;
const EXIT: u32 = 1;
const FREE: u32 = 2;
const MEMCPY: u32 = 3;
const MEMSET: u32 = 4;
const MALLOC: u32 = 5;
const WRITE: u32 = 9;
const MEMALIGN: u32 = 15;
const FLUSH: u32 = 16;
const REGISTER: u32 = 0x100;
const FIND_FUNCTION: u32 = 0x101;
const FIND_DATA_RAM: u32 = 0x102;
const FIND_SCRATCH: u32 = 0x103;
const FIND_QUEUES: u32 = 0x104;

#[derive(Default)]
pub(crate) struct Firmware {
    operators: BTreeMap<Vec<u8>, u32>,
    /// The heap's blocks in use, each from its start to its end.
    blocks: BTreeMap<u32, u32>,
    payloads: Arc<[Payload]>,
    /// How many instructions of the call were taken from the queue. The first is the call itself.
    taken: usize,
}

impl Firmware {
    /// The first gap that fits, or null.
    fn allocate(&mut self, bytes: u32, alignment: u32) -> u32 {
        let limit = map::DATA_RAM + map::DATA_RAM_BYTES;
        let starts = once(HEAP).chain(self.blocks.values().copied());
        let ends = self.blocks.keys().copied().chain(once(limit));
        let found = starts.zip(ends).find_map(|(start, end)| {
            let start = start.checked_next_multiple_of(alignment.max(ALIGNMENT))?;
            let needed = start.checked_add(bytes.max(1))?;
            (needed <= end).then_some((start, needed))
        });
        self.blocks.extend(found);
        found.map_or(0, |(start, _)| start)
    }
}

impl Core {
    fn firmware(&mut self) -> Result<&mut Firmware, Cause> {
        self.firmware.as_deref_mut().ok_or(Cause::Privileged)
    }

    fn put(&mut self, address: u32, words: &[u32], shared: &mut Shared) -> Result<(), Cause> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.memory
            .write(address, &bytes, shared, (self.id, self.pc))
    }

    pub fn start_entry_point(&mut self, entry: u32) {
        self.start_function(entry, &[HANDED, HANDED + 4, HANDED + 8]);
    }

    /// After the entry point has returned.
    pub fn start_initialiser(&mut self, shared: &mut Shared) -> Result<(), Cause> {
        let [_, _, initialiser] = self.memory.words(HANDED, shared, (self.id, self.pc))?;
        if initialiser == 0 {
            return Err(Cause::NoStart);
        }
        // Its own size, a handle that each callback is given, and the callbacks.
        let mut table = vec![0, CALLBACKS];
        table.extend((REGISTER..=FIND_QUEUES).map(|number| FUNCTIONS + number));
        table[0] = 4 * table.len() as u32;
        self.put(CALLBACKS, &table, shared)?;
        self.start_function(initialiser, &[CALLBACKS]);
        Ok(())
    }

    /// After the initialiser has returned.
    pub fn start_operator(&mut self, name: &str, payloads: Arc<[Payload]>) -> Result<(), Cause> {
        let firmware = self.firmware()?;
        let function = *(firmware.operators.get(name.as_bytes())).ok_or(Cause::NoOperator)?;
        firmware.payloads = payloads;
        firmware.taken = 0;
        self.start_function(function, &[]);
        Ok(())
    }

    #[inline(never)]
    pub fn use_queue(&mut self, instruction: &Instruction) -> Result<(), Cause> {
        let register = usize::from(instruction.r);
        let firmware = self.firmware()?;
        match instruction.op {
            Op::QueuePop => firmware.taken += 1,
            Op::QueuePayloads => self.a[register] = firmware.payloads.len() as u32,
            Op::QueueRead => {
                let payload = firmware.payloads.get(firmware.taken.wrapping_sub(1));
                self.v[register] = *payload.ok_or(Cause::Privileged)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Carries out the firmware's function at `pc`, if there is one.
    pub fn serve(&mut self, shared: &mut Shared) -> Result<(), Cause> {
        let number = self.pc.wrapping_sub(FUNCTIONS);
        if self.firmware.is_none() || number > FIND_QUEUES {
            return Err(Cause::NotCode);
        }
        // A stop is laid to the call.
        self.pc = self.a[8].wrapping_sub(3);
        self.steps += 1;
        self.a[10] = self.function(number, shared)?;
        self.pc = self.a[8];
        Ok(())
    }

    /// The search takes a step for each block.
    fn allocate(&mut self, bytes: u32, alignment: u32, shared: &mut Shared) -> Result<u32, Cause> {
        let blocks = self.firmware()?.blocks.len();
        shared.allowance.charge(self.id, blocks as u64)?;
        Ok(self.firmware()?.allocate(bytes, alignment))
    }

    fn function(&mut self, number: u32, shared: &mut Shared) -> Result<u32, Cause> {
        let who = (self.id, self.pc);
        let [first, second, third, fourth] = std::array::from_fn(|n| self.a[10 + n]);
        match number {
            EXIT => return Err(Cause::Abort),
            FREE => drop(self.firmware()?.blocks.remove(&first)),
            MALLOC => return self.allocate(first, ALIGNMENT, shared),
            MEMALIGN => return self.allocate(second, first, shared),
            MEMCPY => {
                self.memory.copy(first, second, third, shared, who)?;
                self.steps += u64::from(third / BYTES_IN_A_STEP);
                return Ok(first);
            }
            MEMSET => {
                let filler = [second as u8; BYTES_IN_A_STEP as usize];
                for done in (0..third).step_by(filler.len()) {
                    let piece = &filler[..BYTES_IN_A_STEP.min(third - done) as usize];
                    self.memory
                        .write(first.wrapping_add(done), piece, shared, who)?;
                    self.steps += 1;
                }
                return Ok(first);
            }
            // After the C library's state and the file.
            WRITE => {
                let mut text = vec![0; (fourth as usize).min(map::CONSOLE_BYTES)];
                shared.allowance.charge_copy(self.id, text.len() as u32)?;
                self.memory.read(third, &mut text, shared, who)?;
                self.memory.print(&text);
                return Ok(text.len() as u32);
            }
            FLUSH => {}
            REGISTER => {
                let mut name = Vec::new();
                for offset in 0..=Library::MAX_NAME_BYTES as u32 {
                    match self
                        .memory
                        .load::<1>(second.wrapping_add(offset), shared, who)?
                    {
                        0 => break,
                        letter => name.push(letter as u8),
                    }
                }
                shared.allowance.charge(self.id, name.len() as u64)?;
                let operators = &mut self.firmware()?.operators;
                if operators.len() > Library::MAX_OPERATORS {
                    return Err(Cause::NoStart);
                }
                operators.insert(name, third);
            }
            FIND_FUNCTION if second < REGISTER => return Ok(FUNCTIONS + second),
            FIND_DATA_RAM => {
                self.put(second, &[map::DATA_RAM], shared)?;
                self.put(third, &[LENT_BYTES], shared)?;
            }
            FIND_SCRATCH => {
                let start = map::SCRATCH + u32::from(self.id) * map::SCRATCH_BYTES;
                self.put(second, &[start, 0], shared)?;
                self.put(third, &[map::SCRATCH_BYTES], shared)?;
            }
            FIND_QUEUES => {
                let high = (REGISTERS >> 32) as u32;
                self.put(second, &[REGISTERS as u32, high], shared)?;
                self.put(third, &[REGISTERS as u32 + QUEUE_STRIDE, high], shared)?;
            }
            _ => return Err(Cause::Service(number)),
        }
        Ok(0)
    }
}
