//! The sizes that the kernel IR can count: a loop has 32 bits for its rounds and for its step.

use super::{Nest, ProgramStep};

/// The longest axis, and the longest stride.
pub const MOST_COUNTED: usize = i32::MAX as usize;
/// An axis that is too long is cut into at most so many equal parts.
const MOST_PARTS: usize = 1 << 20;

impl Nest {
    /// Cuts each axis that is too long in two, where its size allows.
    pub fn split_long_axes(&mut self) {
        for axis in 0..self.axes.len() {
            let size = self.axes[axis].size;
            if size > MOST_COUNTED
                && let Some(parts) = (size.div_ceil(MOST_COUNTED)..MOST_PARTS)
                    .find(|&parts| size.is_multiple_of(parts))
            {
                self.split(axis, size / parts);
            }
        }
    }
}

impl ProgramStep {
    /// What is too large in the step, if anything is.
    pub fn excess(&self) -> Option<&'static str> {
        let mut longest = 0;
        let mut last_byte = 0;
        self.for_each_access(|access, _| {
            let strides = access.at.strides.iter().map(|stride| stride.unsigned_abs());
            longest = strides.fold(longest, u64::max);
            last_byte = last_byte.max(access.at.offset as usize * access.element.bytes());
        });
        let count = match self {
            ProgramStep::Nest(nest) => nest.axes.iter().map(|axis| axis.size).max(),
            ProgramStep::Exchange(exchange) => Some(exchange.src.1.max(exchange.dst.1)),
            ProgramStep::Message(message) => Some(message.data.1),
            _ => None,
        };
        let is_between_ranks = matches!(self, ProgramStep::Exchange(_) | ProgramStep::Message(_));
        if longest > MOST_COUNTED as u64 {
            Some("an operation on parts of an array that lie 2^31 or more elements apart")
        } else if count > Some(MOST_COUNTED) {
            Some("an operation on 2^31 or more elements in one run")
        } else {
            (is_between_ranks && last_byte > u32::MAX as usize)
                .then_some("a collective on what lies past the first 4 GiB of an array")
        }
    }
}
