//! Splices a called kernel's statements into the graph's.

use opentrn_backend::ir::{
    BufferId, Chip, Dtype, Label, Op, Origin, OriginId, Space, Statement, StatementId,
};
use opentrn_hlo::{Error, Result};

use super::Tiler;
use crate::nest::{KernelCall, Program, ProgramStep};

impl Tiler<'_> {
    /// The kernel has SBUF to itself, and meets the graph in HBM.
    pub(super) fn splice(
        &mut self,
        KernelCall {
            kernel,
            inputs,
            outputs,
            origin,
            ..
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
        // The statements keep their lines in the kernel, and take the name of the call.
        let name = self.kernel.kernel().origin(*origin).name.clone();
        let named = |origin: &Origin| Origin {
            name: name.clone(),
            ..origin.clone()
        };
        let origins: Vec<OriginId> = (kernel.origins.iter())
            .map(|origin| self.kernel.origin(named(origin)))
            .collect();
        let mut labels = vec![Default::default()];
        labels.extend(kernel.labels.iter().skip(1).map(|label| {
            self.kernel.label(Label {
                origin: origins[label.origin.index()],
                ..label.clone()
            })
        }));
        let is_loop = |statement: &&Statement| matches!(statement.op, Op::Loop {});
        let loops = kernel.statements.iter().filter(is_loop).count() as u32;
        let mut ids: Vec<BufferId> = Vec::with_capacity(kernel.buffers.len());
        for buffer in &kernel.buffers {
            let space = match &buffer.space {
                Space::Input(n) => {
                    ids.push(self.evict(inputs[n.index()].buffer).buffer);
                    continue;
                }
                Space::Output(n) => {
                    ids.push(self.evict(outputs[n.index()].buffer).buffer);
                    continue;
                }
                Space::Pointer(to) => Space::Pointer(ids[to.index()]),
                other => other.clone(),
            };
            let partitions = buffer.partitions.into();
            let view = self
                .kernel
                .buffer(space, Dtype::U8, partitions, buffer.bytes);
            let spliced = self.kernel.buffer_mut(view.buffer);
            spliced.address = buffer.address;
            spliced.label = labels[buffer.label.index()];
            spliced.loops_before += buffer.loops_before.min(loops);
            ids.push(view.buffer);
        }
        let first = self.kernel.kernel().statements.len();
        for statement in &kernel.statements {
            let mut op = statement.op.clone();
            op.for_each_buffer_mut(|_, buffer| *buffer = ids[buffer.index()]);
            self.kernel.resume(origins[statement.origin.index()]);
            self.kernel.in_order(statement.in_order);
            match statement.engine {
                Some(engine) => self.kernel.push_on(engine, op),
                None => self.kernel.push(op),
            }
        }
        self.kernel.in_order(false);
        for pair in &kernel.waits {
            let [later, earlier] = pair.map(|id| StatementId::new(first + id.index()));
            self.kernel.wait_for(later, earlier);
        }
        Ok(())
    }
}

/// The chip, in the fp8 mode that the graph's kernels need. The graph itself handles fp8 as bits.
pub fn chip_for_kernels(program: &Program, chip: &'static Chip) -> Result<&'static Chip> {
    let mut modes = Vec::new();
    for step in &program.steps {
        let ProgramStep::Kernel(call) = step else {
            continue;
        };
        let kernel = &call.kernel;
        let mut has_e4m3 = false;
        let cores = std::iter::once(kernel).chain(&call.partner);
        for statement in cores.flat_map(|core| &core.statements) {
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
