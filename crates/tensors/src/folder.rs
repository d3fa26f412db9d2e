//! A folder with an `.npy` file for each tensor.

use std::fs::File;
use std::path::Path;

use crate::{Error, Stored, View, atomic, map, npy};

/// `name` as one harmless file name: what a file system would interpret or refuse becomes `%XX`.
pub fn file_name(name: &str) -> String {
    let mut escaped = String::new();
    for (at, letter) in name.char_indices() {
        if letter.is_ascii_control() || "%/\\:*?\"<>|".contains(letter) || (at, letter) == (0, '.') {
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
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).filter(u8::is_ascii) {
            Some(byte) => name.extend([char::from(byte)].into_iter().chain(part[2..].chars())),
            None => name.extend(['%'].into_iter().chain(part.chars())),
        }
    }
    name
}

pub fn open(folder: &Path) -> Result<Vec<Stored>, Error> {
    let entries = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<std::path::PathBuf> = entries.map_err(|error| Error::new(folder, error))?;
    // Hidden files include the `._x.npy` that macOS leaves beside `x.npy`.
    let hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    paths.retain(|path| !hidden(path) && path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy")));
    paths.sort();
    paths
        .iter()
        .map(|path| Stored::npy(tensor_name(path), map(path)?).map_err(|cause| Error::new(path, cause)))
        .collect()
}

pub fn write(folder: &Path, tensors: &[View]) -> Result<(), Error> {
    atomic::write_folder(folder, |staging| {
        // `create_new` notices names that a file system which ignores case takes for one.
        tensors
            .iter()
            .try_for_each(|each| npy::write(&mut File::create_new(staging.join(member_name(each.name)))?, each))
    })
}
