//! Advice for a file that was given where another kind belongs. The content decides what a file is,
//! so its name is consulted only after it has been refused.

use std::path::Path;

use opentrn_runtime::{Error, Fault};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Neff,
    Graph,
    Assembly,
    Other,
}

/// What `PROGRAM` may be.
pub const PROGRAMS: &[Kind] = &[Kind::Neff, Kind::Graph, Kind::Assembly];

const BY_ENDING: [(&[&str], Kind, &str); 7] = [
    (
        &["neff"],
        Kind::Neff,
        "a NEFF, and a graph or text belongs here",
    ),
    (
        &["hlo", "pb", "mlir"],
        Kind::Graph,
        "a graph: `opentrn compile` makes a NEFF of it",
    ),
    (
        &["tasm"],
        Kind::Assembly,
        "assembly: `opentrn asm` makes a NEFF of it",
    ),
    (
        &["c"],
        Kind::Other,
        "C: `opentrn custom-op build` compiles it",
    ),
    (
        &["npy", "npz", "safetensors"],
        Kind::Other,
        "tensors: name the program here, and pass these with --inputs",
    ),
    (
        &["py"],
        Kind::Other,
        "Python: run it with `opentrn exec -- python FILE`. To get a NEFF, call \
         `kernel.compile(...).save(PATH)` in NKI, or set OPENTRN_SAVE_NEFFS=FOLDER for JAX and \
         PyTorch",
    ),
    (
        &["pt", "pt2", "pth", "onnx"],
        Kind::Other,
        "a framework's saved model, which opentrn reads only if `torch_neuronx.trace` made \
         it: run any other under `torch.compile(model, backend=\"opentrn\")`, where \
         OPENTRN_SAVE_NEFFS=FOLDER keeps its NEFFs",
    ),
];

/// Adds to the refusal of `path` what to do with it, if it seems to be none of the `wanted` kinds.
pub fn advise(refusal: Error, path: &Path, wanted: &[Kind]) -> Error {
    let ending = path.extension().unwrap_or_default();
    let known = BY_ENDING
        .iter()
        .find(|(endings, ..)| endings.iter().any(|each| ending.eq_ignore_ascii_case(each)));
    let unwanted = known.filter(|(_, kind, _)| path.is_file() && !wanted.contains(kind));
    let advice = unwanted.map(|(.., advice)| format!("by its name it is {advice}"));
    match advice {
        Some(advice) if refusal.fault() == Fault::Input => {
            Error::new(Fault::Input, format!("{refusal}\n  {advice}"))
        }
        _ => refusal,
    }
}
