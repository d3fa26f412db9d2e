//! What each operation reads and writes, and which of the reads each written element depends on.

use opentrn_isa::Register;
use opentrn_num::Element;
use smallvec::{SmallVec, smallvec};

use super::{Access, Memories, Queue};
use crate::Place;
use crate::error::Result;
use crate::machine::Machine;
use crate::memory::{Space, View};
use crate::operation::{
    Compute, Exchange, Kernel, Matmul, Operand, Operation, RegisterInput, Transfer, TransferKind, state,
};
use crate::variables::Span;

/// Which written elements depend on each element of a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Each byte is copied to the one at the same position.
    Bytes,
    /// The element at the same position.
    Each,
    /// All those of the same partition.
    Row,
    All,
    /// None: it is an address, an index or a condition.
    Address,
}

/// Reads, and the write that is made of them. An instruction may have several effects.
#[derive(Clone, Debug)]
pub struct Effect {
    /// The instruction, which for DMA is the one that started it.
    pub place: Place,
    /// `None` where the engine itself does the work.
    pub queue: Option<Queue>,
    pub reads: SmallVec<[(Access, Flow); 4]>,
    pub write: Option<Access>,
}

pub(crate) type Effects = SmallVec<[Effect; 1]>;
type Reads = SmallVec<[(Access, Flow); 4]>;

/// The flow from input `n`. The default is sound for any kernel.
fn flow(compute: &Compute, _n: usize, input: &View) -> Flow {
    let each = if input.len == compute.dst.len { Flow::Each } else { Flow::Row };
    match compute.kernel {
        Kernel::Move => Flow::Bytes,
        Kernel::Floats(_) | Kernel::Integers(_) | Kernel::Activate { .. } => each,
        _ => Flow::All,
    }
}

impl Machine<'_, '_> {
    /// Does `work`, and tells the observer before and after.
    #[inline]
    pub(crate) fn watched<R>(
        &mut self,
        effects: impl FnOnce(&Self) -> Effects,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let effects = self.observer.is_some().then(|| effects(self));
        if let (Some(observer), Some(effects)) = (&mut self.observer, &effects) {
            let memories = Memories { regions: &self.regions, simd: self.simd };
            effects.iter().for_each(|effect| observer.before(effect, &memories));
        }
        let result = work(self)?;
        if let (Some(observer), Some(effects)) = (&mut self.observer, &effects) {
            let memories = Memories { regions: &self.regions, simd: self.simd };
            effects.iter().for_each(|effect| observer.after(effect, &memories));
        }
        Ok(result)
    }

    /// An effect of the instruction or transfer that is running.
    pub(crate) fn effect(&self, reads: Reads, write: Option<Access>) -> Effect {
        Effect { place: self.running.0, queue: self.running.1, reads, write }
    }

    fn span(&self, span: &Span, element: Element) -> Access {
        Access::of_span(span, element, self.cores.len())
    }

    fn view(&self, view: &View, rows: usize) -> Access {
        Access::of_view(self.running.0.core, view, rows)
    }

    fn register(&self, register: Register) -> Access {
        Access::of_register(self.running.0.core, self.running.0.engine, register)
    }

    fn register_reads(&self, inputs: &[RegisterInput], flow: Flow) -> Reads {
        let halves = |input: &RegisterInput| match *input {
            RegisterInput::Constant(_) => [None; 2],
            RegisterInput::Registers(low, high) => [Some(low), high],
        };
        inputs.iter().flat_map(halves).flatten().map(|register| (self.register(register), flow)).collect()
    }

    pub(crate) fn effects_of_address(&self, span: &Span) -> Effects {
        smallvec![self.effect(smallvec![(self.span(span, Element::U8), Flow::Address)], None)]
    }

    pub(crate) fn effects_of_transfer(&self, Transfer { kind, sources, dst }: &Transfer) -> Effects {
        let flow = match *kind {
            TransferKind::Copy => Flow::Bytes,
            TransferKind::Combine(_) => Flow::Each,
            _ => Flow::All,
        };
        let reads = sources.iter().map(|side| (self.span(&side.span, side.element), flow));
        smallvec![self.effect(reads.collect(), Some(self.span(&dst.span, dst.element)))]
    }

