//! Output that appears whole or not at all, and never in place of an input.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::draft::{self, Draft};

thread_local! {
    /// Inside [`together`]: what has been written, and where it is to go.
    static HELD_BACK: RefCell<Option<Vec<(Draft, PathBuf)>>> = const { RefCell::new(None) };
}

/// Where a write to `path` lands, with links followed. Its folder must exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|error| {
        let name = path.file_name().ok_or(error)?;
        let folder = path
            .parent()
            .filter(|folder| folder != &Path::new(""))
            .unwrap_or(Path::new("."));
        if !folder.is_dir() {
            return Err(io::Error::other(format!(
                "the folder {} does not exist; create it first",
                folder.display()
            )));
        }
        Ok(fs::canonicalize(folder)?.join(name))
    })
}

/// Whether both paths lead to one place, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    resolve(a).is_ok_and(|a| resolve(b).is_ok_and(|b| a == b))
}

fn check(path: &Path, inputs: &[&Path]) -> Result<(), Error> {
    resolve(path).map_err(|error| Error::new(path, error))?;
    let is_read_from = |input: &Path| {
        let is_npy = path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("npy"));
        let is_in_folder = || is_npy && input.is_dir() && leads_to(input, path);
        let is_in_checkpoint = || {
            crate::checkpoint_files(input)
                .iter()
                .any(|file| is_same(file, path))
        };
        let is_redirected = || input == Path::new("-") && is_same(Path::new("/dev/stdin"), path);
        is_same(input, path)
            || (path.is_file() && (is_in_folder() || is_in_checkpoint() || is_redirected()))
    };
    match inputs.iter().any(|input| is_read_from(input)) {
        true => Err(Error::new(
            path,
            "this is also an input, which is never overwritten; choose another name",
        )),
        false => Ok(()),
    }
}

/// Whether an entry of `folder` is `file`, or a link to it.
fn leads_to(folder: &Path, file: &Path) -> bool {
    let is_link = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_symlink());
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    resolve(file).is_ok_and(|file| file.parent().is_some_and(|parent| is_same(parent, folder)))
        || entries.any(|entry| is_link(&entry) && is_same(&entry.path(), file))
}

/// Says whether a file could be written at `path` without harming `inputs`.
pub fn check_file(path: &Path, inputs: &[&Path]) -> Result<(), Error> {
    if path.is_dir() {
        return Err(Error::new(path, "this is a folder; name a file"));
    }
    check(path, inputs)
}

/// Says whether a folder could be written at `path` without harming `inputs`.
pub fn check_folder(path: &Path, inputs: &[&Path]) -> Result<(), Error> {
    if path.exists() && !path.is_dir() {
        return Err(Error::new(
            path,
            "this exists and is not a folder; choose another name",
        ));
    }
    check(path, inputs)
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    Error::new(path, format!("cannot write: {error}"))
}

/// What this thread writes during `work` appears only once all of it has succeeded.
pub fn together<E: From<Error>>(work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    let outer = HELD_BACK.replace(Some(Vec::new()));
    let outcome = work();
    let written = HELD_BACK.replace(outer);
    outcome.and_then(|()| Ok(publish(written.unwrap_or_default())?))
}

fn publish(mut moves: Vec<(Draft, PathBuf)>) -> Result<(), Error> {
    HELD_BACK.with_borrow_mut(|held| held.iter_mut().for_each(|held| held.append(&mut moves)));
    draft::finish(&moves).map_err(|(path, error)| cannot_write(path, error))
}

pub fn write_file(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<(), Error> {
    let write_to = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        io::Write::flush(&mut writer)
    };
    let written = || {
        if path.exists() && !path.is_file() {
            // A device or a pipe must be written to, not replaced.
            return write_to(&File::options().write(true).open(path)?).map(|()| Vec::new());
        }
        let path = resolve(path)?;
        Ok(vec![(
            Draft::file(path.parent().unwrap_or(&path), write_to)?,
            path,
        )])
    };
    publish(written().map_err(|error| cannot_write(path, error))?)
}

/// `fill` writes into an empty folder. If `path` exists, those entries then move into it, and its
/// others stay.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
    let written = || {
        let path = resolve(path)?;
        let draft = Draft::folder(
            path.parent().filter(|_| !path.is_dir()).unwrap_or(&path),
            0o777,
        )?;
        fill(draft.path()).map(|()| vec![(draft, path)])
    };
    publish(written().map_err(|error| cannot_write(path, error))?)
}
