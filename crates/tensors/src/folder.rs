//! A folder with an `.npy` file for each tensor.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use crate::{Error, Stored, View, atomic, map, npy, shards};

/// `name` as one harmless file name: what a file system would interpret or refuse becomes `%XX`.
pub fn file_name(name: &str) -> String {
    let mut escaped = String::new();
    for (at, letter) in name.char_indices() {
        if letter.is_ascii_control() || "%/\\:*?\"<>|".contains(letter) || (at, letter) == (0, '.')
        {
            escaped += &format!("%{:02X}", letter as u32);
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

pub fn member_name(tensor: &str) -> String {
    file_name(tensor) + ".npy"
}

/// Undoes [`member_name`].
pub fn tensor_name(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let mut parts = stem.split('%');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = part.get(..2).filter(|digits| !digits.starts_with('+'));
        match digits
            .and_then(|digits| u8::from_str_radix(digits, 16).ok())
            .filter(u8::is_ascii)
        {
            Some(byte) => name.extend([char::from(byte)].into_iter().chain(part[2..].chars())),
            None => name.extend(['%'].into_iter().chain(part.chars())),
        }
    }
    name
}

/// In order of name. Hidden files are left out, such as the `._x.npy` that macOS leaves beside
/// `x.npy`.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = std::fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|error| Error::new(folder, error))?;
    paths.retain(|path| {
        !path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    });
    paths.sort();
    Ok(paths)
}

/// `ending` is in lower case, and matches either case.
pub fn has_ending(path: &Path, ending: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().to_lowercase().ends_with(ending))
}

pub fn files_ending(folder: &Path, ending: &str) -> Result<Vec<PathBuf>, Error> {
    Ok(entries(folder)?
        .into_iter()
        .filter(|path| has_ending(path, ending))
        .collect())
}

/// The `.npy` files, and those tensors of a sharded checkpoint that have none.
pub fn open(folder: &Path) -> Result<Vec<Stored>, Error> {
    let stored = |path: &PathBuf| {
        Ok(Stored::npy(tensor_name(path), map(path)?).in_file(&path.as_path().into()))
    };
    let mut tensors = files_ending(folder, ".npy")?
        .iter()
        .map(stored)
        .collect::<Result<Vec<_>, Error>>()?;
    let named: HashSet<String> = tensors.iter().map(|tensor| tensor.name.clone()).collect();
    let checkpoint = shards::open(shards::in_folder(folder)?)?;
    tensors.extend(
        checkpoint
            .into_iter()
            .filter(|tensor| !named.contains(&tensor.name)),
    );
    Ok(tensors)
}

pub fn write(folder: &Path, tensors: &[View]) -> Result<(), Error> {
    atomic::write_folder(folder, |staging| {
        // `create_new` notices names that a file system which ignores case takes for one.
        tensors.iter().try_for_each(|each| {
            npy::write(
                &mut File::create_new(staging.join(member_name(each.name)))?,
                each,
            )
        })
    })
}
