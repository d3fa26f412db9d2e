//! What each operation reads and writes. A new operation needs one arm in `effects_of`; a new
//! computation, one in `flow`.

use std::cell::RefCell;

use opentrn_isa::{Chip, Register};
use opentrn_num::Element;
use smallvec::{SmallVec, smallvec};

use super::picks::{Pick, Rule};
use super::{Access, Flow, Memories, Observer, Queue, flow};
use crate::Place;
use crate::emulator::Emulator;
use crate::error::Result;
use crate::execute::{Held, plane};
use crate::memory::{Space, View};
use crate::operation::{
    AcrossRows, Computation, Compute, Exchange, LoadWeights, Matmul, Opening, Operand, Operation,
    QUAD, RegisterInput, Transfer, state,
};
use crate::plan::Use;
use crate::variables::Span;

/// Reads, and the write that is made of them. An instruction may have several effects.
#[derive(Clone, Debug)]
pub struct Effect {
    /// The instruction, which for DMA is the one that started it.
    pub place: Place,
    /// `None` where the engine itself does the work.
    pub queue: Option<Queue>,
    /// Whether the operands go through an engine's lanes, which are wired to fixed partitions. DMA,
    /// registers and custom operators reach any byte.
    pub in_lanes: bool,
    pub reads: SmallVec<[(Access, Flow); 4]>,
    pub write: Option<Access>,
    /// Whether it sets every bit of what it writes.
    pub writes_ones: bool,
}

pub(crate) type Effects = SmallVec<[Effect; 1]>;
type Reads = SmallVec<[(Access, Flow); 4]>;

impl Emulator<'_, '_> {
    /// Does `work`, and tells the observer before and after.
    #[inline]
    pub(crate) fn watched<R>(
        &mut self,
        effects: impl FnOnce(&Self) -> Effects,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        if self.host.observer.is_none() {
            return work(self);
        }
        let effects = effects(self);
        self.show(&effects, |observer, effect, memories| {
            observer.before(effect, memories)
        });
        let result = work(self)?;
        self.show(&effects, |observer, effect, memories| {
            observer.after(effect, memories)
        });
        Ok(result)
    }

    fn show(&mut self, effects: &Effects, event: impl Fn(&mut dyn Observer, &Effect, &Memories)) {
        let plan = RefCell::new(self.plan.as_mut());
        let memories = Memories {
            regions: &self.machine.regions,
            simd: self.host.simd,
            settle: &|span| {
                if let Some(plan) = plan.borrow_mut().as_mut() {
                    plan.settle_span(span, Use::Read);
                }
            },
        };
        if let Some(observer) = &mut self.host.observer {
            effects
                .iter()
                .for_each(|effect| event(*observer, effect, &memories));
        }
    }

    /// An effect of the instruction or transfer that is running.
    pub(crate) fn effect(&self, reads: Reads, write: Option<Access>) -> Effect {
        Effect {
            place: self.host.running.place,
            queue: self.host.running.queue,
            in_lanes: false,
            reads,
            write,
            writes_ones: false,
        }
    }

    fn effect_in_lanes(&self, reads: Reads, write: Option<Access>) -> Effect {
        Effect {
            in_lanes: true,
            ..self.effect(reads, write)
        }
    }

    fn span(&self, span: &Span, element: Element) -> Access {
        Access::of_span(span, element, self.machine.cores.len())
    }

    fn view(&self, view: &View, rows: usize) -> Access {
        Access::of_view(self.host.running.place.core, view, rows)
    }

    fn register(&self, register: Register) -> Access {
        Access::of_register(
            self.host.running.place.core,
            self.host.running.place.engine,
            register,
        )
    }

    fn register_reads(&self, inputs: &[RegisterInput], flow: Flow) -> Reads {
        let halves = |input: &RegisterInput| match *input {
            RegisterInput::Constant(_) => [None; 2],
            RegisterInput::Registers(low, high) => [Some(low), high],
        };
        inputs
            .iter()
            .flat_map(halves)
            .flatten()
            .map(|register| (self.register(register), flow))
            .collect()
    }

    /// Tells of the registers from which an operation takes its operands. They are read as it is
    /// issued.
    pub(crate) fn watch_operands(&mut self, operation: &Operation) {
        let (Operation::Late(late), Some(_)) = (operation, &self.host.observer) else {
            return;
        };
        let registers = (0..Chip::REGISTERS as u8).filter(|number| late.2 >> number & 1 == 1);
        let reads = registers
            .map(|number| (self.register(Register(number)), Flow::Address))
            .collect();
        let _ = self.watched(
            |emulator| smallvec![emulator.effect(reads, None)],
            |_| Ok(()),
        );
    }

    pub(crate) fn effects_of_address(&self, span: &Span) -> Effects {
        smallvec![self.effect(
            smallvec![(self.span(span, Element::U8), Flow::Address)],
            None
        )]
    }

