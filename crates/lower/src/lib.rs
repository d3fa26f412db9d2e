//! HLO to kernel IR: legalise, lay out, fuse, tile. Internal: no stability promise.

pub mod legalize;

/// Which fp32 work is done in bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AutoCast {
    #[default]
    None,
    /// The operands of dots and convolutions.
    Matmult,
    /// All arithmetic. Inputs and outputs keep their types.
    All,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub auto_cast: AutoCast,
}
