//! The most that a module may hold. Anything larger is refused as not supported.

pub const FILE_BYTES: usize = 1 << 31;
pub const RANK: usize = 32;
pub const ELEMENTS: usize = 1 << 40;
pub const TUPLE_DEPTH: usize = 32;
pub const CALL_DEPTH: usize = 100;
/// Counted with every call written out.
pub const INSTRUCTIONS: usize = 20_000_000;
/// Strides, dilations and interior padding.
pub const STEP: usize = 1 << 24;
pub const REPLICAS: usize = 1 << 16;
/// One array in the evaluator.
pub const EVALUATED_BYTES: usize = 1 << 33;
/// Iterations of all `while` loops in one evaluation.
pub const EVALUATED_ITERATIONS: usize = 10_000_000;