    pub(crate) fn effects_of_transfer(
        &self,
        Transfer { kind, sources, dst }: &Transfer,
    ) -> Effects {
        let flow = flow::of_transfer(*kind, dst.span.stream.bytes());
        let reads = sources
            .iter()
            .map(|side| (self.span(&side.span, side.element), flow));
        smallvec![self.effect(reads.collect(), Some(self.span(&dst.span, dst.element)))]
    }

    /// DMA is left out: it reports each transfer as it is carried out.
    pub(crate) fn effects_of(&self, operation: &Operation) -> Effects {
        match operation {
            Operation::MatmulMx(compute, opening) => self.effects_of_matmul_mx(compute, *opening),
            Operation::Compute(compute) => self.effects_of_compute(compute),
            Operation::LoadWeights(load) => self.effects_of_load(load),
            Operation::Matmul(matmul) => self.effects_of_matmul(matmul),
            Operation::RangeCheck(check) => {
                let read = |view| (self.view(view, check.partitions), Flow::Address);
                smallvec![self.effect_in_lanes(check.views().map(read).collect(), None)]
            }
            Operation::SetRegisters {
                targets,
                values,
                count,
            } => {
                let set = |n: usize| {
                    self.effect(
                        self.register_reads(&values[n..=n], Flow::Bytes),
                        Some(self.register(targets[n])),
                    )
                };
                (0..*count).map(set).collect()
            }
            Operation::Alu(alu) => match alu.dst {
                None => {
                    smallvec![self.effect(self.register_reads(&alu.inputs, Flow::Address), None)]
                }
                Some((low, high)) => {
                    let set = |half| {
                        self.effect(
                            self.register_reads(&alu.inputs, Flow::All),
                            Some(self.register(half)),
                        )
                    };
                    [Some(low), high].into_iter().flatten().map(set).collect()
                }
            },
            Operation::Exchange {
                span,
                element,
                data,
                direction,
            } => {
                let memory = self.span(span, *element);
                let count = memory.elements() * element.bytes().div_ceil(4);
                let registers = data
                    .iter()
                    .take(count)
                    .map(|&number| self.register(Register(number)));
                match direction {
                    Exchange::Load => registers
                        .map(|register| self.effect(smallvec![(memory, Flow::All)], Some(register)))
                        .collect(),
                    Exchange::Store => {
                        smallvec![self.effect(
                            registers.map(|register| (register, Flow::All)).collect(),
                            Some(memory)
                        )]
                    }
                    Exchange::StoreConstants => smallvec![self.effect(Reads::new(), Some(memory))],
                }
            }
            _ => Effects::new(),
        }
    }

    fn selectors(&self) -> [u8; 32] {
        self.machine.cores[self.host.running.place.core].selectors
    }

    /// An operand of a computation, of which only one partition in sixteen takes part in `nonzero`.
    fn operand(&self, compute: &Compute, view: &View) -> Access {
        match compute.computation {
            Computation::Across(AcrossRows::Nonzero) => self
                .view(view, 1)
                .repeated_down(compute.partitions.div_ceil(16), 16),
            _ => self.view(view, compute.partitions),
        }
    }

    fn inputs(&self, compute: &Compute) -> Reads {
        // A generator that nobody seeded has a state all the same.
        let is_data =
            |view: &&View| view.space != Space::State || view.offset < state::GPSIMD_RANDOM;
        let input = |n: usize| {
            let view = compute.inputs[n].view().filter(is_data)?;
            Some((
                self.operand(compute, view),
                flow::of_input(compute, n, self.selectors())?,
            ))
        };
        // The vendor's compiler leaves the parameter as a null pointer for the functions that have
        // none.
        let count = match compute.computation {
            Computation::Activate { function, .. }
                if !self
                    .table(self.host.running.place.core, function)
                    .is_ok_and(|table| self.program.table(table).parametric) =>
            {
                3
            }
            _ => compute.inputs.len(),
        };
        (0..count).filter_map(input).collect()
    }

    fn effects_of_compute(&self, compute: &Compute) -> Effects {
        let mut dst = match compute.computation {
            Computation::Across(
                AcrossRows::LaneReduceFloats { .. } | AcrossRows::LaneReduceIntegers(_),
            ) => self.view(&compute.dst, 1),
            _ => self.operand(compute, &compute.dst),
        };
        let mut reads = self.inputs(compute);
        reads.extend(flow::of_kept(compute, self.selectors()).map(|flow| (dst, flow)));
        if let (
            Computation::Integers([None, None]) | Computation::Select { .. },
            Operand::Constant(bits),
        ) = (
            compute.computation,
            compute.inputs[usize::from(matches!(compute.computation, Computation::Select { .. }))],
        ) {
            dst.element = type_of_fill(dst.element, bits);
        }
        let mut effects: Effects = smallvec![self.effect_in_lanes(reads, Some(dst))];
        if let (Computation::Integers([None, None]), Operand::Constant(bits)) =
            (compute.computation, compute.inputs[0])
        {
            effects[0].writes_ones = bits.trailing_ones() as usize >= 8 * dst.element.bytes();
        }
        let total = |offset| {
            self.view(
                &View::row(Space::State, Element::F32, offset, 1),
                compute.partitions,
            )
        };
        let folded = effects[0].reads.iter().map(|&(access, flow)| match flow {
            Flow::Picked(_) => (access, flow),
            _ => (access, Flow::Row),
        });
        let (reads, total): (Reads, _) = match compute.computation {
            Computation::Activate {
                reset, accumulate, ..
            } if reset || accumulate => {
                let total = total(state::ACCUMULATOR);
                (
                    folded
                        .filter(|_| accumulate)
                        .chain((!reset).then_some((total, Flow::Each)))
                        .collect(),
                    total,
                )
            }
            Computation::Along(computation) if computation.writes_accumulator() => {
                let first = (0..compute.inputs.len())
                    .filter(|&n| flow::of_input(compute, n, self.selectors()).is_none());
                let first = first.filter_map(|n| {
                    Some((self.operand(compute, compute.inputs[n].view()?), Flow::Row))
                });
                (
                    folded.chain(first).collect(),
                    total(state::VECTOR_ACCUMULATOR),
                )
            }
            _ => return effects,
        };
        effects.push(self.effect_in_lanes(reads, Some(total)));
        effects
    }

