//! The most that a module may hold. Anything larger is refused as not supported.
//!
//! None is measured. Each lies far above any real model, and keeps sizes from overflowing and
//! recursion from exhausting the stack.

/// Protobuf's own limit for a message.
pub const FILE_BYTES: usize = 1 << 31;
/// NumPy's limit before version 2, which frameworks keep within.
pub const RANK: usize = 32;
/// More than any instance's memory holds. Times a [`STEP`], it still fits 64 bits.
pub const ELEMENTS: usize = 1 << 40;
/// Shapes are walked by recursion. Frameworks flatten their arguments, and so nest two or three.
pub const TUPLE_DEPTH: usize = 32;
/// Calls are followed by recursion. This is the depth that protobuf's parsers allow a message.
pub const CALL_DEPTH: usize = 100;
/// Counted with every call written out. So many take a few GB to hold.
pub const INSTRUCTIONS: usize = 20_000_000;
/// Strides, dilations and interior padding. Up to here f32, which the engines count in, is exact.
pub const STEP: usize = 1 << 24;
/// A rank's number has 16 bits.
pub const REPLICAS: usize = 1 << 16;
/// One array in the evaluator: 8 GiB, so that a few of them fit a workstation.
pub const EVALUATED_BYTES: usize = 1 << 33;
/// Iterations of all `while` loops in one evaluation, so that an endless loop stops within minutes.
pub const EVALUATED_ITERATIONS: usize = 10_000_000;
