//! The registers through which a core opens windows and starts transfers.
//!
//! trn1's are read off the vendor's library. trn3's integrated DMA is as measured on a chip. A
//! transfer is done as soon as it is started.
//!
//! On trn1 a transfer or window names an address on the chip's bus, which the library works out
//! from these registers. They are given values that make it the core's own address, but for the
//! data RAM, which lies at a fixed distance from SBUF.

use crate::memory::{Private, Shared, Who};
use crate::{Cause, map};

/// The bus address of the engine's own block of memories, 41 MiB after SBUF.
const ENGINE: u32 = map::SBUF + (41 << 20);
/// The bus address of the chip's registers, which a core sees at `QUEUES`.
pub(crate) const REGISTERS: u64 = 0xfff_f000_0000;
/// Pairs of words that the library reads.
const FIXED: [(u32, u64); 3] = [
    (0x10_0028, ENGINE as u64),
    (0x10_0200, REGISTERS),
    (0x10_0308, map::PRIVATE as u64),
];
/// For each window of 16 MiB, the highest byte of its addresses and its pair of registers.
const WINDOWS: [(u32, u32); 4] = [
    (0x07, 0x10_0218),
    (0x09, 0x10_0228),
    (0x0a, 0x10_0230),
    (0x0b, 0x10_0238),
];
/// The queue of sources, and this far after it the queue of destinations.
const QUEUES: u32 = 0x0400_0000;
pub(crate) const QUEUE_STRIDE: u32 = 0x1000;

/// In the space of `rer` and `wer`.
const INTEGRATED: u32 = 0x11_0000;
/// The descriptors of the firmware's own ring, and so the most that are started at once here.
const MAX_DESCRIPTORS: u32 = 64;
/// All of SBUF's window, which is the most that one descriptor moves here.
const MAX_TRANSFER_BYTES: u64 = 32 << 20;

pub(crate) enum Devices {
    None,
    Trn1 {
        windows: [[u32; 2]; WINDOWS.len()],
        queues: [Queue; 2],
    },
    Trn3 {
        settings: u32,
        first: u32,
        next: u32,
        last: u32,
    },
}

/// A ring of descriptors of 16 bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Queue {
    ring: u32,
    completions: u32,
    length: u32,
    head: u32,
    waiting: u32,
}

impl Devices {
    pub fn trn1() -> Devices {
        Devices::Trn1 {
            windows: Default::default(),
            queues: Default::default(),
        }
    }

    pub fn trn3() -> Devices {
        Devices::Trn3 {
            settings: 0,
            first: 0,
            next: 0,
            last: 0,
        }
    }

    /// Where an address in an open window leads. Any other is itself.
    #[inline(always)]
    pub fn translate(&self, address: u32) -> u32 {
        let Devices::Trn1 { windows, .. } = self else {
            return address;
        };
        let window = WINDOWS.iter().position(|&(top, _)| top == address >> 24);
        match window.map(|number| windows[number]) {
            Some([start, 0]) if start != 0 => start.wrapping_add(address & 0xff_ffff),
            _ => address,
        }
    }
}

/// A bus address as the core's own.
fn local([low, high]: [u32; 2], (core, _): Who) -> Result<u32, Cause> {
    let data_ram = ENGINE + (9 + 2 * u32::from(core)) * map::DATA_RAM_BYTES;
    match low.wrapping_sub(data_ram) {
        _ if high != 0 => Err(Cause::Unmapped(low)),
        offset @ ..map::DATA_RAM_BYTES => Ok(map::DATA_RAM + offset),
        _ => Ok(low),
    }
}

impl Private {
    pub fn read_register(&self, address: u32) -> Result<u32, Cause> {
        let pair = FIXED.iter().find(|&&(first, _)| first == address & !4);
        match (pair, &self.devices) {
            (Some((_, value)), Devices::Trn1 { .. }) => Ok((value >> (8 * (address & 4))) as u32),
            _ => Err(Cause::Unmapped(address)),
        }
    }

