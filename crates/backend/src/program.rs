//! A kernel on its way through the passes.

use crate::ir::*;

/// Statements are large, so passes leave them where they are: they add new ones at the end of the
/// kernel's list, and keep the sequence here.
pub(crate) struct Program {
    pub kernel: Kernel,
    /// Positions in the kernel's statements, in the order in which they take effect.
    pub order: Vec<u32>,
}

impl Program {
    pub fn statements(&self) -> impl DoubleEndedIterator<Item = &Statement> + ExactSizeIterator {
        self.order
            .iter()
            .map(|&index| &self.kernel.statements[index as usize])
    }

    /// Adds a statement at the end of the order.
    pub fn push(&mut self, engine: Engine, op: Op, origin: OriginId) {
        self.order.push(self.kernel.statements.len() as u32);
        self.kernel.statements.push(Statement {
            op,
            engine: Some(engine),
            origin,
            in_order: false,
        });
    }

    pub fn add_buffer(&mut self, space: Space, dtype: Dtype, partitions: u32, bytes: u64) -> View {
        self.kernel
            .add_buffer(Buffer::new(space, partitions, bytes), dtype)
    }

    /// The program so far as a plain kernel.
    pub fn to_kernel(&self) -> Kernel {
        Kernel {
            statements: self.statements().cloned().collect(),
            ..self.kernel.clone()
        }
    }
}
