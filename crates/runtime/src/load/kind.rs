//! Telling the kinds of program apart. The content decides, and the name only where the content
//! does not.

use std::path::Path;

use opentrn_neff::Header;
use opentrn_tensors::has_ending;

/// What the names of graphs end in.
pub const GRAPH_ENDINGS: [&str; 6] = [".hlo", ".pb", ".textproto", ".pbtxt", ".txtpb", ".mlir"];

pub enum Kind {
    /// Also whatever is of no known kind.
    Neff,
    TorchScript,
    Graph,
    Assembly,
    /// An archive or a compression that we do not read, as a message names it.
    Packed(&'static str),
}

/// Each with the offset and the bytes of its magic number.
const PACKED: [(&str, usize, &[u8]); 3] = [
    ("a tar archive", 257, b"ustar"),
    ("an xz file", 0, b"\xfd7zXZ\0"),
    ("a Zstandard file", 0, b"\x28\xb5\x2f\xfd"),
];

fn packing(file: &[u8]) -> Option<&'static str> {
    // Text, which may have "ustar" anywhere, has no zero before it.
    let is_binary = |at: usize| at == 0 || file[at - 1] == 0;
    let has =
        |at: usize, magic: &[u8]| file.get(at..at + magic.len()) == Some(magic) && is_binary(at);
    PACKED
        .iter()
        .find(|&&(_, at, magic)| has(at, magic))
        .map(|&(name, ..)| name)
}

impl Kind {
    pub fn of(path: &Path, file: &[u8]) -> Kind {
        if Header::is_plausible(file) {
            Kind::Neff
        } else if file.starts_with(b"PK\x03\x04") {
            Kind::TorchScript
        } else if let Some(format) = packing(file) {
            Kind::Packed(format)
        } else if opentrn_asm::is_assembly(file) || has_ending(path, ".tasm") {
            Kind::Assembly
        } else if is_graph(file) || GRAPH_ENDINGS.iter().any(|ending| has_ending(path, ending)) {
            Kind::Graph
        } else {
            Kind::Neff
        }
    }
}

/// HLO has no magic number. A proto starts with the tag of its name, and text names its module or
/// its entry.
fn is_graph(file: &[u8]) -> bool {
    let start = opentrn_tensors::text::opening(file);
    let is_text =
        start.contains("HloModule") || start.contains("ENTRY") || opentrn_hlo::is_textproto(&start);
    file.first() == Some(&0x0a) || is_text || is_mlir(file)
}

/// Whether this is MLIR's bytecode or its text, as StableHLO is.
pub fn is_mlir(file: &[u8]) -> bool {
    let start = opentrn_tensors::text::opening(file);
    let mut lines = start.lines().map(str::trim_start);
    let first = lines
        .find(|line| !line.is_empty() && !line.starts_with("//"))
        .unwrap_or_default();
    let openings = [
        "module @",
        "module {",
        "module attributes",
        "func.func",
        "\"builtin.module\"",
        "#loc",
    ];
    file.starts_with(b"ML\xefR") || openings.iter().any(|opening| first.starts_with(opening))
}
