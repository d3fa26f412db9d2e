//! The memory and the files that only Linux has.
#![allow(unsafe_code, reason = "memory mapping")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use memmap2::{Advice, MmapMut};
use rustix::fs::{AtFlags, CWD, MemfdFlags, OFlags, linkat, memfd_create, open};

/// Asks that `map` be made of huge pages, which saves most of its page faults.
pub fn prefer_huge_pages(map: &MmapMut) -> io::Result<()> {
    map.advise(Advice::HugePage)
}

/// Moves whole pages over others in one step, and leaves their old addresses unmapped.
///
/// # Safety
/// The caller owns both ranges. Nothing refers to `from`, and nothing writes `to` meanwhile.
pub(crate) unsafe fn move_pages(from: *mut u8, to: *mut u8, len: usize) -> io::Result<()> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: as the caller promises.
    match unsafe { libc::mremap(from.cast(), len, len, flags, to) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// An empty file that is on no disk. The name is only for tools that list mappings.
pub(crate) fn file_in_memory(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// A file that vanishes when it is closed, unless it has been given a name.
pub(crate) struct Unnamed {
    pub file: File,
    link: PathBuf,
}

impl Unnamed {
    /// `None` if the folder's file system has no such files, or `/proc` is not mounted.
    pub fn in_folder(folder: &Path) -> Option<Unnamed> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, 0o666.into()).ok()?);
        let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        link.exists().then_some(Unnamed { file, link })
    }

    pub fn name(&self, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, &self.link, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}
