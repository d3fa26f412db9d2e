//! A secret that only one user's processes on this host can read, by which the ranks of a job know
//! one another.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::record::trouble;
use crate::{Error, StateFolder, system};

/// The first process that asks makes it.
pub fn user_key(folder: &StateFolder) -> Result<[u8; 32], Error> {
    let folder = folder.open()?;
    let path = folder.join(format!("job-key-{}", system::user()));
    let key = match read(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            make(&folder, &path).and_then(|()| read(&path))
        }
        found => found,
    };
    key.map_err(trouble(&path))
}

fn read(path: &Path) -> io::Result<[u8; 32]> {
    // Opening a pipe would wait for its writer.
    let mut file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    let found = file.metadata()?;
    let mut key = [0; 32];
    if found.uid() != system::user() || found.mode() & 0o077 != 0 || found.len() != key.len() as u64
    {
        return Err(io::Error::other(
            "this is not a key that only you can read; delete it",
        ));
    }
    file.read_exact(&mut key).map(|()| key)
}

/// The key appears whole. Of several processes that make one at once, the first wins.
fn make(folder: &Path, path: &Path) -> io::Result<()> {
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(io::Error::other)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&key)?;
    match draft.persist_noclobber(path) {
        Err(refused) if refused.error.kind() != io::ErrorKind::AlreadyExists => Err(refused.error),
        _ => Ok(()),
    }
}
