//! Steps that take each row of an array as a list.

use std::fmt::{self, Display, Formatter};

use opentrn_backend::ir::OriginId;
use opentrn_hlo::BinaryOp;

use super::Access;

/// Work in which each row of the outputs depends on the same row of the inputs, and on no other.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub work: RowWork,
    pub rows: usize,
    /// Each is over `[rows, length]`, and comes with that length.
    pub inputs: Vec<(Access, usize)>,
    pub outputs: Vec<(Access, usize)>,
    pub origin: OriginId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowWork {
    /// The largest keys in descending order, and in a second output, if there is one, their
    /// positions. Equal keys keep their order. Keys are s32, or whole f32 of up to 25 bits. The
    /// outputs' length is a multiple of 8.
    Rounds,
    /// The same by a sorting network. Lengths are powers of two, and every access is packed.
    Network,
    /// Each f32 combined with all those before it.
    Running(BinaryOp),
    /// The elements of the first input at the positions in the second.
    Lookup,
}

impl RowWork {
    pub(super) const NAMES: [(RowWork, &str); 7] = [
        (RowWork::Rounds, "rounds"),
        (RowWork::Network, "network"),
        (RowWork::Running(BinaryOp::Add), "sums"),
        (RowWork::Running(BinaryOp::Multiply), "products"),
        (RowWork::Running(BinaryOp::Maximum), "maxima"),
        (RowWork::Running(BinaryOp::Minimum), "minima"),
        (RowWork::Lookup, "lookup"),
    ];
}

impl Rows {
    pub fn operands(&self) -> impl Iterator<Item = &(Access, usize)> {
        self.inputs.iter().chain(&self.outputs)
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let operands = self.inputs.iter_mut().chain(&mut self.outputs);
        operands.map(|(access, _)| access)
    }
}

impl Display for Rows {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let named = RowWork::NAMES.iter().find(|(work, _)| *work == self.work);
        write!(f, "rows {} {}", self.rows, named.ok_or(fmt::Error)?.1)?;
        [&self.inputs, &self.outputs].iter().try_for_each(|side| {
            let words = side
                .iter()
                .map(|(access, length)| format!("{access} {length}"));
            write!(f, " [{}]", Vec::from_iter(words).join(", "))
        })
    }
}
