//! Matching a file's tensors to a program's, by name. Nothing is converted silently: the message says how to.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use opentrn_tensors::Stored;

use crate::{DType, TensorSpec};

const MAX_LISTED: usize = 10;
/// Longer names are compared by this many letters, which bounds the search for a near miss.
const COMPARED_LETTERS: usize = 200;

pub fn bind(stored: &[Stored], specs: &[TensorSpec]) -> Result<Vec<Bytes>, String> {
    let by_name: HashMap<&str, &Stored> = stored.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let wanted: HashSet<&str> = specs.iter().map(|spec| spec.name.as_str()).collect();
    let mut extra: Vec<&str> =
        stored.iter().map(|tensor| tensor.name.as_str()).filter(|name| !wanted.contains(name)).collect();
    let mut problems = Vec::new();
    for spec @ TensorSpec { name, dtype, shape, .. } in specs {
        let Some(tensor) = by_name.get(name.as_str()) else {
            let near = (problems.len() < MAX_LISTED).then(|| near_miss(name, &extra)).flatten();
            let hint = near.map(|at| format!("; the file has {:?}, which is close: rename it", extra.remove(at)));
            problems.push(format!("{name:?} ({dtype}{shape:?}) is missing{}", hint.unwrap_or_default()));
            continue;
        };
        problems.extend(mismatch(tensor, spec));
    }
    problems.extend(extra.iter().map(|name| format!("{name:?} is not an input of this program; remove or rename it")));
    if problems.len() > MAX_LISTED {
        let more = problems.split_off(MAX_LISTED).len();
        problems.push(format!("and {more} more"));
    }
    if !problems.is_empty() {
        let list = problems.join("\n  ");
        return Err(format!("the tensors do not fit the program (`opentrn inspect` lists its inputs):\n  {list}"));
    }
    let data = |name: &str| by_name[name].data().map_err(|cause| format!("tensor {name:?}: {cause}"));
    specs.iter().map(|spec| data(&spec.name)).collect()
}

/// The position of the name that is likely meant: one that differs in case, punctuation, a folder or a few letters.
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
    let distances = names.iter().enumerate().map(|(at, name)| (strsim::osa_distance(&wanted, &plain(name)), at));
    distances
        .min()
        .filter(|&(distance, _)| distance <= wanted.len().div_ceil(3).min(wanted.len() / 2))
        .map(|(_, at)| at)
}

fn mismatch(tensor: &Stored, spec: &TensorSpec) -> Option<String> {
    let TensorSpec { name, dtype, shape, .. } = spec;
    let (same_type, same_shape) = (tensor.holds(*dtype), tensor.shape() == shape);
    if same_type && same_shape {
        return None;
    }
    let count = |shape: &[usize]| DType::U8.bytes(shape);
    let (same_count, same_size) = (count(tensor.shape()) == count(shape), tensor.element_size() == dtype.size());
    let mut fixes = Vec::new();
    match tensor.dtype() {
        _ if same_type => {}
        Some(own @ (DType::I64 | DType::U64))
            if own.bytes(tensor.shape()) == Some(spec.bytes()) && dtype.size() == 4 =>
        {
            fixes.push(format!("the program takes 64-bit integers as pairs: use .view({dtype}) and that shape"));
        }
        Some(DType::U8 | DType::U16 | DType::I16) if same_size && dtype.is_float() => {
            fixes.push(format!("if these are its bits use .view({dtype}), or else convert it with .astype({dtype})"));
        }
        Some(_) => fixes.push(format!("convert it with .astype({dtype})")),
        None => fixes.push(format!("its type was lost in saving: convert it with .astype({dtype}) first")),
    }
    if !same_shape && same_count {
        let transposed = shape.len() > 1 && tensor.shape().iter().rev().eq(shape);
        fixes.push(format!(
            "it has as many elements, so {} it",
            if transposed { "transpose or reshape" } else { "reshape" }
        ));
    }
    let own = tensor.dtype().map_or_else(|| format!("void{}", 8 * tensor.element_size()), |own| own.to_string());
    let fixes: String = fixes.iter().map(|fix| format!("; {fix}")).collect();
    Some(format!("{name:?} is {own}{:?}, but must be {dtype}{shape:?}{fixes}", tensor.shape()))
}
