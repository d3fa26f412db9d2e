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
//! 6. The first matmul into each bank of a PSUM tile begins a group, unless the tile is pinned or a
//!    `memset` or `transpose` has written it.
//! 7. `loop` and `if` nest and end. A loop has one `while`, or starts with `rounds`. An `if` has at
//!    most one `else`.
//! 8. Only transfers reach an argument, in a loop that has a round for each of its places.

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}

mod arguments;
mod collectives;
mod module;
mod newer;
mod operations;
mod operators;
mod scans;
mod transfers;

use std::collections::HashSet;

pub use module::verify_module;
pub use operations::check as verify_operation;
pub(crate) use operations::{engine_needed, is_integer};

use index_vec::{IndexVec, index_vec};

use crate::allocate::usable_sbuf;
use crate::ir::*;
use crate::{Diagnostic, Error};

type Checked = Result<(), String>;

pub fn verify(kernel: &Kernel) -> Result<(), Error> {
    tables(kernel).map_err(Error::invalid)?;
    let mut declared = Declared::default();
    for id in kernel.buffer_ids() {
        buffer(kernel, id, &mut declared).map_err(|why| {
            let origin = kernel.origin(kernel.label(id).origin);
            Error::Invalid(Diagnostic::new(why, origin))
        })?;
    }
    if [declared.inputs, declared.outputs] != [kernel.inputs.len(), kernel.outputs.len()] {
        return Err(Error::invalid("an input or output has no buffer"));
    }
    operators::count(kernel).map_err(Error::too_large)?;
    let mut walk = Walk {
        kernel,
        open: Vec::new(),
        follows_loop: false,
        prepared_banks: index_vec![0; kernel.buffers.len()],
    };
    for statement in &kernel.statements {
        walk.statement(statement)
            .map_err(|why| Error::in_statement(kernel, statement, why))?;
    }
    if walk.open.is_empty() {
        Ok(())
    } else {
        Err(Error::invalid("a `loop` or an `if` has no `end`"))
    }
}

/// Whether a statement whose views lie inside their buffers keeps its operation's rules.
pub(crate) fn is_legal(kernel: &Kernel, statement: &Statement) -> bool {
    operations::check(kernel, statement).is_ok()
}

/// Each index that is not in a statement points to something.
fn tables(kernel: &Kernel) -> Checked {
    let has_origin = |label: &Label| label.origin.index() < kernel.origins.len();
    ensure!(
        kernel.labels.iter().all(has_origin),
        "a label's origin is not declared"
    );
    let has_label = |buffer: &Buffer| buffer.label.index() < kernel.labels.len();
    ensure!(
        kernel.buffers.iter().all(has_label),
        "a buffer's label is not declared"
    );
    let looks_back = |[later, earlier]: &[StatementId; 2]| {
        earlier < later && later.index() < kernel.statements.len()
    };
    ensure!(
        kernel.waits.iter().all(looks_back) && kernel.waits.is_sorted(),
        "waits must be in order, and each of a statement for an earlier one"
    );
    for Tensor { name, alias, .. } in &kernel.outputs {
        ensure!(
            alias.is_none_or(|input| input < kernel.inputs.len()),
            "output {name:?} aliases an input that does not exist"
        );
    }
    Ok(())
}

/// What the buffers so far have declared.
#[derive(Default)]
struct Declared {
    inputs: usize,
    outputs: usize,
    shared: HashSet<SharedId>,
}

