//! Bytes that several handles may read and write, as they could a slice of `Cell`s.
//!
//! Three rules make that sound.
//!
//! 1. Every access is checked against its region's bounds.
//! 2. A [`Region`] is neither `Send` nor `Sync`. It reaches another thread only inside a [`Sent`],
//!    whose maker promises that the threads' footprints are apart. That promise is the one thing
//!    that the types do not check, and any new way to run in parallel has to make it.
//! 3. A slice is lent only to a closure that is `Send`, which by rule 2 holds no region. So nothing
//!    else reaches the bytes while the slice lives. A region borrows from one run, so it cannot
//!    wait in a thread-local either. A closure that needs two slices gets both at once, after a
//!    check that they are apart.
//!
//! Rules 2 and 3 cost nothing at run time.

#![allow(unsafe_code, reason = "mapped memory that several threads write")]

use std::io;
use std::marker::PhantomData;

use memmap2::{MmapOptions, MmapRaw};
use opentrn_num::Element;
use opentrn_num::simd::Grid;
use opentrn_tensors::linux::prefer_huge_pages;
use opentrn_tensors::poison::{HUGE_PAGE, HugePages, Poisoned};

/// Memory of which only the touched pages cost anything.
pub(crate) enum Storage {
    /// What a program can read.
    Poisoned(Poisoned),
    /// The emulator's own.
    Zeroed {
        map: MmapRaw,
        start: usize,
        len: usize,
    },
}

impl Storage {
    /// `dense` says that most of it will be used, so that huge pages pay.
    pub fn zeroed(len: usize, dense: bool) -> io::Result<Storage> {
        let map = MmapOptions::new()
            .len(len + HUGE_PAGE)
            .no_reserve_swap()
            .map_anon()?;
        if dense {
            // Only a hint: without it the run is slower and no less right.
            let _ = prefer_huge_pages(&map);
        }
        let start = if dense {
            map.as_ptr().align_offset(HUGE_PAGE)
        } else {
            0
        };
        Ok(Storage::Zeroed {
            map: map.into(),
            start,
            len,
        })
    }

    pub fn region(&self) -> Region<'_> {
        let (start, len) = match self {
            Storage::Poisoned(area) => (area.as_ptr().cast(), area.as_ptr().len()),
            Storage::Zeroed { map, start, len } => (map.as_mut_ptr().wrapping_add(*start), *len),
        };
        Region {
            start,
            len,
            writable: true,
            owner: PhantomData,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    start: *mut u8,
    len: usize,
    writable: bool,
    owner: PhantomData<&'a [u8]>,
}

/// Regions on their way to other threads.
#[derive(Clone, Copy)]
pub(crate) struct Sent<T>(T);

// SAFETY: the promise of `Sent::new`.
unsafe impl<T> Send for Sent<T> {}
// SAFETY: the promise of `Sent::new`.
unsafe impl<T> Sync for Sent<T> {}

impl<T> Sent<T> {
    /// # Safety
    /// But for its regions, `value` is `Send` and `Sync`. While a thread uses what [`Sent::open`]
    /// gave it, no other thread touches a byte that it writes or writes a byte that it reads. No
    /// closure that a region lends a slice to opens it.
    pub unsafe fn new(value: T) -> Sent<T> {
        Sent(value)
    }

    pub fn open(&self) -> &T {
        &self.0
    }
}

impl<'a> Region<'a> {
    /// The processor finds the rest of a run by itself, but not the next one, and a short run is
    /// over long before that arrives. Memory takes about as long to answer as this many take.
    pub const RUNS_AHEAD: usize = 4;
    pub const PREFETCHED_BYTES: usize = 512;

    pub fn shared(bytes: &'a [u8]) -> Region<'a> {
        Region {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            writable: false,
            owner: PhantomData,
        }
    }

    pub fn exclusive(bytes: &'a mut [u8]) -> Region<'a> {
        Region {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            writable: true,
            owner: PhantomData,
        }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_writable(self) -> bool {
        self.writable
    }

    /// Whether they have a byte in common.
    pub fn overlaps(self, other: Region) -> bool {
        self.start.addr() < other.start.addr() + other.len
            && other.start.addr() < self.start.addr() + self.len
    }

    #[inline(always)]
    pub fn part(self, at: usize, len: usize) -> Region<'a> {
        Region {
            start: self.checked(at, 0, 1, len),
            len,
            ..self
        }
    }

    /// The address of the first of `count` runs, all of which are checked.
    #[inline(always)]
    fn checked(self, at: usize, step: isize, count: usize, run: usize) -> *mut u8 {
        let last = at as i128 + step as i128 * (count as i128 - 1);
        assert!(
            last >= 0 && last.max(at as i128) + run as i128 <= self.len as i128,
            "an access was not checked"
        );
        self.start.wrapping_add(at)
    }

    /// Hints that these bytes, which need not be in bounds, come next.
    #[inline(always)]
    pub fn prefetch(self, at: usize, len: usize) {
        opentrn_num::simd::prefetch_bytes(self.start.wrapping_add(at), len);
    }

    /// The pages that are slow to write until they are provided.
    ///
    /// # Safety
    /// While another thread may provide some, every write first provides its own.
    pub unsafe fn huge_pages(self) -> Option<HugePages<'a>> {
        let bytes = std::ptr::slice_from_raw_parts_mut(self.start, self.len);
        // SAFETY: the bytes live for `'a`, and the rest is the caller's promise.
        self.writable
            .then(|| unsafe { HugePages::of(bytes) })
            .flatten()
    }

    #[inline(always)]
    pub fn read<R>(self, at: usize, len: usize, reader: impl FnOnce(&[u8]) -> R + Send) -> R {
        // SAFETY: in bounds. By rules 2 and 3, nothing writes the bytes meanwhile.
        reader(unsafe { std::slice::from_raw_parts(self.checked(at, 0, 1, len), len) })
    }

    #[inline(always)]
    pub fn write<R>(self, at: usize, len: usize, writer: impl FnOnce(&mut [u8]) -> R + Send) -> R {
        assert!(self.writable);
        // SAFETY: in bounds and writable. By rules 2 and 3, nothing else touches the bytes.
        writer(unsafe { std::slice::from_raw_parts_mut(self.checked(at, 0, 1, len), len) })
    }

    /// Lends all of this region and all of `target`, which must be apart.
    #[inline(always)]
    pub fn read_and_write<R>(
        self,
        target: Region,
        user: impl FnOnce(&[u8], &mut [u8]) -> R + Send,
    ) -> R {
        assert!(!self.overlaps(target), "a source overlaps its target");
        // SAFETY: as in `read`, and the one write that goes on meanwhile is elsewhere.
        let source = unsafe { std::slice::from_raw_parts(self.start, self.len) };
        target.write(0, target.len, |sink| user(source, sink))
    }

    /// `shape` is the rows, and the elements in each. A grid keeps the three rules, since it is no
    /// more `Send` or `Sync` than a region.
    #[inline(always)]
    pub fn grid(self, at: usize, pitch: usize, shape: [usize; 2], element: Element) -> Grid<'a> {
        let [rows, width] = shape;
        let start = self.checked(at, pitch as isize, rows, width * element.bytes());
        // SAFETY: in bounds. By rules 2 and 3, nothing else touches the bytes while a kernel runs.
        unsafe { Grid::new(start, pitch, shape, element, self.writable) }
    }

