//! The verifier. Of a kernel that passes, these hold:
//!
//! 1. Tiles have 1 to 128 partitions and fit their memory. Each input and output has one buffer, of
//!    its size.
//! 2. Every view is aligned to its type, has no loop of zero rounds, and stays inside its buffer.
//! 3. Engines work on tiles alone, from a partition that the chip allows, with patterns that fit
//!    the instruction. DMA never touches PSUM, nor does `pool`, and no operation reads more than
//!    one PSUM operand.
//! 4. Operands agree in size and type as their operation needs, and the chip has that operation on
//!    that engine.
//! 5. Constants and inputs are not written, except through an output that aliases the input.
//! 6. The first matmul into each bank of a PSUM tile begins a group.
//! 7. `loop` and `if` nest and end. A loop has one `while`, an `if` at most one `else`. No PSUM
//!    tile is mentioned on both sides of any of these. Pinned tiles are exempt from this and from
//!    6.

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}

mod collectives;
mod operations;
mod operators;
mod streams;
mod transfers;

pub(crate) use operations::{engine_needed, is_integer};

use crate::Error;
use crate::allocate::usable_sbuf;
use crate::ir::*;

type Checked = Result<(), String>;

pub fn verify(kernel: &Kernel) -> Result<(), Error> {
    buffers(kernel).map_err(Error::Invalid)?;
    operators::count(kernel).map_err(Error::TooLarge)?;
    let mut walk = Walk {
        kernel,
        open: Vec::new(),
        block: 1,
        psum: vec![(0, 0); kernel.buffers.len()],
    };
    for statement in &kernel.statements {
        walk.statement(statement)
            .map_err(|why| Error::Invalid(kernel.locate(statement, &why)))?;
    }
    if walk.open.is_empty() {
        Ok(())
    } else {
        Err(Error::Invalid("a `loop` or an `if` has no `end`".into()))
    }
}

fn buffers(kernel: &Kernel) -> Checked {
    let mut inputs = 0;
    let mut outputs = 0;
    for (
        id,
        Buffer {
            space,
            partitions,
            bytes,
        },
    ) in kernel.buffers.iter().enumerate()
    {
        let most = if space.on_chip() { Chip::PARTITIONS } else { 1 };
        ensure!(
            (1..=most).contains(&usize::from(*partitions)),
            "%{id} must have from 1 to {most} partitions"
        );
        let port = |tensors: &[Tensor], index: usize, next: &mut usize| {
            let fits = index == *next
                && tensors
                    .get(index)
                    .is_some_and(|tensor| tensor.bytes() as u64 == *bytes);
            *next += 1;
            ensure!(
                fits,
                "%{id} must be the next input or output, and have its size"
            );
            Ok(())
        };
        let room = match space {
            Space::Sbuf => usable_sbuf(kernel.chip).into(),
            Space::Psum => Chip::PSUM_BYTES.into(),
            _ => opentrn_neff::limits::MAX_BYTES,
        };
        ensure!(
            *bytes <= room,
            "%{id} has {bytes} bytes in a partition, but there is room for {room}"
        );
        match space {
            Space::Input(index) => port(&kernel.inputs, *index, &mut inputs)?,
            Space::Output(index) => port(&kernel.outputs, *index, &mut outputs)?,
            Space::Constant(data) => {
                ensure!(
                    data.len() as u64 == *bytes,
                    "%{id} must have the size of its data"
                );
            }
            Space::Pointer(target) => {
                let valid =
                    target.index() < id && !kernel.buffer(*target).space.on_chip() && *bytes == 8;
                ensure!(
                    valid,
                    "%{id} must have 8 bytes and point to an earlier buffer in HBM"
                );
            }
            Space::Sbuf | Space::Psum | Space::Scratch | Space::Shared(_) => {}
        }
        if let Some(address) = kernel.pin(BufferId(id as u32)) {
            let alignment = if *space == Space::Psum {
                Chip::PSUM_BANK_BYTES
            } else {
                4
            };
            let fits = space.on_chip()
                && address.is_multiple_of(alignment)
                && u64::from(address) + bytes <= room;
            ensure!(
                fits,
                "%{id} must be a tile that lies within its memory, at a multiple of {alignment}"
            );
        }
    }
    ensure!(
        (inputs, outputs) == (kernel.inputs.len(), kernel.outputs.len()),
        "an input or output has no buffer"
    );
    for Tensor { name, alias, .. } in &kernel.outputs {
        ensure!(
            alias.is_none_or(|input| input < inputs),
            "output {name:?} aliases an input that does not exist"
        );
    }
    Ok(())
}

