//! The rules of arguments, the buffers that are other memory in each round of a loop.

use super::Checked;
use crate::ir::*;

/// Checks the declaration of the buffer of this number.
pub(super) fn declaration(kernel: &Kernel, id: usize, places: &Places) -> Checked {
    let bytes = kernel.buffers[id].bytes;
    let holds_it = |&(buffer, offset): &(BufferId, u64)| {
        kernel.buffers[..id].get(buffer.index()).is_some_and(|it| {
            let is_plain = !matches!(it.space, Space::Argument(_) | Space::Pointer(_));
            is_plain && !it.space.on_chip() && offset.saturating_add(bytes) <= it.bytes
        })
    };
    ensure!(
        places.0.iter().all(holds_it),
        "%{id} must lie within earlier buffers in HBM"
    );
    Ok(())
}

/// `calls` is the count of the outermost construct, if that is a loop whose rounds are calls.
pub(super) fn operand(
    kernel: &Kernel,
    op: &Op,
    role: Role,
    places: &Places,
    calls: Option<u32>,
) -> Checked {
    use Op::*;
    ensure!(
        calls == u32::try_from(places.0.len()).ok(),
        "an argument has a place for each of the `rounds` of an outermost loop, up to {MOST_CALLS}"
    );
    let is_writable = |&(buffer, _): &(BufferId, u64)| !kernel.buffer(buffer).space.is_read_only();
    ensure!(
        role == Role::Read || places.0.iter().all(is_writable),
        "a place of the argument cannot be written"
    );
    match op {
        Dma { .. } | DmaSum { .. } | DmaTranspose { .. } => Ok(()),
        Gather { .. } | Scatter { .. } | IndirectLoad { .. } | IndirectStore { .. } => {
            whole(places)
        }
        DynamicDma { .. } | IndexedDma { .. } => whole(places),
        _ => Err("only a transfer can reach an argument".into()),
    }
}

fn whole(places: &Places) -> Checked {
    ensure!(
        places.0.iter().all(|&(_, offset)| offset == 0),
        "an argument that is indexed at run time must start each of its buffers"
    );
    Ok(())
}
