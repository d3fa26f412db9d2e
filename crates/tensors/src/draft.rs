//! Hidden files and folders that go again, unless they are finished. A process that is interrupted
//! removes them all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::linux::Unnamed;

/// Whoever makes, finishes or removes a draft holds this lock.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Draft(PathBuf);

impl Draft {
    fn new<T>(parent: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(Draft, T)> {
        let mut drafts = drafts();
        let made = tempfile::Builder::new()
            .prefix(".opentrn-")
            .disable_cleanup(true)
            .make_in(parent, make)?;
        let (made, path) = made.into_parts();
        drafts.push(path.to_owned());
        Ok((Draft(path.to_owned()), made))
    }

    /// The umask applies to `mode`.
    pub fn folder(parent: &Path, mode: u32) -> io::Result<Draft> {
        let mut builder = fs::DirBuilder::new();
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, mode);
        Draft::new(parent, |path| builder.create(path)).map(|(draft, ())| draft)
    }

    pub(crate) fn file(
        parent: &Path,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Draft> {
        // A file with no name goes even if the process is killed, or is another's, whose signals we
        // leave alone.
        if let Some(unnamed) = Unnamed::in_folder(parent) {
            fill(&unnamed.file)?;
            return Draft::new(parent, |path| unnamed.name(path)).map(|(draft, ())| draft);
        }
        let (draft, file) = Draft::new(parent, |path| File::create_new(path))?;
        fill(&file).map(|()| draft)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Into a folder that exists, only the entries move.
    fn move_to(&self, place: &Path) -> io::Result<()> {
        if !place.is_dir() {
            return fs::rename(&self.0, place);
        }
        fs::read_dir(&self.0)?.try_for_each(|entry| {
            let entry = entry?;
            fs::rename(entry.path(), place.join(entry.file_name()))
        })
    }
}

/// Moves each draft to its place, with no interruption between them.
pub(crate) fn finish(moves: &[(Draft, PathBuf)]) -> Result<(), (&Path, io::Error)> {
    let _drafts = drafts();
    moves.iter().try_for_each(|(draft, place)| {
        draft
            .move_to(place)
            .map_err(|error| (place.as_path(), error))
    })
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

impl Drop for Draft {
    fn drop(&mut self) {
        let mut drafts = drafts();
        remove(&self.0);
        drafts.retain(|path| *path != self.0);
    }
}

/// Removes every draft and calls `exit`. Until that returns, no draft is made or finished.
pub fn abandon_all(exit: impl FnOnce()) {
    let drafts = drafts();
    for path in drafts.iter() {
        // Under another name, a folder gets no more files.
        let aside = path.with_added_extension("abandoned");
        remove(if fs::rename(path, &aside).is_ok() {
            &aside
        } else {
            path
        });
    }
    exit();
}
