//! Every vendor file loads, and survives the way to text, to a NEFF of ours, and back.

use std::io::Write;
use std::path::PathBuf;

use opentrn_neff::{Neff, Origin};

#[test]
fn vendor_files_survive_a_round_trip() {
    let default = || Some(std::env::home_dir()?.join(".cache/opentrn/corpus"));
    let folder = std::env::var_os("OPENTRN_CORPUS")
        .map(PathBuf::from)
        .or_else(default);
    let Some(Ok(entries)) = folder.map(std::fs::read_dir) else {
        // Not `eprintln!`, which the test runner would hide.
        return writeln!(std::io::stderr(), "skipped: there is no corpus").unwrap();
    };
    for path in entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension() == Some("neff".as_ref()))
    {
        let vendor = Neff::parse(&std::fs::read(&path).unwrap())
            .unwrap_or_else(|error| panic!("{path:?}: {error}"));
        for set in vendor.cores.iter().flat_map(|core| &core.activation_sets) {
            assert!(!set.functions().unwrap().is_empty(), "{path:?}");
        }
        let text = tempfile::tempdir().unwrap();
        for file in opentrn_asm::disassemble(&vendor) {
            std::fs::write(text.path().join(file.name), file.data).unwrap();
        }
        let assembled = opentrn_asm::assemble_path(text.path())
            .unwrap_or_else(|error| panic!("{path:?}: {error}"))
            .neff;
        let ours = Neff::parse(&assembled.to_bytes(&[]).unwrap()).unwrap();
        // The vendor's own feature bits include all those that our writer infers.
        let origin = Origin {
            digest: vendor.origin.digest.clone(),
            uuid: vendor.origin.uuid,
            ..ours.origin.clone()
        };
        assert_eq!(origin, vendor.origin, "{path:?}");
        assert!(Neff { origin, ..ours } == vendor, "{path:?}");
    }
}
