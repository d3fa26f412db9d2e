//! Matching a file's tensors to a program's, by name. Nothing is converted silently: the message
//! says how to.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use bytes::Bytes;
use opentrn_tensors::Stored;

use crate::{DType, Error, Fault, TensorSpec, Tensors};

const MAX_LISTED: usize = 10;
/// Longer names are compared by this many letters, which bounds the search for a near miss. The
/// number is a guess.
const COMPARED_LETTERS: usize = 200;

const UNNAMED: &str = "the arrays are called arr_0 and so on because numpy.savez was given no \
    names: call it as numpy.savez(PATH, **{NAME: ARRAY})";

impl Tensors {
    /// As [`Tensors::read`], from several files and folders. Also gives the names of the tensors
    /// that are not used. For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn read_all(
        paths: &[&Path],
        specs: &[TensorSpec],
    ) -> Result<(Tensors, Vec<String>), Error> {
        let files = paths
            .iter()
            .map(|path| opentrn_tensors::open(path))
            .collect::<Result<Vec<_>, _>>()?;
        let wanted: HashSet<&str> = specs.iter().flat_map(names).collect();
        let is_wanted = |tensor: &Stored| wanted.contains(tensor.name.as_str());
        let stored: Vec<&Stored> = files.iter().flatten().collect();
        let unused: Vec<&str> = stored
            .iter()
            .filter(|each| !is_wanted(each))
            .map(|each| each.name.as_str())
            .collect();
        let data = bind(&stored, &unused, specs).map_err(|message| {
            let paths: Vec<_> = paths
                .iter()
                .map(|path| path.display().to_string())
                .collect();
            Error::new(Fault::Input, format!("{}: {message}", paths.join(", ")))
        })?;
        // These files were meant to give something, so they are another program's.
        if let Some(example) = stored.first().filter(|_| specs.is_empty()) {
            let message = format!(
                "the program has no inputs, so it cannot take {:?}; leave this out",
                example.name
            );
            return Err(Error::new(Fault::Input, message).in_file(&example.file));
        }
        Ok((
            Tensors::from_parts(specs, data),
            unused.into_iter().map(str::to_owned).collect(),
        ))
    }
}

/// Those by which a file may give this tensor.
fn names(spec: &TensorSpec) -> impl Iterator<Item = &str> {
    [Some(&spec.name), spec.saved.key.as_ref()]
        .into_iter()
        .flatten()
        .map(String::as_str)
}

fn bind(stored: &[&Stored], unused: &[&str], specs: &[TensorSpec]) -> Result<Vec<Bytes>, String> {
    let mut by_name = HashMap::<&str, Vec<&Stored>>::new();
    stored
        .iter()
        .for_each(|&tensor| by_name.entry(&tensor.name).or_default().push(tensor));
    let mut unexplained = unused.to_vec();
    let mut problems = Vec::new();
    let mut found = Vec::new();
    for spec @ TensorSpec {
        name,
        dtype,
        shape,
        saved,
        ..
    } in specs
    {
        let mut candidates = names(spec).filter_map(|name| by_name.get(name)).flatten();
        let Some(tensor) = candidates.next() else {
            let nearest = || names(spec).find_map(|name| near_miss(name, &unexplained));
            let near = (problems.len() < MAX_LISTED).then(nearest).flatten();
            let hint = near.map(|at| {
                format!(
                    "; the file has {:?}, which is close: rename it",
                    unexplained.remove(at)
                )
            });
            let key = saved
                .key
                .as_ref()
                .map(|key| format!(" or {key:?}"))
                .unwrap_or_default();
            problems.push(format!(
                "{name:?}{key} ({dtype}{shape:?}) is missing{}",
                hint.unwrap_or_default()
            ));
            continue;
        };
        if let Some(second) = candidates.next() {
            let [first, second] = [tensor, second].map(|each| each.file.display());
            let fix = "remove one, or name only the files to read, with {rank} where each rank has \
                 its own";
            problems.push(format!(
                "two tensors are named {name:?}, in {first} and in {second}; {fix}"
            ));
        }
        problems.extend(mismatch(tensor, spec));
        found.push(*tensor);
    }
    if found.len() < specs.len() {
        if stored.is_empty() {
            problems.insert(
                0,
                "there is no tensor here: a folder must hold .npy or .safetensors files".to_owned(),
            );
        } else if unused.contains(&"arr_0") {
            problems.insert(0, UNNAMED.to_owned());
        }
        problems.extend(
            unexplained
                .iter()
                .map(|name| format!("{name:?} is not an input of this program")),
        );
    }
    if problems.len() > MAX_LISTED {
        let more = problems.split_off(MAX_LISTED).len();
        problems.push(format!("and {more} more"));
    }
    if !problems.is_empty() {
        let list = problems.join("\n  ");
        return Err(format!(
            "the tensors do not fit the program (`opentrn inspect` lists its inputs):\n  {list}"
        ));
    }
    found
        .into_iter()
        .zip(specs)
        .map(|(tensor, spec)| data(tensor, spec))
        .collect()
}

