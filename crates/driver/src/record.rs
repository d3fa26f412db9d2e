//! The shared folder, and one process's record in it. `docs/formats.md` gives the layout.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::system::{self, Words};
use crate::{Counter, Counters, Error, Machine, linux};

const VERSION: u32 = 1;
const ENDING: &str = "process";
pub(crate) const HEADER_BYTES: usize = 4096;
pub(crate) const CORE_BYTES: usize = Counter::PER_CORE * size_of::<u64>();
/// A guess, far above the record of the largest instance.
const MAX_RECORD_BYTES: u64 = 1 << 20;
/// Keeps an owner within the header. The number is a guess.
const MAX_COMMAND_LETTERS: usize = 200;

/// Who has which cores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owner {
    version: u32,
    pub pid: u32,
    pub command: String,
    pub machine: Option<String>,
    pub instance: String,
    pub lnc: usize,
    /// Logical cores, as the machine numbers them.
    pub cores: Range<usize>,
}

impl Owner {
    pub(crate) fn this_process(machine: &Machine, cores: Range<usize>) -> Owner {
        let command = linux::command_line();
        let command = String::from_utf8_lossy(&command).replace(char::is_control, " ");
        Owner {
            version: VERSION,
            pid: std::process::id(),
            command: command.trim().chars().take(MAX_COMMAND_LETTERS).collect(),
            machine: machine.name.clone(),
            instance: machine.instance.name(),
            lnc: machine.lnc,
            cores,
        }
    }
}

/// A living process, at one moment.
#[derive(Clone, Debug)]
pub struct Process {
    pub owner: Owner,
    /// One for each of its cores.
    pub counters: Vec<Counters>,
}

pub(crate) fn trouble(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::System(format!(
            "{}: {cause}; OPENTRN_STATE_DIR chooses another folder",
            path.display()
        ))
    }
}

/// The folder that one user's processes share.
#[derive(Clone, Debug)]
pub struct StateFolder {
    /// In place of the user's own under `/dev/shm` or `/tmp`.
    pub chosen: Option<PathBuf>,
}

impl StateFolder {
    /// Makes the folder if there is none.
    pub(crate) fn open(&self) -> Result<PathBuf, Error> {
        if let Some(path) = &self.chosen {
            let path = std::path::absolute(path).map_err(trouble(path))?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .map_err(trouble(&path))?;
            return Ok(path);
        }
        let parent = if Path::new(linux::SHARED_MEMORY).is_dir() {
            linux::SHARED_MEMORY
        } else {
            "/tmp"
        };
        let path = PathBuf::from(format!("{parent}/opentrn-{}", system::user()));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let found = made
            .and_then(|()| fs::symlink_metadata(&path))
            .map_err(trouble(&path))?;
        // Anybody could have made it first.
        if !found.is_dir() || found.uid() != system::user() || found.mode() & 0o022 != 0 {
            return Err(trouble(&path)(io::Error::other(
                "this is not a folder that only you can write",
            )));
        }
        Ok(path)
    }
}

/// This user's other processes that have cores, by machine and core. Clears away the records of
/// dead ones.
pub fn processes(folder: &StateFolder) -> Result<Vec<Process>, Error> {
    let folder = folder.open()?;
    let entries = fs::read_dir(&folder).map_err(trouble(&folder))?;
    let files = entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let records = files
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == ENDING));
    let mut found: Vec<_> = records.filter_map(|path| read(&path)).collect();
    found
        .sort_by_key(|Process { owner, .. }| (owner.machine.clone(), owner.cores.start, owner.pid));
    Ok(found)
}

fn read(path: &Path) -> Option<Process> {
    let file = File::open(path).ok()?;
    let mut bytes = Vec::new();
    (&file)
        .take(MAX_RECORD_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    let (header, counters) = bytes.split_at_checked(HEADER_BYTES)?;
    let owner = serde_json::from_slice::<Owner>(header)
        .ok()
        .filter(|owner| owner.version == VERSION)?;
    if !system::is_held_by_another(&file).ok()? {
        let _ = fs::remove_file(path);
        return None;
    }
    let core = |bytes: &[u8]| {
        Counters(std::array::from_fn(|n| {
            u64::from_ne_bytes(bytes.as_chunks().0[n])
        }))
    };
    Some(Process {
        owner,
        counters: counters.chunks_exact(CORE_BYTES).map(core).collect(),
    })
}

/// This process's record, which goes when dropped.
pub(crate) struct Record {
    path: PathBuf,
    _locked: File,
}

impl Record {
    pub fn publish(folder: &StateFolder, owner: &Owner) -> Result<(Record, Words), Error> {
        let path = folder
            .open()?
            .join(format!("{}-{}.{ENDING}", owner.pid, crate::now_ns()));
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)
            .map_err(trouble(&path))?;
        let record = Record {
            path,
            _locked: file,
        };
        // Locked before it has a header, without which readers leave it alone.
        let fill = |mut file: &File| {
            system::hold(file)?;
            let mut bytes = serde_json::to_vec(owner)?;
            bytes.resize(HEADER_BYTES, b' ');
            // Written, not just sized: a full disk must fail here, and not as a signal later.
            bytes.resize(HEADER_BYTES + owner.cores.len() * CORE_BYTES, 0);
            file.write_all(&bytes)?;
            Words::of_file(file)
        };
        let words = fill(&record._locked).map_err(trouble(&record.path))?;
        Ok((record, words))
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
