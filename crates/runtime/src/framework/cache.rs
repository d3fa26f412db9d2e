//! NEFFs on disk, by a digest of all that they were compiled from.
//!
//! An entry appears by a rename and carries a checksum, so writers need no lock, and a reader takes
//! a missing or damaged entry alike as a miss. NEFFs hold users' constants and are run as they are
//! found, so the folder is its user's alone, to read and to write. A cache that cannot be used is
//! no error.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use opentrn_tensors::atomic;
use sha2::{Digest, Sha256};

use super::process::{this_library, user};
use crate::Model;
use crate::settings::Settings;

const FORMAT: &str = "neff-1";
/// Some thousands of a language model's graphs, and a small part of any disk.
const MOST_BYTES: u64 = 2 << 30;
/// A draft that is older was left by a process that was killed.
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);
/// A NEFF as it is, which has a checksum of its own.
const NEFF: &str = "neff";
/// Anything else, after its SHA-256.
const BYTES: &str = "bytes";

/// Tells this compiler from every other. The version alone would miss a rebuild.
static BUILD: LazyLock<Option<String>> = LazyLock::new(|| {
    let library = this_library()?.metadata().ok()?;
    let version = env!("CARGO_PKG_VERSION");
    let written = library.modified().ok()?;
    Some(format!("{version} {} {written:?}", library.len()))
});

/// Of the parts and of where each ends, in hexadecimal.
pub(super) fn digest(parts: &[&[u8]]) -> String {
    let mut digest = Sha256::new();
    for part in parts {
        digest.update((part.len() as u64).to_le_bytes());
        digest.update(part);
    }
    format!("{:x}", digest.finalize())
}

pub struct Cache {
    /// `None` if the cache is off.
    root: Option<PathBuf>,
}

impl Cache {
    pub fn of(settings: &Settings) -> Cache {
        Cache {
            root: settings.cache.clone().filter(|_| BUILD.is_some()),
        }
    }

    /// The key of what this build makes of these parts.
    pub fn key(parts: &[&[u8]]) -> String {
        let build = BUILD.as_deref().unwrap_or_default().as_bytes();
        digest(&[&[build], parts].concat())
    }

    pub fn find_neff(&self, key: &str) -> Option<(Vec<u8>, Model)> {
        let neff = self.read(key, NEFF)?;
        let model = Model::from_bytes(&neff).ok()?;
        Some((neff, model))
    }

    pub fn store_neff(&self, key: &str, neff: &[u8]) {
        self.write(key, NEFF, &[neff]);
    }

    pub fn find_bytes(&self, key: &str) -> Option<Vec<u8>> {
        let entry = self.read(key, BYTES)?;
        let (checksum, content) = entry.split_at_checked(Sha256::output_size())?;
        (*Sha256::digest(content) == *checksum).then(|| content.to_vec())
    }

    pub fn store_bytes(&self, key: &str, content: &[u8]) {
        self.write(key, BYTES, &[&Sha256::digest(content), content]);
    }

    /// `None` if it does not exist, or is another user's.
    fn folder(&self) -> Option<PathBuf> {
        let folder = self.root.as_ref()?.join(FORMAT);
        let about = folder.metadata().ok()?;
        let link = folder.symlink_metadata().ok()?;
        if about.uid() != user() || link.uid() != user() {
            return None;
        }
        if about.mode() & 0o077 != 0 {
            fs::set_permissions(&folder, Permissions::from_mode(0o700)).ok()?;
        }
        Some(folder)
    }

    fn read(&self, key: &str, ending: &str) -> Option<Vec<u8>> {
        // Another user may have left a file, a link or a pipe while the folder was open to them.
        let mut file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.folder()?.join(key).with_extension(ending))
            .ok()?;
        file.metadata()
            .ok()
            .filter(|about| about.is_file() && about.uid() == user())?;
        let mut content = Vec::new();
        file.read_to_end(&mut content).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(content)
    }

    fn write(&self, key: &str, ending: &str, parts: &[&[u8]]) -> Option<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.root.as_ref()?.join(FORMAT))
            .ok()?;
        let folder = self.folder()?;
        let path = folder.join(key).with_extension(ending);
        // A write would go through a link or into a pipe.
        if path.symlink_metadata().is_ok_and(|about| !about.is_file()) {
            fs::remove_file(&path).ok()?;
        }
        atomic::write_file(&path, |file| {
            let private = Permissions::from_mode(0o600);
            file.get_ref().set_permissions(private)?;
            parts.iter().try_for_each(|part| file.write_all(part))
        })
        .ok()?;
        // Listing the folder is slow, so only large entries and one small one in 16 do it.
        let is_large = parts.iter().any(|part| part.len() as u64 > MOST_BYTES >> 8);
        if is_large || key.starts_with('0') {
            trim(&folder).ok()?;
        }
        Some(())
    }
}

/// The entries that were used longest ago go first. Others may be trimming too.
fn trim(folder: &Path) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let Ok(about) = entry.metadata() else {
            continue;
        };
        let used = about.modified()?;
        if !entry.file_name().to_string_lossy().starts_with(".opentrn-") {
            entries.push((used, about.len(), entry.path()));
        } else if used.elapsed().is_ok_and(|age| age > DRAFT_LIFETIME) {
            let _ = fs::remove_file(entry.path());
        }
    }
    entries.sort_unstable();
    let mut total = 0;
    for (_, bytes, path) in entries.iter().rev() {
        total += bytes;
        if total > MOST_BYTES {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
