//! Memory that nothing has written. It reads as [`POISON`], and costs nothing until it is written.
//!
//! A [`Poisoned`] area is private mappings of one file of poison, end to end, so the system copies
//! each small page at its first write. That is always right, but takes six times as long as filling
//! a huge page. A writer of many bytes therefore first asks [`HugePages`] to put huge pages with
//! the same content in their place.
#![allow(unsafe_code, reason = "memory mapping")]

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use crate::linux::{file_in_memory, move_pages, prefer_huge_pages};

/// Any number of these bytes is a NaN in every float type that has one, and -1 or the largest value
/// of an integer type.
pub const POISON: u8 = 0xff;
pub const HUGE_PAGE: usize = 2 << 20;

/// The file starts small, because writing it is part of every start-up. It grows with the areas
/// that are alive, which keeps their mappings to a few thousand of the 65,530 that Linux allows a
/// process by default.
const FILE_BYTES: Range<usize> = 512 << 10..64 << 20;
const MAPPINGS: usize = 1024;

static AREAS: Mutex<Areas> = Mutex::new(Areas {
    file: None,
    file_bytes: 0,
    bytes: 0,
    by_start: BTreeMap::new(),
});

struct Areas {
    file: Option<File>,
    file_bytes: usize,
    /// Of all that are alive.
    bytes: usize,
    /// Those of a huge page or more.
    by_start: BTreeMap<usize, Arc<Area>>,
}

struct Area {
    addresses: Range<usize>,
    /// For each huge page, whether it has taken the file's place.
    replaced: Box<[Once]>,
    /// Whether nothing has written it, nor can without the next [`HugePages`] of it.
    is_untouched: AtomicBool,
}

fn areas() -> MutexGuard<'static, Areas> {
    AREAS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Areas {
    /// The file, grown to suit `more` bytes.
    fn file_for(&mut self, more: usize) -> io::Result<&File> {
        let wanted = ((self.bytes + more) / MAPPINGS)
            .next_power_of_two()
            .clamp(FILE_BYTES.start, FILE_BYTES.end);
        let file = match self.file.take() {
            Some(file) if self.file_bytes >= wanted => file,
            // A new file, since a forked process may share the old one.
            _ => {
                let mut file = file_in_memory("opentrn-poison")?;
                let block = [POISON; 32 << 10];
                (0..wanted / block.len()).try_for_each(|_| file.write_all(&block))?;
                self.file_bytes = wanted;
                file
            }
        };
        Ok(self.file.insert(file))
    }
}

