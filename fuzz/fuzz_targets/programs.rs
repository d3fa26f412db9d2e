//! The files that hold a NEFF: TorchScript with its pickle, a wrapper, and gzip.
#![no_main]

use std::io::{Cursor, Write};

use libfuzzer_sys::fuzz_target;
use opentrn_runtime::Content;
use zip::write::SimpleFileOptions;

/// An archive around a bare pickle, whose checksum a mutation would otherwise break.
fn torchscript(pickle: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, data) in [
        ("m/data.pkl", pickle),
        ("m/constants.pkl", &[]),
        ("m/data/0", &[0; 48]),
    ] {
        archive.start_file(name, SimpleFileOptions::default())?;
        archive.write_all(data)?;
    }
    Ok(archive.finish()?.into_inner())
}

fuzz_target!(|input: &[u8]| {
    let file = if input.starts_with(b"\x80") {
        torchscript(input).expect("it is in memory")
    } else {
        input.to_vec()
    };
    if let Ok(Content::Neff(found)) = Content::of(file.into())
        && let Ok(neff) = found.with_weights()
    {
        for input in &neff.inputs {
            let zeros = vec![
                0;
                if input.bytes() < 1 << 20 {
                    input.bytes()
                } else {
                    continue;
                }
            ];
            input
                .saved
                .transposes
                .iter()
                .for_each(|transpose| assert_eq!(transpose.apply(&zeros), zeros));
        }
    }
});