    /// DMA is left out: it reports each transfer as it is carried out.
    pub(crate) fn effects_of(&self, operation: &Operation) -> Effects {
        match operation {
            Operation::Compute(compute) => self.effects_of_compute(compute),
            Operation::LoadWeights(load) => {
                let reads = self.inputs(&load.compute);
                smallvec![self.effect(reads, Some(Access::of_array(self.running.0.core, &load.tile)))]
            }
            Operation::Matmul(matmul) => self.effects_of_matmul(matmul),
            Operation::RangeCheck { addresses, base, size, partitions } => {
                let views = [Some(addresses), base.view(), size.view()].into_iter().flatten();
                smallvec![self.effect(views.map(|view| (self.view(view, *partitions), Flow::Address)).collect(), None)]
            }
            Operation::SetRegisters { targets, values, count } => {
                let set = |n: usize| {
                    self.effect(self.register_reads(&values[n..=n], Flow::Bytes), Some(self.register(targets[n])))
                };
                (0..*count).map(set).collect()
            }
            Operation::Alu(alu) => match alu.dst {
                None => smallvec![self.effect(self.register_reads(&alu.inputs, Flow::Address), None)],
                Some((low, high)) => {
                    let set =
                        |half| self.effect(self.register_reads(&alu.inputs, Flow::All), Some(self.register(half)));
                    [Some(low), high].into_iter().flatten().map(set).collect()
                }
            },
            Operation::Exchange { span, element, data, direction } => {
                let memory = self.span(span, *element);
                let count = memory.elements() * element.bytes().div_ceil(4);
                let registers = data.iter().take(count).map(|&number| self.register(Register(number)));
                match direction {
                    Exchange::Load => {
                        registers.map(|register| self.effect(smallvec![(memory, Flow::All)], Some(register))).collect()
                    }
                    Exchange::Store => {
                        smallvec![self.effect(registers.map(|register| (register, Flow::All)).collect(), Some(memory))]
                    }
                    Exchange::StoreConstants => smallvec![self.effect(Reads::new(), Some(memory))],
                }
            }
            _ => Effects::new(),
        }
    }

    fn inputs(&self, compute: &Compute) -> Reads {
        let views = compute.inputs.iter().map(Operand::view).enumerate().filter_map(|(n, view)| Some((n, view?)));
        views.map(|(n, view)| (self.view(view, compute.partitions), flow(compute, n, view))).collect()
    }

    fn effects_of_compute(&self, compute: &Compute) -> Effects {
        let reduces_lanes = matches!(compute.kernel, Kernel::LaneReduceFloats { .. } | Kernel::LaneReduceIntegers(_));
        let dst = self.view(&compute.dst, if reduces_lanes { 1 } else { compute.partitions });
        let mut effects: Effects = smallvec![self.effect(self.inputs(compute), Some(dst))];
        if let Kernel::Activate { reset, accumulate, .. } = compute.kernel
            && (reset || accumulate)
        {
            let total = self.view(&View::row(Space::State, Element::F32, state::ACCUMULATOR, 1), compute.partitions);
            let added = effects[0].reads.iter().filter(|_| accumulate).map(|&(access, _)| (access, Flow::Row));
            let reads = added.chain((!reset).then_some((total, Flow::Each))).collect();
            effects.push(self.effect(reads, Some(total)));
        }
        if matches!(compute.kernel, Kernel::Stream(kernel) if kernel.writes_accumulator()) {
            let total = View::row(Space::State, Element::F32, state::VECTOR_ACCUMULATOR, 1);
            let reads = effects[0].reads.iter().map(|&(access, _)| (access, Flow::Row)).collect();
            effects.push(self.effect(reads, Some(self.view(&total, compute.partitions))));
        }
        effects
    }

    fn effects_of_matmul(&self, matmul: &Matmul) -> Effects {
        let core = self.running.0.core;
        let Ok((loaded, _)) = self.cores[core].array.weights(&matmul.tile) else { return Effects::new() };
        let Ok(dst) = (if loaded.transpose { &matmul.moved } else { &matmul.sums }) else { return Effects::new() };
        let moving = self.view(&matmul.src, matmul.product.depth);
        let reads = smallvec![(moving, Flow::All), (Access::of_array(core, &matmul.tile), Flow::All)];
        smallvec![self.effect(reads, Some(self.view(dst, matmul.tile.columns.len())))]
    }
}
