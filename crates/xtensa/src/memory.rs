//! Loads and stores: a core's private memory, and the SBUF and HBM that all cores share.

use std::cell::Cell;
use std::ops::Range;

use crate::trace::{Shadow, Touch};
use crate::{Cause, map};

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
    pub(crate) fn len(self) -> usize {
        match self {
            Bytes::Constant(bytes) => bytes.len(),
            Bytes::Changing(cells) => cells.len(),
        }
    }
}

/// The core and the address of its instruction.
type Who = (u8, u32);

fn widen<const N: usize>(bytes: &[u8; N]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|n| if n < N { bytes[n] } else { 0 }))
}

pub(crate) struct Private {
    bytes: Box<[u8; map::PRIVATE_BYTES as usize]>,
    /// As offsets in `bytes`.
    code: Range<u32>,
    pub data_ram: Vec<u8>,
    pub console: Vec<u8>,
}

impl Private {
    /// `contents` go at their addresses, which must be private ones.
    pub fn new<'a>(contents: impl Iterator<Item = (u32, &'a [u8])>, code: Range<u32>) -> Private {
        let zeros = vec![0; map::PRIVATE_BYTES as usize].into_boxed_slice();
        let mut bytes: Box<[u8; map::PRIVATE_BYTES as usize]> =
            zeros.try_into().expect("the size is right");
        for (address, data) in contents {
            bytes[(address - map::PRIVATE) as usize..][..data.len()].copy_from_slice(data);
        }
        let code = code.start - map::PRIVATE..code.end - map::PRIVATE;
        Private {
            bytes,
            code,
            data_ram: vec![0; map::DATA_RAM_BYTES as usize],
            console: Vec::new(),
        }
    }

    pub fn holds(address: u32) -> bool {
        Self::offset::<1>(address).is_some()
    }

    /// One test covers both the range and the alignment.
    #[inline(always)]
    fn offset<const N: usize>(address: u32) -> Option<usize> {
        let varying = map::PRIVATE_BYTES - N as u32;
        (address & !varying == map::PRIVATE).then_some((address & varying) as usize)
    }

    #[inline(always)]
    pub fn load<const N: usize>(
        &self,
        address: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<u32, Cause> {
        match Self::offset::<N>(address).and_then(|offset| self.bytes[offset..].first_chunk::<N>())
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
        match Self::offset::<N>(address) {
            Some(offset) if self.code.contains(&(offset as u32)) => {
                Err(Cause::WriteToCode(address))
            }
            Some(offset) => {
                self.bytes[offset..offset + N].copy_from_slice(&value.to_le_bytes()[..N]);
                Ok(())
            }
            None => self.store_far::<N>(address, value, shared, who),
        }
    }

    #[inline(never)]
    fn load_far<const N: usize>(
        &self,
        address: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<u32, Cause> {
        if !address.is_multiple_of(N as u32) {
            return Err(Cause::Unaligned(address));
        }
        let near = self
            .data_ram
            .get(address.wrapping_sub(map::DATA_RAM) as usize..);
        if let Some(bytes) = near.and_then(<[u8]>::first_chunk::<N>) {
            return Ok(widen(bytes));
        }
        let (bytes, at) = shared.reach::<N>(address, who, false)?;
        Ok(widen::<N>(&match bytes {
            Bytes::Constant(bytes) => std::array::from_fn(|n| bytes[at..at + N][n]),
            Bytes::Changing(cells) => std::array::from_fn(|n| cells[at..at + N][n].get()),
        }))
    }

    #[inline(never)]
    fn store_far<const N: usize>(
        &mut self,
        address: u32,
        value: u32,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        let value = &value.to_le_bytes()[..N];
        if !address.is_multiple_of(N as u32) {
            return Err(Cause::Unaligned(address));
        }
        let near = self
            .data_ram
            .get_mut(address.wrapping_sub(map::DATA_RAM) as usize..);
        if let Some(bytes) = near.and_then(<[u8]>::first_chunk_mut::<N>) {
            bytes.copy_from_slice(value);
        } else if address == map::CONSOLE {
            // One byte past the limit is kept, to show that there was more.
            self.console
                .extend((self.console.len() <= map::CONSOLE_BYTES).then_some(value[0]));
        } else if let (Bytes::Changing(cells), at) = shared.reach::<N>(address, who, true)? {
            cells[at..at + N]
                .iter()
                .zip(value)
                .for_each(|(cell, &byte)| cell.set(byte));
        }
        Ok(())
    }
}

/// An argument in HBM.
#[derive(Clone, Copy)]
struct Mapping<'a> {
    window: Window<'a>,
    address: u32,
    argument: u16,
    writable: bool,
}