    pub fn write_register(
        &mut self,
        address: u32,
        value: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        let Devices::Trn1 { windows, queues } = &mut self.devices else {
            return Err(Cause::Unmapped(address));
        };
        if let Some(number) = WINDOWS.iter().position(|&(_, first)| first == address & !4) {
            windows[number][usize::from(address & 4 != 0)] = value;
            return Ok(());
        }
        let queue = queues.get_mut((address.wrapping_sub(QUEUES) / QUEUE_STRIDE) as usize);
        let queue = queue.ok_or(Cause::Unmapped(address))?;
        match (address % QUEUE_STRIDE, value) {
            (0x28, _) => queue.ring = local([value, 0], who)?,
            (0x30, 1..=MAX_DESCRIPTORS) => queue.length = value,
            (0x38, _) if value <= queue.length.saturating_sub(queue.waiting) => {
                queue.waiting += value
            }
            (0x44, _) => queue.completions = local([value, 0], who)?,
            (0x64 | 0xb0, 0x100) => *queue = Queue::default(),
            // The rings' upper halves, and how completions are written.
            (0x2c | 0x48, 0) | (0x54, 3) => {}
            _ => return Err(Cause::Device(address)),
        }
        while let Some([source, destination, completion]) = self.next_descriptors() {
            let [control, _, from @ ..] = self.words::<4>(source, shared, who)?;
            let [answer, _, to @ ..] = self.words::<4>(destination, shared, who)?;
            if control as u16 != answer as u16 {
                return Err(Cause::Device(address));
            }
            // A length of 0 stands for 65,536.
            let bytes = u32::from((control as u16).wrapping_sub(1)) + 1;
            shared.allowance.charge_copy(who.0, bytes)?;
            self.copy(local(to, who)?, local(from, who)?, bytes, shared, who)?;
            // The library waits for the two bits that count its rounds of the ring.
            self.write(completion, &answer.to_le_bytes(), shared, who)?;
        }
        Ok(())
    }

    /// The addresses of the next transfer's source, destination and completion.
    fn next_descriptors(&mut self) -> Option<[u32; 3]> {
        let Devices::Trn1 { queues, .. } = &mut self.devices else {
            return None;
        };
        if queues.iter().any(|queue| queue.waiting == 0) {
            return None;
        }
        let [sources, destinations] = *queues;
        for queue in queues {
            queue.waiting -= 1;
            queue.head = (queue.head + 1) % queue.length;
        }
        Some([
            sources.ring.wrapping_add(16 * sources.head),
            destinations.ring.wrapping_add(16 * destinations.head),
            destinations
                .completions
                .wrapping_add(16 * destinations.head),
        ])
    }

    #[inline(never)]
    pub fn read_external(&self, address: u32) -> Result<u32, Cause> {
        let Devices::Trn3 {
            settings,
            first,
            last,
            ..
        } = self.devices
        else {
            return Err(Cause::Privileged);
        };
        match address.wrapping_sub(INTEGRATED) {
            0x00 => Ok(settings),
            0x08 => Ok(first),
            // No descriptor waits, and the channel is idle.
            0x0c | 0x40 => Ok(0),
            0x44 => Ok(last),
            _ => Err(Cause::Privileged),
        }
    }

    #[inline(never)]
    pub fn write_external(
        &mut self,
        address: u32,
        value: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        let Devices::Trn3 {
            settings,
            first,
            next,
            last,
        } = &mut self.devices
        else {
            return Err(Cause::Privileged);
        };
        match (address.wrapping_sub(INTEGRATED), value) {
            (0x00, _) => *settings = value,
            (0x08, _) => {
                *first = value;
                *next = value;
            }
            (0x10, 1..=MAX_DESCRIPTORS) => {
                let start = *next;
                *next = start.wrapping_add(64 * value);
                *last = next.wrapping_sub(64);
                for number in 0..value {
                    self.transfer_rows(start.wrapping_add(64 * number), shared, who)?;
                }
            }
            // Enables the channel.
            (0x14, 1) => {}
            (0x10 | 0x14, _) => return Err(Cause::Device(address)),
            _ => return Err(Cause::Privileged),
        }
        Ok(())
    }

    fn transfer_rows(
        &mut self,
        descriptor: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        let [control, mut from, mut to, bytes, from_pitch, to_pitch, rows] =
            self.words(descriptor, shared, who)?;
        let rows = match control {
            0x01 => 1,
            0x11 if u64::from(rows) * u64::from(bytes.max(1)) <= MAX_TRANSFER_BYTES => rows,
            _ => return Err(Cause::Device(INTEGRATED + 0x10)),
        };
        for _ in 0..rows {
            shared.allowance.charge_copy(who.0, bytes)?;
            self.copy(to, from, bytes, shared, who)?;
            from = from.wrapping_add(from_pitch);
            to = to.wrapping_add(to_pitch);
        }
        Ok(())
    }
}
