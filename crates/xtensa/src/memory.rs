//! Loads and stores: a core's private memory, and the SBUF and HBM that all cores share.

use std::cell::Cell;
use std::ops::Range;

use crate::allowance::Allowance;
use crate::devices::Devices;
use crate::trace::{Shadow, Touch};
use crate::{Cause, Refusal, map};

/// Host memory that is lent to the cores.
#[derive(Clone, Copy)]
pub enum Bytes<'a> {
    Constant(&'a [u8]),
    /// Cells, because two arguments may overlap.
    Changing(&'a [Cell<u8>]),
}

#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub bytes: Bytes<'a>,
    /// The caller's number for the memory that the bytes are part of, and their position in it, for
    /// traces.
    pub memory: usize,
    pub start: usize,
}

#[derive(Clone, Copy)]
pub struct Sbuf<'a> {
    pub window: Window<'a>,
    /// From one partition to the next in the window.
    pub pitch: usize,
    pub partition_bytes: u32,
}

impl Bytes<'_> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        match self {
            Bytes::Constant(bytes) => bytes.len(),
            Bytes::Changing(cells) => cells.len(),
        }
    }
}

/// The core and the address of its instruction.
pub(crate) type Who = (u8, u32);

#[inline(always)]
fn widen<const N: usize>(bytes: &[u8; N]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|n| if n < N { bytes[n] } else { 0 }))
}

/// A core's other memories, which are slower to reach here.
pub(crate) struct Ram {
    pub start: u32,
    pub bytes: Vec<u8>,
    pub writable: bool,
}

impl Ram {
    pub fn zeroed(start: u32, bytes: u32) -> Ram {
        Ram {
            start,
            bytes: vec![0; bytes as usize],
            writable: true,
        }
    }
}

pub(crate) struct Private {
    /// The memory of the stack, indexed by the low bits of an address.
    bytes: Box<[u8; map::PRIVATE_BYTES as usize]>,
    start: u32,
    /// The bits that its addresses have in common.
    common: u32,
    /// Its addresses that cannot be written.
    protected: Range<u32>,
    pub others: Vec<Ram>,
    pub devices: Devices,
    pub console: Vec<u8>,
}

impl Private {
    /// `bytes` is a power of two that divides `start`. `contents` must lie within them.
    pub fn new(
        start: u32,
        bytes: u32,
        contents: &[(u32, Vec<u8>)],
        protected: Range<u32>,
    ) -> Private {
        let zeros = vec![0; map::PRIVATE_BYTES as usize].into_boxed_slice();
        let mut memory = Private {
            bytes: zeros.try_into().expect("the size is right"),
            start,
            common: !(bytes - 1),
            protected,
            others: Vec::new(),
            devices: Devices::None,
            console: Vec::new(),
        };
        for (address, data) in contents {
            let offset = (address % map::PRIVATE_BYTES) as usize;
            memory.bytes[offset..][..data.len()].copy_from_slice(data);
        }
        memory
    }

    /// Whether no other core reaches the word.
    pub fn is_own(&mut self, address: u32) -> bool {
        self.own(address, 4).is_some()
    }

    /// One test covers both the range and the alignment.
    #[inline(always)]
    fn offset<const N: usize>(&self, address: u32) -> Option<usize> {
        let offset = address & (map::PRIVATE_BYTES - N as u32);
        (address & (self.common | (N as u32 - 1)) == self.start).then_some(offset as usize)
    }

    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        address: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<u32, Cause> {
        match (self.offset::<N>(address)).and_then(|offset| self.bytes[offset..].first_chunk::<N>())
        {
            Some(bytes) => Ok(widen(bytes)),
            None => self.load_far::<N>(address, shared, who),
        }
    }

    #[inline(always)]
    pub fn store<const N: usize>(
        &mut self,
        address: u32,
        value: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        match self.offset::<N>(address) {
            Some(_) if self.protected.contains(&address) => Err(Cause::WriteToCode(address)),
            Some(offset) => {
                self.bytes[offset..offset + N].copy_from_slice(&value.to_le_bytes()[..N]);
                Ok(())
            }
            None => self.store_far::<N>(address, value, shared, who),
        }
    }

