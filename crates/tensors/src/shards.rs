//! A checkpoint in several safetensors files, named by their folder or by the JSON index among
//! them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::{Error, Stored, folder, map, parse, text};

const INDEX_ENDING: &str = ".safetensors.index.json";
/// As for the index inside a safetensors file.
const MAX_INDEX_BYTES: usize = 100_000_000;

#[derive(Deserialize)]
struct Index {
    /// The file that holds each tensor.
    weight_map: BTreeMap<String, String>,
}

pub struct Shard {
    pub path: PathBuf,
    /// The tensors that the index places here. Without an index, all are taken.
    listed: Option<HashSet<String>>,
}

/// The files that an index names, which lie beside `path`.
pub fn parse_index(path: &Path, file: &[u8]) -> Result<Vec<Shard>, Error> {
    if file.len() > MAX_INDEX_BYTES {
        return Err(Error::new(
            path,
            format!("an index may have at most {MAX_INDEX_BYTES} bytes"),
        ));
    }
    let index: Index = serde_json::from_str(&text::decode(file)).map_err(|error| {
        Error::new(
            path,
            format!(
                "this JSON is not the index of a sharded checkpoint ({error}); name the \
                 tensors' file"
            ),
        )
    })?;
    // By path, so that a file is opened once however its name is spelled.
    let mut by_path = BTreeMap::<PathBuf, HashSet<String>>::new();
    for (tensor, name) in index.weight_map {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(&name).components().all(is_inside) {
            let cause = format!("the shard {name:?} is outside the index's folder");
            return Err(Error::new(path, cause));
        }
        let listed = by_path.entry(path.with_file_name(name)).or_default();
        listed.insert(tensor);
    }
    let shard = |(path, listed)| Shard {
        path,
        listed: Some(listed),
    };
    Ok(by_path.into_iter().map(shard).collect())
}

pub fn indices(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    folder::files_ending(folder, INDEX_ENDING)
}

/// The files that the folder's index names, or else all of its safetensors files.
pub fn in_folder(path: &Path) -> Result<Vec<Shard>, Error> {
    match &indices(path)?[..] {
        // Among `.npy` files, a safetensors file that no index names is likely an earlier run's
        // outputs.
        [] if !folder::files_ending(path, ".npy")?.is_empty() => Ok(Vec::new()),
        [] => {
            let files = folder::files_ending(path, ".safetensors")?;
            Ok(files
                .into_iter()
                .map(|path| Shard { path, listed: None })
                .collect())
        }
        [index] => parse_index(index, &map(index)?),
        [first, second, ..] => {
            let cause = format!(
                "it holds several checkpoints; name {} or {}",
                first.display(),
                second.display()
            );
            Err(Error::new(path, cause))
        }
    }
}

pub fn open(shards: Vec<Shard>) -> Result<Vec<Stored>, Error> {
    let mut all = Vec::new();
    for Shard { path, listed } in shards {
        if !path.exists() {
            return Err(Error::new(
                &path,
                "this shard of the checkpoint is missing; copy or download it",
            ));
        }
        let mut tensors = parse(&path, map(&path)?)?;
        if let Some(mut listed) = listed {
            tensors.retain(|tensor| listed.remove(&tensor.name));
            if let Some(name) = listed.iter().min() {
                return Err(Error::new(
                    &path,
                    format!("it lacks the tensor {name:?}, which the index places here"),
                ));
            }
        }
        all.append(&mut tensors);
    }
    Ok(all)
}
