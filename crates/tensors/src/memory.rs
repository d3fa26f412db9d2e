//! Memory mapping: of files to read, and of large buffers.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bytes::Bytes;
use memmap2::{Mmap, MmapMut};

use crate::Error;
use crate::linux::prefer_huge_pages;
use crate::poison::{FirstWriter, HUGE_PAGE, POISON, Poisoned};
use crate::reuse::{REUSED_SIZES, Reused};

/// Below this size, copying costs less than mapping and its page faults. The number is a guess.
const SMALL_FILE: u64 = 64 << 10;
/// The most that a protocol buffer can hold. A pipe may never end, and all of it is kept in memory.
const MAX_PIPED_BYTES: u64 = 2 << 30;

pub const LFS_POINTER: &str =
    "this is a Git LFS pointer, not the file that it stands for; run `git lfs pull`";

/// Whether this is what a clone without Git LFS leaves in place of a large file.
pub fn is_lfs_pointer(file: &[u8]) -> bool {
    file.starts_with(b"version https://git-lfs")
}

fn unless_pointer(path: &Path, file: io::Result<Bytes>) -> Result<Bytes, Error> {
    let file = file.map_err(|error| Error::new(path, error))?;
    if is_lfs_pointer(&file) {
        Err(Error::new(path, LFS_POINTER))
    } else {
        Ok(file)
    }
}

/// As [`map`], but a pipe is read to its end, and `-` is standard input.
pub fn map_or_drain(path: &Path) -> Result<Bytes, Error> {
    if path == Path::new("-") || path == Path::new("/dev/stdin") {
        return unless_pointer(path, drain(io::stdin().lock()));
    }
    if std::fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_fifo()) {
        return unless_pointer(path, File::open(path).and_then(drain));
    }
    map(path)
}

fn drain(pipe: impl Read) -> io::Result<Bytes> {
    let mut content = Vec::new();
    if pipe.take(MAX_PIPED_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_PIPED_BYTES {
        return Err(io::Error::other(
            "a pipe may carry at most 2 GiB; save it to a file first",
        ));
    }
    Ok(content.into())
}

/// A file's content. Only the pages that are used get read.
pub fn map(path: &Path) -> Result<Bytes, Error> {
    let mapped = || {
        let metadata = std::fs::metadata(path)?;
        if !metadata.is_file() {
            // A pipe or a device could block or never end.
            return Err(io::Error::other(if metadata.is_dir() {
                "this is a folder"
            } else {
                "this is not a regular file"
            }));
        }
        if metadata.len() < SMALL_FILE {
            return std::fs::read(path).map(Bytes::from);
        }
        // SAFETY: the mapping is read-only, and we replace files by renaming, never in place. That
        // no other process rewrites an input during a run is a documented condition of use.
        unsafe { Mmap::map(&File::open(path)?) }.map(Bytes::from_owner)
    };
    unless_pointer(path, mapped())
}

/// Writable bytes. Large ones take no memory until they are touched.
pub struct Buffer(Storage);

enum Storage {
    Heap(Vec<u8>),
    Mapped(MmapMut),
    Poisoned(Poisoned),
    Reused(Reused),
}

impl Buffer {
    /// For what a program or its caller may leave unwritten.
    pub fn poisoned(length: usize, first: FirstWriter) -> io::Result<Buffer> {
        if length < HUGE_PAGE {
            return Ok(Buffer(Storage::Heap(vec![POISON; length])));
        }
        Poisoned::for_writer(length, first)
            .map(Storage::Poisoned)
            .map(Buffer)
    }

    /// For what its caller overwrites. One of [`REUSED_SIZES`] may hold what an earlier one did.
    pub fn stale(length: usize) -> io::Result<Buffer> {
        if !REUSED_SIZES.contains(&length) {
            return Buffer::zeroed(length);
        }
        Reused::new(length).map(Storage::Reused).map(Buffer)
    }

    pub fn zeroed(length: usize) -> io::Result<Buffer> {
        if length < HUGE_PAGE {
            return Ok(Buffer(Storage::Heap(vec![0; length])));
        }
        let mapped = MmapMut::map_anon(length)?;
        // Only a hint: without it the buffer is slower and no less right.
        let _ = prefer_huge_pages(&mapped);
        Ok(Buffer(Storage::Mapped(mapped)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Heap(bytes) => bytes,
            Storage::Mapped(bytes) => bytes,
            Storage::Poisoned(area) => area.bytes(),
            Storage::Reused(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Heap(bytes) => bytes,
            Storage::Mapped(bytes) => bytes,
            Storage::Poisoned(area) => area.bytes_mut(),
            Storage::Reused(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Bytes {
        Bytes::from_owner(buffer)
    }
}