    #[inline(never)]
    fn load_far<const N: usize>(
        &mut self,
        address: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<u32, Cause> {
        if !address.is_multiple_of(N as u32) {
            return Err(Cause::Unaligned(address));
        }
        let mut bytes = [0; N];
        match self.read(address, &mut bytes, shared, who) {
            Err(Cause::Unmapped(_)) if N == 4 => self.read_register(address),
            outcome => outcome.map(|()| widen(&bytes)),
        }
    }

    #[inline(never)]
    fn store_far<const N: usize>(
        &mut self,
        address: u32,
        value: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        if !address.is_multiple_of(N as u32) {
            return Err(Cause::Unaligned(address));
        }
        match self.write(address, &value.to_le_bytes()[..N], shared, who) {
            Err(Cause::Unmapped(map::CONSOLE)) => {
                self.print(&[value as u8]);
                Ok(())
            }
            Err(Cause::Unmapped(_)) if N == 4 => self.write_register(address, value, shared, who),
            outcome => outcome,
        }
    }

    pub fn print(&mut self, text: &[u8]) {
        // One byte past the limit is kept, to show that there was more.
        let room = map::CONSOLE_BYTES + 1 - self.console.len();
        self.console.extend(text.iter().take(room));
    }

    /// So many bytes of the core's own memories, and whether they may be written.
    #[inline(always)]
    fn own(&mut self, address: u32, bytes: usize) -> Option<(&mut [u8], bool)> {
        let last = address.checked_add(bytes as u32 - 1)?;
        if address & self.common == self.start && last & self.common == self.start {
            let writable = last < self.protected.start || address >= self.protected.end;
            let offset = (address % map::PRIVATE_BYTES) as usize;
            return Some((&mut self.bytes[offset..][..bytes], writable));
        }
        for ram in &mut self.others {
            let offset = address.wrapping_sub(ram.start) as usize;
            if let Some(found) = ram.bytes.get_mut(offset..offset + bytes) {
                return Some((found, ram.writable));
            }
        }
        None
    }

    /// Any number of bytes of one memory, at any address.
    #[inline(always)]
    pub fn read(
        &mut self,
        address: u32,
        to: &mut [u8],
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        if to.is_empty() {
            return Ok(());
        }
        let address = self.devices.translate(address);
        if let Some((bytes, _)) = self.own(address, to.len()) {
            to.copy_from_slice(bytes);
            return Ok(());
        }
        match shared.reach(address, to.len(), who, false)? {
            (Bytes::Constant(bytes), at) => to.copy_from_slice(&bytes[at..at + to.len()]),
            (Bytes::Changing(cells), at) => {
                let cells = &cells[at..at + to.len()];
                (to.iter_mut().zip(cells)).for_each(|(byte, cell)| *byte = cell.get());
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        address: u32,
        from: &[u8],
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        if from.is_empty() {
            return Ok(());
        }
        let address = self.devices.translate(address);
        match self.own(address, from.len()) {
            Some((bytes, true)) => bytes.copy_from_slice(from),
            Some((_, false)) => return Err(Cause::WriteToCode(address)),
            None => {
                if let (Bytes::Changing(cells), at) =
                    shared.reach(address, from.len(), who, true)?
                {
                    let cells = &cells[at..at + from.len()];
                    (cells.iter().zip(from)).for_each(|(cell, &byte)| cell.set(byte));
                }
            }
        }
        Ok(())
    }

    /// Piece by piece, so that a wild length meets the end of a memory before it takes any room.
    pub fn copy(
        &mut self,
        to: u32,
        from: u32,
        bytes: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        let mut buffer = [0; 256];
        for done in (0..bytes).step_by(buffer.len()) {
            let piece = buffer.len().min((bytes - done) as usize);
            self.read(from.wrapping_add(done), &mut buffer[..piece], shared, who)?;
            self.write(to.wrapping_add(done), &buffer[..piece], shared, who)?;
        }
        Ok(())
    }

    pub fn words<const N: usize>(
        &mut self,
        address: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<[u32; N], Cause> {
        let mut words = [[0; 4]; N];
        self.read(address, words.as_flattened_mut(), shared, who)?;
        Ok(words.map(u32::from_le_bytes))
    }
}

/// A tensor in HBM, at the address where the cores see it.
#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub window: Window<'a>,
    pub address: u32,
    pub writable: bool,
}

pub(crate) struct Shared<'a> {
    sbuf: Sbuf<'a>,
    sbuf_start: u32,
    /// Each with the number that a stop gives for it.
    mappings: Vec<(Mapping<'a>, u16)>,
    /// For each page of these addresses, as far as they are used, its mapping. That also owns the
    /// empty pages before it, and one after it.
    pages: Vec<u16>,
    room: Range<u64>,
    /// The bytes of a partition that were written in any of them.
    pub sbuf_written: Option<Range<u32>>,
    pub shadow: Option<Shadow>,
    pub allowance: Allowance<'a>,
}

impl<'a> Shared<'a> {
    pub fn new(
        sbuf: Sbuf<'a>,
        is_trn3: bool,
        shadow: Option<Shadow>,
        allowance: Allowance<'a>,
    ) -> Self {
        let (sbuf_start, room) = match is_trn3 {
            true => (map::trn3::SBUF, map::trn3::WINDOWS.into()..1 << 32),
            false => (map::SBUF, map::ARGUMENTS.into()..map::SBUF.into()),
        };
        Shared {
            sbuf,
            sbuf_start,
            mappings: Vec::new(),
            pages: Vec::new(),
            room,
            sbuf_written: None,
            shadow,
            allowance,
        }
    }

    fn first_free(&self) -> u64 {
        self.room.start + ((self.pages.len() as u64) << map::PAGE_BITS)
    }

    /// Where the next tensor may go, with an empty page before it.
    pub fn next_address(&self) -> u32 {
        (self.first_free() + (1 << map::PAGE_BITS)) as u32
    }

    /// In order of address.
    pub fn map(&mut self, mut mapping: Mapping<'a>, argument: u16) -> Result<(), Refusal> {
        let start = u64::from(mapping.address);
        let end = start + mapping.window.bytes.len() as u64;
        let end = end.next_multiple_of(1 << map::PAGE_BITS) + (1 << map::PAGE_BITS);
        if start < self.first_free() || end > self.room.end {
            return Err(Refusal::unsupported(format_args!(
                "arguments that overlap, or pass a core's {} MiB of addresses",
                (self.room.end - self.room.start) >> 20
            )));
        }
        mapping.writable &= matches!(mapping.window.bytes, Bytes::Changing(_));
        let pages = (end - self.room.start) >> map::PAGE_BITS;
        self.pages
            .resize(pages as usize, self.mappings.len() as u16);
        self.mappings.push((mapping, argument));
        Ok(())
    }

    /// Checks and notes an access. Returns the bytes that it falls in, and where.
    #[inline(always)]
    fn reach(
        &mut self,
        address: u32,
        bytes: usize,
        (core, pc): Who,
        write: bool,
    ) -> Result<(Bytes<'a>, usize), Cause> {
        let page = address.wrapping_sub(self.room.start as u32) >> map::PAGE_BITS;
        let page = self.pages.get(page as usize);
        let (window, at) = match page.map(|&mapping| &self.mappings[usize::from(mapping)]) {
            Some(&(ref mapping, argument)) => {
                let offset = address.wrapping_sub(mapping.address);
                if offset as usize + bytes > mapping.window.bytes.len() {
                    return Err(Cause::OutsideArgument {
                        argument,
                        offset: offset as i32,
                    });
                } else if write && !mapping.writable {
                    return Err(Cause::WriteToInput(argument));
                }
                (&mapping.window, offset as usize)
            }
            None if self.sbuf_start == map::SBUF
                && (map::PSUM..map::PSUM_END).contains(&address) =>
            {
                return Err(Cause::Psum(address));
            }
            None => {
                let offset = address.wrapping_sub(self.sbuf_start);
                let column = offset % map::PARTITION_STRIDE;
                let end = column as usize + bytes;
                if offset >= map::PSUM - map::SBUF || end > self.sbuf.partition_bytes as usize {
                    return Err(Cause::Unmapped(address));
                }
                if write {
                    let written = self.sbuf_written.get_or_insert(column..column);
                    *written = written.start.min(column)..written.end.max(end as u32);
                }
                let partition = (offset / map::PARTITION_STRIDE) as usize;
                (
                    &self.sbuf.window,
                    partition * self.sbuf.pitch + column as usize,
                )
            }
        };
        if let Some(shadow) = &mut self.shadow {
            shadow.note(
                window.memory,
                window.start + at,
                bytes,
                Touch { core, pc, write },
            );
        }
        Ok((window.bytes, at))
    }
}
