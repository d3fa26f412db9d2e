//! The files that hold a NEFF: TorchScript with its pickle, a wrapper, and gzip.
#![no_main]

use std::io::{Cursor, Write};

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::{members, mutate};
use opentrn_neff::Member;
use opentrn_runtime::Content;
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

/// A larger input would only be slow.
const MAX_BYTES: usize = 1 << 20;

/// Made here, since a mutation would break its checksums.
fn archive(members: &[Member]) -> zip::result::ZipResult<Vec<u8>> {
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for member in members {
        archive.start_file(&member.name, stored)?;
        archive.write_all(&member.data)?;
    }
    Ok(archive.finish()?.into_inner())
}

fuzz_target!(|input: &[u8]| {
    let file = members::split(input).and_then(|members| archive(&members).ok());
    let file = file.unwrap_or_else(|| input.to_vec());
    if let Ok(Content::Neff(found)) = Content::of(file.into())
        && let Ok(neff) = found.with_weights()
    {
        for input in neff.inputs.iter().filter(|input| input.bytes() < MAX_BYTES) {
            let zeros = vec![0; input.bytes()];
            for transpose in &input.saved.transposes {
                assert_eq!(transpose.apply(&zeros), zeros);
            }
        }
    }
});

fn change(input: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    match input[..] {
        [b'\n', b'@', ..] => mutate::files(input, rng),
        [b'\n', ..] => mutate::proto(input, rng),
        _ => mutate::bytes(input, rng),
    }
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(change, data, size, max_size, seed)
});
