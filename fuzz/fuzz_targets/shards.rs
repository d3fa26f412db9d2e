//! A sharded checkpoint on disk, opened by its folder and by its index.
#![no_main]

use std::collections::BTreeSet;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::{members, mutate};
use opentrn_tensors::{Stored, file_name, shards};

const INDEX: &str = "model.safetensors.index.json";

fuzz_target!(|input: &[u8]| {
    let Some(files) = members::split(input) else {
        return;
    };
    let folder = tempfile::tempdir().expect("there is room");
    for file in &files {
        // A name may be empty or too long.
        let _ = std::fs::write(folder.path().join(file_name(&file.name)), &file.data);
    }
    let index = folder.path().join(INDEX);
    let text = std::fs::read(&index).unwrap_or_default();
    for shard in shards::parse_index(&index, &text).unwrap_or_default() {
        assert!(shard.path.starts_with(folder.path()));
        assert!(!shard.path.iter().any(|part| part == ".."));
    }
    let by_folder = opentrn_tensors::open(folder.path());
    by_folder
        .iter()
        .flatten()
        .for_each(opentrn_fuzz::check_size);
    if let Ok(tensors) = opentrn_tensors::open(&index) {
        check_names(&tensors, &text);
    }
});

/// Each tensor that the index lists is there once, and no other.
fn check_names(tensors: &[Stored], index: &[u8]) -> Option<()> {
    let index: serde_json::Value = serde_json::from_slice(index).ok()?;
    let listed = BTreeSet::from_iter(index["weight_map"].as_object()?.keys());
    let mut found = Vec::from_iter(tensors.iter().map(|tensor| &tensor.name));
    found.sort();
    assert_eq!(found, Vec::from_iter(listed));
    Some(())
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::files, data, size, max_size, seed)
});