pub(crate) struct Shared<'a> {
    sbuf: Sbuf<'a>,
    mappings: Vec<Mapping<'a>>,
    /// For each page from [`map::ARGUMENTS`] on, its mapping. An argument also owns an empty page
    /// on either side.
    pages: Vec<u16>,
    /// The bytes of a partition that were written in any of them.
    pub sbuf_written: Option<Range<u32>>,
    pub shadow: Option<Shadow>,
}

impl<'a> Shared<'a> {
    pub fn new(sbuf: Sbuf<'a>, shadow: Option<Shadow>) -> Self {
        Shared {
            sbuf,
            mappings: Vec::new(),
            pages: Vec::new(),
            sbuf_written: None,
            shadow,
        }
    }

    /// Returns the address that the window gets, if there is room.
    pub fn map(&mut self, window: Window<'a>, argument: u16, writable: bool) -> Option<u32> {
        let first = self.pages.len();
        let pages = window.bytes.len().div_ceil(1 << map::PAGE_BITS) + 2;
        if first + pages > ((map::SBUF - map::ARGUMENTS) >> map::PAGE_BITS) as usize {
            return None;
        }
        let address = map::ARGUMENTS + ((first as u32 + 1) << map::PAGE_BITS);
        let writable = writable && matches!(window.bytes, Bytes::Changing(_));
        self.pages.resize(first + pages, self.mappings.len() as u16);
        self.mappings.push(Mapping {
            window,
            address,
            argument,
            writable,
        });
        Some(address)
    }

    /// Checks and notes an access. Returns the bytes that it falls in, and where.
    #[inline(always)]
    fn reach<const N: usize>(
        &mut self,
        address: u32,
        (core, pc): Who,
        write: bool,
    ) -> Result<(Bytes<'a>, usize), Cause> {
        let page = self
            .pages
            .get((address.wrapping_sub(map::ARGUMENTS) >> map::PAGE_BITS) as usize);
        let (window, at) = match page.map(|&mapping| &self.mappings[usize::from(mapping)]) {
            Some(&Mapping {
                ref window,
                address: start,
                argument,
                writable,
            }) => {
                let offset = address.wrapping_sub(start);
                if offset as usize + N > window.bytes.len() {
                    return Err(Cause::OutsideArgument {
                        argument,
                        offset: offset as i32,
                    });
                } else if write && !writable {
                    return Err(Cause::WriteToInput(argument));
                }
                (window, offset as usize)
            }
            None if (map::PSUM..map::PSUM_END).contains(&address) => {
                return Err(Cause::Psum(address));
            }
            None => {
                let partition = address.wrapping_sub(map::SBUF) / map::PARTITION_STRIDE;
                let column = address % map::PARTITION_STRIDE;
                let inside = |sbuf: &&Sbuf| {
                    (map::SBUF..map::PSUM).contains(&address) && column < sbuf.partition_bytes
                };
                let sbuf = Some(&self.sbuf)
                    .filter(inside)
                    .ok_or(Cause::Unmapped(address))?;
                if write {
                    let written = self.sbuf_written.get_or_insert(column..column);
                    *written = written.start.min(column)..written.end.max(column + N as u32);
                }
                (
                    &sbuf.window,
                    partition as usize * sbuf.pitch + column as usize,
                )
            }
        };
        if let Some(shadow) = &mut self.shadow {
            shadow.note(
                window.memory,
                window.start + at,
                N,
                Touch { core, pc, write },
            );
        }
        Ok((window.bytes, at))
    }
}