fn data(tensor: &Stored, spec: &TensorSpec) -> Result<Bytes, String> {
    let data = tensor
        .data()
        .map_err(|cause| format!("tensor {:?}: {cause}", tensor.name))?;
    if tensor.shape() == spec.shape {
        return Ok(data);
    }
    Ok(spec
        .saved
        .transposes
        .iter()
        .fold(data, |data, transpose| transpose.apply(&data).into()))
}

/// The position of the name that is likely meant: one that differs in case, punctuation, a folder
/// or a few letters.
fn near_miss(wanted: &str, names: &[&str]) -> Option<usize> {
    let plain = |name: &str| -> String {
        let last = name.rsplit('/').next().unwrap_or(name);
        last.chars()
            .filter(|letter| letter.is_alphanumeric())
            .take(COMPARED_LETTERS)
            .flat_map(char::to_lowercase)
            .collect()
    };
    let wanted = plain(wanted);
    let distances = names
        .iter()
        .enumerate()
        .map(|(at, name)| (strsim::osa_distance(&wanted, &plain(name)), at));
    distances
        .min()
        .filter(|&(distance, _)| distance <= wanted.len().div_ceil(3).min(wanted.len() / 2))
        .map(|(_, at)| at)
}

fn mismatch(tensor: &Stored, spec: &TensorSpec) -> Option<String> {
    let name = &tensor.name;
    if let Some(cause) = tensor.refusal() {
        return Some(format!("{name:?} cannot be read: {cause}"));
    }
    let dtype = &spec.dtype;
    // Advice to reshape must lead to the checkpoint's shape, since the NEFF's holds the elements in
    // another order.
    let shape = spec
        .saved
        .shape
        .as_ref()
        .filter(|_| tensor.shape() != spec.shape)
        .unwrap_or(&spec.shape);
    let same_type = tensor.holds(*dtype);
    let same_shape = tensor.shape() == shape;
    if same_type && same_shape {
        return None;
    }
    let count = |shape: &[usize]| DType::U8.bytes(shape);
    let same_count = count(tensor.shape()) == count(shape);
    let same_size = tensor.element_size() == dtype.size();
    let mut fixes = Vec::new();
    match tensor.dtype() {
        _ if same_type => {}
        Some(own @ (DType::I64 | DType::U64))
            if own.bytes(tensor.shape()) == Some(spec.bytes()) && dtype.size() == 4 =>
        {
            fixes.push(format!(
                "the program takes 64-bit integers as pairs: use .view({dtype}) and that shape"
            ));
        }
        Some(DType::U8 | DType::U16 | DType::I16) if same_size && dtype.is_float() => {
            fixes.push(format!(
                "if these are its bits use .view({dtype}), or else convert it with .astype({dtype})"
            ));
        }
        Some(_) => fixes.push(format!("convert it with .astype({dtype})")),
        None => fixes.push(format!(
            "its type was lost in saving: convert it with .astype({dtype}) first"
        )),
    }
    if !same_shape && same_count {
        let transposed = shape.len() > 1 && tensor.shape().iter().rev().eq(shape);
        fixes.push(format!(
            "it has as many elements, so {} it",
            if transposed {
                "transpose or reshape"
            } else {
                "reshape"
            }
        ));
    }
    let own = tensor.dtype().map_or_else(
        || format!("void{}", 8 * tensor.element_size()),
        |own| own.to_string(),
    );
    let fixes: String = fixes.iter().map(|fix| format!("; {fix}")).collect();
    Some(format!(
        "{name:?} is {own}{:?}, but must be {dtype}{shape:?}{fixes}",
        tensor.shape()
    ))
}