fn buffer(kernel: &Kernel, id: BufferId, declared: &mut Declared) -> Checked {
    let Buffer {
        space,
        partitions,
        bytes,
        address,
        ..
    } = kernel.buffer(id);
    let id = id.index();
    let most = if space.on_chip() { Chip::PARTITIONS } else { 1 };
    ensure!(
        (1..=most).contains(&usize::from(*partitions)),
        "%{id} must have from 1 to {most} partitions"
    );
    let port = |tensors: &[Tensor], index: usize, next: &mut usize| {
        let has_size = |tensor: &Tensor| tensor.bytes() as u64 == *bytes;
        ensure!(
            index == *next && tensors.get(index).is_some_and(has_size),
            "%{id} must be the next input or output, and have its size"
        );
        *next += 1;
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
        Space::Input(input) => port(&kernel.inputs, input.index(), &mut declared.inputs)?,
        Space::Output(output) => port(&kernel.outputs, output.index(), &mut declared.outputs)?,
        Space::Shared(shared) => {
            ensure!(
                declared.shared.insert(*shared),
                "%{id} has the number of another shared buffer"
            );
        }
        Space::Constant(data) => {
            ensure!(
                data.len() as u64 == *bytes,
                "%{id} must have the size of its data"
            );
        }
        Space::Pointer(target) => {
            ensure!(
                target.index() < id && !kernel.buffer(*target).space.on_chip() && *bytes == 8,
                "%{id} must have 8 bytes and point to an earlier buffer in HBM"
            );
        }
        Space::Argument(places) => arguments::declaration(kernel, id, places)?,
        Space::Sbuf | Space::Psum | Space::Scratch | Space::Private => {}
    }
    if let Some(address) = *address {
        let alignment = match space {
            Space::Psum => Chip::PSUM_BANK_BYTES,
            _ => 4,
        };
        let fits = address.is_multiple_of(alignment) && u64::from(address) + bytes <= room;
        ensure!(
            space.on_chip() && fits,
            "%{id} must be a tile that lies within its memory, at a multiple of {alignment}"
        );
    }
    Ok(())
}

#[derive(PartialEq)]
enum Open {
    Loop { has_test: bool },
    Rounds(u32),
    Then,
    Else,
}

struct Walk<'a> {
    kernel: &'a Kernel,
    open: Vec<Open>,
    /// Whether the last statement was `loop`.
    follows_loop: bool,
    /// For each PSUM tile, a mask of the banks that a matmul may add to.
    prepared_banks: IndexVec<BufferId, u8>,
}

impl Walk<'_> {
    fn statement(&mut self, statement: &Statement) -> Checked {
        ensure!(
            statement.origin.index() < self.kernel.origins.len(),
            "its origin is not declared"
        );
        let mut checked = Ok(());
        statement.op.for_each_operand(|role, view| {
            if checked.is_ok() {
                checked = self.operand(&statement.op, role, view);
            }
        });
        checked?;
        operations::check(self.kernel, statement)?;
        match &statement.op {
            Op::Matmul { dst, begin, .. } => {
                let bank = 1 << (dst.offset / u64::from(Chip::PSUM_BANK_BYTES));
                let prepared = &mut self.prepared_banks[dst.buffer];
                ensure!(
                    *begin || self.kernel.pin(dst.buffer).is_some() || *prepared & bank != 0,
                    "the first matmul into a bank must have `begin`"
                );
                *prepared |= bank;
            }
            Op::Memset { dst, .. } | Op::Transpose { dst, .. } => {
                self.prepared_banks[dst.buffer] = u8::MAX
            }
            _ => {}
        }
        self.nesting(&statement.op)
    }

    fn operand(&mut self, op: &Op, role: Role, view: ViewRef) -> Checked {
        let id = view.buffer.raw();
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
        ensure!(
            role == Role::Read || !buffer.space.is_read_only(),
            "%{id} cannot be written"
        );
        let named = match buffer.space {
            Space::Pointer(target) => target,
            _ => view.buffer,
        };
        let Some(places) = self.kernel.places(named) else {
            return Ok(());
        };
        let calls = match self.open.first() {
            Some(&Open::Rounds(count @ ..=MOST_CALLS)) => Some(count),
            _ => None,
        };
        arguments::operand(self.kernel, op, role, places, calls)
    }

    fn nesting(&mut self, op: &Op) -> Checked {
        let follows_loop = std::mem::replace(&mut self.follows_loop, matches!(op, Op::Loop {}));
        match (op, self.open.last_mut()) {
            (&Op::Rounds { count }, Some(open)) if follows_loop => {
                *open = Open::Rounds(count);
                let counters = self.open.iter().filter(|it| matches!(it, Open::Rounds(_)));
                ensure!(
                    count > 0 && counters.count() <= MOST_COUNTERS,
                    "`rounds` counts from 1, in loops up to {MOST_COUNTERS} deep"
                );
            }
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
            _ => {}
        }
        Ok(())
    }
}