/// Covers `len` bytes from `start` with private mappings of the file.
///
/// # Safety
/// The caller owns those addresses, and nothing refers to them.
unsafe fn map_end_to_end(
    file: RawFd,
    file_bytes: usize,
    start: *mut u8,
    len: usize,
) -> io::Result<()> {
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
    for at in (0..len).step_by(file_bytes) {
        let bytes = file_bytes.min(len - at);
        // SAFETY: as the caller promises.
        let mapped = unsafe {
            libc::mmap(
                start.add(at).cast(),
                bytes,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                file,
                0,
            )
        };
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Who is the first to write an area.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstWriter {
    /// A run of a program, which provides each page before it writes there. Filling those halves
    /// their cost.
    Program,
    Anyone,
}

/// Writable bytes that start as poison.
pub struct Poisoned {
    /// Owns the addresses, whatever is mapped over them.
    map: MmapRaw,
    offset: usize,
    len: usize,
}

impl Poisoned {
    /// For a program's own memory.
    pub fn new(len: usize) -> io::Result<Poisoned> {
        Poisoned::for_writer(len, FirstWriter::Program)
    }

    pub(crate) fn for_writer(len: usize, first: FirstWriter) -> io::Result<Poisoned> {
        let map = MmapRaw::from(
            MmapOptions::new()
                .len(len.saturating_add(HUGE_PAGE))
                .no_reserve_swap()
                .map_anon()?,
        );
        let offset = map.as_ptr().align_offset(HUGE_PAGE);
        let start = map.as_mut_ptr().wrapping_add(offset);
        let mut areas = areas();
        match areas.file_for(len).map(AsRawFd::as_raw_fd) {
            // SAFETY: the addresses are `map`'s, and nothing refers to them yet.
            Ok(file) => unsafe { map_end_to_end(file, areas.file_bytes, start, len)? },
            // `ulimit -f` holds for a file in memory too.
            // SAFETY: the same.
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => unsafe {
                start.write_bytes(POISON, len)
            },
            Err(error) => return Err(error),
        }
        areas.bytes += len;
        if len >= HUGE_PAGE {
            let addresses = start.expose_provenance()..start.addr() + len;
            let replaced = (0..len / HUGE_PAGE).map(|_| Once::new()).collect();
            let is_untouched = AtomicBool::new(first == FirstWriter::Program);
            areas.by_start.insert(
                addresses.start,
                Arc::new(Area {
                    addresses,
                    replaced,
                    is_untouched,
                }),
            );
        }
        Ok(Poisoned { map, offset, len })
    }

    /// Valid for as long as this lives.
    pub fn as_ptr(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.map.as_mut_ptr().wrapping_add(self.offset),
            self.len,
        )
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, and whoever writes through `as_ptr` answers for that.
        unsafe { &*self.as_ptr() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are mapped, and `self` is borrowed exclusively.
        unsafe { &mut *self.as_ptr() }
    }
}

impl Drop for Poisoned {
    fn drop(&mut self) {
        let mut areas = areas();
        areas.bytes -= self.len;
        areas.by_start.remove(&self.as_ptr().addr());
    }
}

/// The whole huge pages among some bytes of a [`Poisoned`] area that are still the file's.
pub struct HugePages<'a> {
    area: Arc<Area>,
    /// Where the bytes start in the area.
    offset: usize,
    pages: Range<usize>,
    are_untouched: bool,
    bytes: PhantomData<&'a ()>,
}

impl<'a> HugePages<'a> {
    /// Readies all of `bytes` for writing, whatever memory they are.
    pub fn provide_all(bytes: &mut [u8]) {
        // SAFETY: the bytes are borrowed exclusively.
        if let Some(pages) = unsafe { HugePages::of(bytes) } {
            pages.provide(0..bytes.len());
        }
    }

    /// `None` if there are none, as in any other kind of memory.
    ///
    /// # Safety
    /// The bytes are valid for `'a`. While one thread provides a page, another writes it only after
    /// providing it too.
    pub unsafe fn of(bytes: *mut [u8]) -> Option<HugePages<'a>> {
        if bytes.len() < HUGE_PAGE {
            return None;
        }
        let area = areas()
            .by_start
            .range(..=bytes.addr())
            .next_back()?
            .1
            .clone();
        if bytes.addr() + bytes.len() > area.addresses.end {
            return None;
        }
        let offset = bytes.addr() - area.addresses.start;
        let pages = offset.div_ceil(HUGE_PAGE)..(offset + bytes.len()) / HUGE_PAGE;
        let any_left = pages
            .clone()
            .any(|page| !area.replaced[page].is_completed());
        let are_untouched = area.is_untouched.swap(false, Relaxed);
        any_left.then_some(HugePages {
            area,
            offset,
            pages,
            are_untouched,
            bytes: PhantomData,
        })
    }

    fn under(&self, bytes: Range<usize>) -> Range<usize> {
        let first = (self.offset + bytes.start) / HUGE_PAGE;
        first.max(self.pages.start)
            ..(self.offset + bytes.end)
                .div_ceil(HUGE_PAGE)
                .min(self.pages.end)
    }

    pub fn are_provided(&self, bytes: Range<usize>) -> bool {
        self.under(bytes)
            .all(|page| self.area.replaced[page].is_completed())
    }

    /// Readies these bytes for writing, and changes none.
    pub fn provide(&self, bytes: Range<usize>) {
        for page in self.under(bytes) {
            // A page that could not be replaced is slower to write, and no less right.
            self.area.replaced[page].call_once(|| drop(self.replace(page)));
        }
    }

    fn replace(&self, page: usize) -> io::Result<()> {
        let spare = MmapOptions::new()
            .len(2 * HUGE_PAGE)
            .no_reserve_swap()
            .map_anon()?;
        prefer_huge_pages(&spare)?;
        let spare = MmapRaw::from(spare);
        let old = std::ptr::with_exposed_provenance_mut::<u8>(
            self.area.addresses.start + page * HUGE_PAGE,
        );
        let before = spare.as_ptr().align_offset(HUGE_PAGE);
        let new = spare.as_mut_ptr().wrapping_add(before);
        // SAFETY: both pages are mapped, and nothing writes the old one meanwhile. A reader sees
        // either of the two.
        unsafe {
            match self.are_untouched {
                true => new.write_bytes(POISON, HUGE_PAGE),
                false => new.copy_from_nonoverlapping(old, HUGE_PAGE),
            }
            move_pages(new, old, HUGE_PAGE)?;
        }
        // Another thread may be given the addresses that the page has left, so only those around
        // them are unmapped.
        let spare = std::mem::ManuallyDrop::new(spare);
        // SAFETY: both ranges are still `spare`'s. An empty one is refused, to no effect.
        unsafe {
            libc::munmap(spare.as_mut_ptr().cast(), before);
            libc::munmap(new.add(HUGE_PAGE).cast(), HUGE_PAGE - before);
        }
        Ok(())
    }
}
