//! What the traces of the fit cover. The fit refuses to write its table if this says otherwise.

use opentrn_isa::{Engine, Generation};

/// Their time is the sequencer's, which is the same on every engine.
const ON_ANY_ENGINE: &[&str] = &["semaphores", "set_ordering", "nop", "trigger"];

pub fn is_calibrated(generation: Generation, engine: Engine, opcode: &str) -> bool {
    use Engine::*;
    let covered: &[&str] = match (generation, engine) {
        (Generation::Trn1 | Generation::Trn2, Pe) => &["load_weights", "matmul"],
        (Generation::Trn1, Act) => &["activate", "load_tables"],
        (Generation::Trn1, Dve) => &["tensor_tensor"],
        (Generation::Trn1, Pool | Sp) => &[],
        (Generation::Trn2, Act) => &["activate", "load_tables", "copy", "cast", "dma"],
        (Generation::Trn2, Dve) => &[
            "tensor_tensor",
            "tensor_scalar",
            "reduce",
            "copy",
            "cast",
            "reciprocal",
            "memset",
        ],
        (Generation::Trn2, Pool) => &["dma", "affine_select", "move", "alu", "load"],
        (Generation::Trn2, Sp) => &["dma"],
        _ => return false,
    };
    covered.contains(&opcode) || ON_ANY_ENGINE.contains(&opcode)
}