    fn effects_of_load(&self, load: &LoadWeights) -> Effects {
        let moves_bits = load.transpose || load.second_plane.is_some();
        // A cell of the array has four bytes.
        let flow = if load.transpose && load.src.element.bytes() == 4 {
            Flow::Bytes
        } else {
            Flow::Each
        };
        let read = |plane: View| {
            let plane = if moves_bits { plane.raw() } else { plane };
            (self.view(&plane, load.tile.rows.len()), flow)
        };
        let reads = load.second_plane.into_iter().chain([load.src]).map(read);
        let cells = Access::of_array(self.host.running.place.core, &load.tile);
        smallvec![self.effect_in_lanes(reads.collect(), Some(cells))]
    }

    fn effects_of_matmul(&self, matmul: &Matmul) -> Effects {
        let core = self.host.running.place.core;
        let depth = matmul.tile.rows.len();
        let rows = matmul.tile.columns.len();
        let Ok((loaded, ..)) = self.machine.cores[core].array.weights(&matmul.tile) else {
            return Effects::new();
        };
        let Ok(view) = (if loaded.transpose {
            &matmul.moved
        } else {
            &matmul.sums
        }) else {
            return Effects::new();
        };
        let dst = self.view(view, rows);
        let picked = |rule| {
            Flow::Picked(Pick {
                rule,
                rows,
                width: view.len(),
            })
        };
        let weights = if loaded.transpose {
            picked(Rule::Permuted)
        } else {
            Flow::Crossed
        };
        let moving = (self.view(&matmul.src, depth), Flow::Column);
        let mut reads: Reads = smallvec![moving, (Access::of_array(core, &matmul.tile), weights)];
        reads.extend(
            matmul
                .second_plane
                .map(|plane| (self.view(&plane, depth), Flow::Column)),
        );
        reads.extend(
            (!loaded.transpose)
                .then(|| self.earlier_sums(view, rows, matmul.opening))
                .flatten(),
        );
        smallvec![self.effect_in_lanes(reads, Some(dst))]
    }

    fn effects_of_matmul_mx(&self, compute: &Compute, opening: Opening) -> Effects {
        let Computation::MatmulMx(product) = compute.computation else {
            return Effects::new();
        };
        let planes = |input: usize, flow| {
            let operand = compute.inputs[input]
                .view()
                .expect("a matmul has two operands");
            (0..QUAD).map(move |n| (self.view(&plane(operand, n), product.depth), flow))
        };
        let earlier = self.earlier_sums(&compute.dst, compute.partitions, opening);
        let reads = planes(0, Flow::Column)
            .chain(planes(1, Flow::Crossed))
            .chain(earlier);
        smallvec![self.effect_in_lanes(
            reads.collect(),
            Some(self.view(&compute.dst, compute.partitions))
        )]
    }

    /// What a matmul reads of its own destination.
    fn earlier_sums(&self, dst: &View, rows: usize, opening: Opening) -> Option<(Access, Flow)> {
        let core = self.host.running.place.core;
        let written = &self.machine.cores[core].written;
        let flow = match (opening.always_add, opening.fresh_banks) {
            (true, _) => Flow::Each,
            (false, 0) if written.held(dst, rows) == Held::All => Flow::Each,
            (false, 0) => {
                written.show(dst, rows, self.on_chip(core).regions[Space::State as usize]);
                Flow::Picked(Pick {
                    rule: Rule::Summed {
                        begun: written.begun(dst),
                    },
                    rows,
                    width: dst.len(),
                })
            }
            _ => return None,
        };
        Some((self.view(dst, rows), flow))
    }
}

/// A fill moves bits. Those of a NaN or an infinity are given the type in which they are one.
fn type_of_fill(raw: Element, bits: u64) -> Element {
    match raw.bytes() {
        4 if bits & 0x7fbf_ffff == 0x7f80_0000 => Element::F32,
        2 if bits & 0x7fbf == 0x7f80 => Element::Bf16,
        2 if bits & 0x7dff == 0x7c00 => Element::F16,
        _ => raw,
    }
}