    /// For the GPSIMD cores. Cells keep the three rules, since they are no more `Sync` than a
    /// region.
    pub fn lend(self, at: usize, len: usize) -> opentrn_xtensa::Bytes<'a> {
        let start = self.checked(at, 0, 1, len);
        // SAFETY: in bounds. Nothing ever writes a shared region, and a writable one is lent only
        // as cells.
        unsafe {
            match self.writable {
                true => {
                    opentrn_xtensa::Bytes::Changing(std::slice::from_raw_parts(start.cast(), len))
                }
                false => opentrn_xtensa::Bytes::Constant(std::slice::from_raw_parts(start, len)),
            }
        }
    }

    /// Copies `count` runs of `run` bytes, in order. Each side is a first position and a step.
    #[inline]
    pub fn copy_runs(
        self,
        from: (usize, isize),
        target: Region,
        to: (usize, isize),
        count: usize,
        run: usize,
    ) {
        assert!(target.writable && count > 0);
        let source = self.checked(from.0, from.1, count, run);
        let sink = target.checked(to.0, to.1, count, run);
        // SAFETY: every run of both sides was just checked.
        unsafe {
            match run {
                1 => copy_elements::<u8>(source, from.1, sink, to.1, count),
                2 => copy_elements::<u16>(source, from.1, sink, to.1, count),
                4 => copy_elements::<u32>(source, from.1, sink, to.1, count),
                8 => copy_elements::<u64>(source, from.1, sink, to.1, count),
                16 => copy_elements::<[u8; 16]>(source, from.1, sink, to.1, count),
                32 => copy_elements::<[u8; 32]>(source, from.1, sink, to.1, count),
                _ => (0..count as isize).for_each(|n| {
                    let ahead = n + Self::RUNS_AHEAD as isize;
                    if ahead < count as isize {
                        let bytes = run.min(Self::PREFETCHED_BYTES);
                        self.prefetch(from.0.wrapping_add_signed(ahead * from.1), bytes);
                        target.prefetch(to.0.wrapping_add_signed(ahead * to.1), bytes);
                    }
                    source
                        .offset(n * from.1)
                        .copy_to(sink.offset(n * to.1), run)
                }),
            }
        }
    }
}

/// # Safety
/// Every element of both sides is in bounds.
unsafe fn copy_elements<T: Copy>(
    source: *const u8,
    from_step: isize,
    sink: *mut u8,
    to_step: isize,
    count: usize,
) {
    // SAFETY: the caller's promise.
    let read =
        |n: isize, step: isize| unsafe { source.offset(n * step).cast::<T>().read_unaligned() };
    // SAFETY: the caller's promise.
    let write = |n: isize, step: isize, value: T| unsafe {
        sink.offset(n * step).cast::<T>().write_unaligned(value)
    };
    let size = size_of::<T>() as isize;
    let all = 0..count as isize;
    // The common steps are spelled as constants so that their loops vectorise.
    if to_step == size && from_step == 0 {
        let value = read(0, 0);
        all.for_each(|n| write(n, size, value));
    } else if to_step == size && from_step == 2 * size {
        all.for_each(|n| write(n, size, read(n, 2 * size)));
    } else if to_step == size && from_step == -size {
        all.for_each(|n| write(n, size, read(n, -size)));
    } else {
        all.for_each(|n| write(n, to_step, read(n, from_step)));
    }
}

/// Rule 2, as a check that fails the build: were a region `Send` or `Sync`, two of these
/// implementations would apply to it, and the compiler could not choose.
const _: () = {
    trait Ambiguous<Marker> {
        fn check() {}
    }
    impl<T> Ambiguous<()> for T {}
    impl<T: Send> Ambiguous<u8> for T {}
    impl<T: Sync> Ambiguous<u16> for T {}
    let _ = <Region<'static> as Ambiguous<_>>::check;
};