#[derive(PartialEq)]
enum Open {
    Loop { has_test: bool },
    Then,
    Else,
}

struct Walk<'a> {
    kernel: &'a Kernel,
    open: Vec<Open>,
    /// Counts the straight runs of statements, from 1.
    block: u32,
    /// For each PSUM tile: the block that mentions it, and a mask of the banks where a group has
    /// begun.
    psum: Vec<(u32, u8)>,
}

impl Walk<'_> {
    fn statement(&mut self, statement: &Statement) -> Checked {
        ensure!(
            (statement.origin as usize) < self.kernel.origins.len(),
            "its origin is not declared"
        );
        let mut checked = Ok(());
        statement.op.for_each_operand(|role, view| {
            if checked.is_ok() {
                checked = self.operand(role, view);
            }
        });
        checked?;
        operations::check(self.kernel, statement)?;
        if let Op::Matmul { dst, begin, .. } = &statement.op {
            let bank = 1 << (dst.offset / u64::from(Chip::PSUM_BANK_BYTES));
            let begun = &mut self.psum[dst.buffer.index()].1;
            let pinned = self.kernel.pin(dst.buffer).is_some();
            ensure!(
                *begin || pinned || *begun & bank != 0,
                "the first matmul into a bank must have `begin`"
            );
            *begun |= bank;
        }
        self.nesting(&statement.op)
    }

    fn operand(&mut self, role: Role, view: ViewRef) -> Checked {
        let id = view.buffer.0;
        let buffer = self
            .kernel
            .buffers
            .get(view.buffer.index())
            .ok_or_else(|| format!("%{id} is not declared"))?;
        ensure!(
            view.dtype.element(self.kernel.chip).is_some(),
            "an operand is missing, or has a packed type"
        );
        ensure!(
            view.offset.is_multiple_of(bytes_of(view.dtype)),
            "the view of %{id} is not aligned to its type"
        );
        ensure!(
            view.partitions > 0 && view.elements() > 0,
            "the view of %{id} is empty"
        );
        let (low, high) = view.span();
        ensure!(
            low >= 0 && high as u64 <= buffer.bytes,
            "the view covers bytes {low} to {high} of %{id}, which has {}",
            buffer.bytes
        );
        ensure!(
            view.first_partition.saturating_add(view.partitions) <= buffer.partitions,
            "the view goes past the {} partitions of %{id}",
            buffer.partitions
        );
        let read_only = matches!(
            buffer.space,
            Space::Input(_) | Space::Constant(_) | Space::Pointer(_)
        );
        ensure!(role == Role::Read || !read_only, "%{id} cannot be written");
        if buffer.space == Space::Psum && self.kernel.pin(view.buffer).is_none() {
            let block = std::mem::replace(&mut self.psum[view.buffer.index()].0, self.block);
            ensure!(
                block == 0 || block == self.block,
                "%{id} is in PSUM, which keeps nothing across control flow"
            );
        }
        Ok(())
    }

    fn nesting(&mut self, op: &Op) -> Checked {
        match (op, self.open.last_mut()) {
            (Op::Loop {}, _) => self.open.push(Open::Loop { has_test: false }),
            (Op::If { .. }, _) => self.open.push(Open::Then),
            (
                Op::While { .. },
                Some(Open::Loop {
                    has_test: has_test @ false,
                }),
            ) => *has_test = true,
            (Op::Else {}, Some(open @ Open::Then)) => *open = Open::Else,
            (Op::End {}, Some(Open::Loop { has_test: false })) => {
                return Err("the loop has no `while`".into());
            }
            (Op::End {}, Some(_)) => drop(self.open.pop()),
            _ if op.is_control() => return Err(format!("`{}` is out of place", op.name())),
            _ => return Ok(()),
        }
        self.block += 1;
        Ok(())
    }
}
