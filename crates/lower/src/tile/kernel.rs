//! Splices a called kernel's statements into the graph's.

use opentrn_backend::ir::{BufferId, Chip, Dtype, Kernel, Space};
use opentrn_hlo::{Error, Result};

use super::Tiler;
use crate::nest::{KernelCall, Program, Step};

impl Tiler<'_> {
    /// The kernel has SBUF to itself, and meets the graph in HBM.
    pub(super) fn splice(
        &mut self,
        KernelCall {
            kernel,
            inputs,
            outputs,
        }: &KernelCall,
    ) -> Result<()> {
        if kernel.chip.generation != self.kernel.chip().generation {
            return Err(Error::malformed(format!(
                "the kernel {:?} was traced for another chip",
                kernel.name
            )));
        }
        self.evict_all();
        self.identities.clear();
        let mut ids: Vec<BufferId> = Vec::with_capacity(kernel.buffers.len());
        for (id, buffer) in (0..).zip(&kernel.buffers) {
            let fresh = self.kernel.kernel().buffers.len() as u32;
            let mut declare = |space| {
                self.kernel
                    .buffer(space, Dtype::U8, buffer.partitions.into(), buffer.bytes)
            };
            let view = match &buffer.space {
                Space::Shared(_) => declare(Space::Shared(fresh)),
                Space::Pointer(to) => {
                    let to = ids
                        .get(to.index())
                        .ok_or_else(|| Error::malformed("a pointer precedes its buffer"))?;
                    declare(Space::Pointer(*to))
                }
                Space::Input(n) => self.evict(inputs[*n].buffer),
                Space::Output(n) => self.evict(outputs[*n].buffer),
                other => declare(other.clone()),
            };
            kernel
                .pin(BufferId(id))
                .into_iter()
                .for_each(|address| self.kernel.pin(view.buffer, address));
            ids.push(view.buffer);
        }
        let origins: Vec<u32> = kernel
            .origins
            .iter()
            .map(|origin| self.kernel.origin(origin.clone()))
            .collect();
        for statement in &kernel.statements {
            let mut op = statement.op.clone();
            op.for_each_buffer_mut(|_, buffer| *buffer = ids[buffer.index()]);
            self.kernel
                .resume(origins.get(statement.origin as usize).copied().unwrap_or(0));
            match statement.engine {
                Some(engine) => self.kernel.push_on(engine, op),
                None => self.kernel.push(op),
            }
        }
        Ok(())
    }
}

/// The chip, in the fp8 mode that the graph's kernels need. The graph itself handles fp8 as bits.
pub fn chip_for_kernels(program: &Program, chip: &'static Chip) -> Result<&'static Chip> {
    let mut modes = Vec::new();
    for step in &program.steps {
        let Step::Kernel(call) = step else { continue };
        let kernel = &call.kernel;
        let mut has_e4m3 = false;
        for statement in &kernel.statements {
            statement
                .op
                .for_each_operand(|_, view| has_e4m3 |= view.dtype == Dtype::Fp8E4);
        }
        if has_e4m3 {
            modes.push(kernel.chip.has_legacy_fp8());
        }
    }
    match (modes.contains(&true), modes.contains(&false)) {
        (true, true) => Err(Error::malformed(
            "one graph cannot call kernels of both float8_e4m3 and float8_e4m3fn, as with the \
             vendor (NCC_EOCP001)",
        )),
        (true, false) => Ok(chip.with_legacy_fp8()),
        (false, _) => Ok(chip),
    }
}

/// The back end keeps its own tiles out of every bank that a kernel ever pins, which can leave
/// none. No other tile is alive in PSUM during a kernel, so where one pins any, all are pinned.
pub fn share_psum(kernel: &mut Kernel) -> Result<()> {
    let in_psum = |id: &BufferId| kernel.buffer(*id).space == Space::Psum;
    if !(0..kernel.pinned.len() as u32)
        .map(BufferId)
        .filter(in_psum)
        .any(|id| kernel.pin(id).is_some())
    {
        return Ok(());
    }
    let mut born = Vec::new();
    let mut last = vec![None; kernel.buffers.len()];
    for (at, statement) in kernel.statements.iter().enumerate() {
        statement.op.for_each_operand(|_, view| {
            if in_psum(&view.buffer)
                && kernel.pin(view.buffer).is_none()
                && last[view.buffer.index()].replace(at).is_none()
            {
                born.push((at, view.buffer));
            }
        });
    }
    kernel.pinned.resize(kernel.buffers.len(), None);
    let mut busy_until = [None; (Chip::PSUM_BYTES / Chip::PSUM_BANK_BYTES) as usize];
    let mut next = 0;
    for (at, id) in born {
        let banks = kernel
            .buffer(id)
            .bytes
            .div_ceil(Chip::PSUM_BANK_BYTES.into()) as usize;
        let is_free = |first: &usize| {
            busy_until
                .get(*first..first + banks)
                .is_some_and(|run| run.iter().all(|until| *until < Some(at)))
        };
        let first = (next..busy_until.len()).chain(0..next).find(is_free);
        let first = first.ok_or_else(|| {
            Error::unsupported("the graph's kernels need more PSUM than there is")
        })?;
        next = first + banks;
        busy_until[first..next].fill(last[id.index()]);
        kernel.pinned[id.index()] = Some(first as u32 * Chip::PSUM_BANK_BYTES);
    }
    Ok(())
}
