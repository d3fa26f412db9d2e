//! Following uninitialized bytes, NaNs and infinities from where they arise to where they matter.
//!
//! Each byte has a label that names the instruction to blame. Most effects read only clean bytes,
//! and cost a glance at each operand. The others are worked out element by element.

mod describe;
mod finite;
mod flow;
mod labels;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use opentrn_neff::Location;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};
use opentrn_sim::observer::{Access, Effect, Flow, Memories, Memory};
use opentrn_sim::{Allocation, Place};

pub use self::finite::is_finite;
use self::labels::{Labels, Shadow};
use crate::shadow::{Extent, Hull, entry, number_of};
use crate::{Scope, Subject};

/// Where labels meet, the highest wins: uninitialized data over NaNs, and the earlier origin over
/// the later.
type Label = u32;
const CLEAN: Label = 0;
/// From an input, so no instruction made it.
const GIVEN_INFINITY: Label = 1;
const GIVEN_NAN: Label = 2;
/// The labels of later origins count down from these two.
const FIRST_MADE: Label = (1 << 31) - 1;
const FIRST_UNINITIALIZED: Label = FRESH - 1;
/// Neither written nor read yet.
const FRESH: Label = Label::MAX;

/// Elements of an input that are labelled at once. The number is a guess.
const CHUNK: usize = 1 << 14;

/// The first time that an instruction read what nothing had written.
struct FreshRead {
    place: Place,
    memory: Memory,
    hull: Hull,
}

/// The first time that an instruction made a value that is not finite.
struct Made {
    place: Place,
    value: f32,
    access: Access,
    element: usize,
}

pub struct Taint {
    cores: usize,
    simd: Simd,
    scope: Scope,
    /// Whether a predicate or an index has chosen among uninitialized elements.
    has_picked: bool,
    shadows: Vec<Option<Shadow>>,
    /// For each effect under way, the labels that it writes, unless all are clean.
    pending: VecDeque<Option<Labels>>,
    fresh_reads: Vec<FreshRead>,
    made: Vec<Made>,
    /// By instruction, and by whether it is for uninitialized data.
    known: HashMap<(Place, bool), Label>,
    /// The instructions that took an address from uninitialized data, and the label of that.
    addresses: Vec<(Place, Label)>,
    addressed: HashSet<Place>,
}

impl Taint {
    pub fn new(
        subject: &Subject,
        inputs: &[&[u8]],
        outputs: &[&mut [u8]],
        simd: Simd,
        scope: Scope,
    ) -> Taint {
        let (shadows, pending, fresh_reads, made, known, addresses, addressed) = Default::default();
        let cores = subject.program.core_count();
        let mut taint = Taint {
            cores,
            simd,
            scope,
            has_picked: false,
            shadows,
            pending,
            fresh_reads,
            made,
            known,
            addresses,
            addressed,
        };
        for (memory, allocation) in subject.program.allocations() {
            let given = match allocation {
                Allocation::Input(n) => inputs.get(n).map(|bytes| (&subject.inputs[n], *bytes)),
                Allocation::Output(n) if subject.outputs[n].alias.is_some() => {
                    outputs.get(n).map(|bytes| (&subject.outputs[n], &**bytes))
                }
                Allocation::Constant => None,
                _ => continue,
            };
            *entry(&mut taint.shadows, number_of(memory, cores)) = Some(Shadow::new(memory, CLEAN));
            let given = given.filter(|_| scope == Scope::All);
            if let Some((Some(element), bytes)) =
                given.map(|(tensor, bytes)| (tensor.dtype.stored_element(), bytes))
            {
                taint.label_given(memory, element, bytes);
            }
        }
        taint
    }

    fn label_given(&mut self, memory: Memory, element: Element, bytes: &[u8]) {
        let simd = self.simd;
        let size = element.bytes();
        for (n, chunk) in bytes
            .chunks(CHUNK * size)
            .enumerate()
            .filter(|(_, chunk)| !is_finite(simd, element, chunk))
        {
            let mut values = vec![0.0; chunk.len() / size];
            f32::widen(simd, element, chunk, &mut values);
            let label = |value: &f32| {
                [CLEAN, GIVEN_INFINITY, GIVEN_NAN]
                    [usize::from(!value.is_finite()) + usize::from(value.is_nan())]
            };
            let labels = Labels {
                unit: size,
                values: values.iter().map(label).collect(),
            };
            self.shadow(memory).store(
                &Access::new(memory, element, n * CHUNK * size, values.len() * size, &[]),
                &labels,
            );
        }
    }

    #[inline]
    fn shadow(&mut self, memory: Memory) -> &mut Shadow {
        entry(&mut self.shadows, number_of(memory, self.cores))
            .get_or_insert_with(|| Shadow::new(memory, FRESH))
    }

    pub fn fresh_readers(&self) -> HashSet<Place> {
        self.fresh_reads.iter().map(|read| read.place).collect()
    }

    /// Whether other values could send uninitialized data elsewhere.
    pub fn depends_on_values(&self) -> bool {
        self.has_picked
    }

    pub fn before(&mut self, effect: &Effect, memories: &Memories) {
        let mut result: Option<Labels> = None;
        for (read, flow) in effect.reads.iter().filter(|(read, _)| read.run() > 0) {
            let extent = Extent::of(read);
            let Some(grain) = self.shadow(read.memory).grain(&extent) else {
                continue;
            };
            let write = effect
                .write
                .filter(|write| write.run() > 0 && !matches!(flow, Flow::Address));
            let unit = match (flow, &write) {
                (Flow::Bytes, Some(write)) if effect.reads.len() == 1 => {
                    labels::common_unit(grain, [read, write])
                }
                _ => read.element.bytes(),
            };
            let mut labels = self.shadow(read.memory).load(read, unit);
            match write {
                Some(write) => {
                    self.has_picked |= matches!(flow, Flow::Picked(pick) if !pick.is_fixed())
                        && flow::highest(&labels.values) > FIRST_MADE;
                    let mut moved = flow::apply(labels, effect, (read, flow), &write, memories);
                    self.blame_fresh(&mut moved.values, effect.place, read.memory, &extent);
                    match &mut result {
                        Some(result) => flow::merge(&mut result.values, &moved.values),
                        None => result = Some(moved),
                    }
                }
                None if matches!(flow, Flow::Address) => {
                    self.blame_fresh(&mut labels.values, effect.place, read.memory, &extent);
                    let worst = flow::highest(&labels.values);
                    if worst > FIRST_MADE && self.addressed.insert(effect.place) {
                        self.addresses.push((effect.place, worst));
                    }
                }
                None => {}
            }
        }
        self.pending.push_back(result);
    }

    /// Gives fresh bytes the label of the instruction that is the first to use them.
    fn blame_fresh(&mut self, labels: &mut [Label], place: Place, memory: Memory, extent: &Extent) {
        if flow::highest(labels) != FRESH {
            return;
        }
        let unused = FIRST_UNINITIALIZED - self.fresh_reads.len() as Label;
        let label = *self.known.entry((place, true)).or_insert(unused);
        if label == unused {
            let hull = self.shadow(memory).hull_of(extent, FRESH);
            self.fresh_reads.push(FreshRead {
                place,
                memory,
                hull,
            });
        }
        labels
            .iter_mut()
            .for_each(|each| *each = if *each == FRESH { label } else { *each });
    }

    pub fn after(&mut self, subject: &Subject, effect: &Effect, memories: &Memories) {
        let mut labels = self.pending.pop_front().flatten();
        let Some(write) = effect.write.as_ref().filter(|write| write.run() > 0) else {
            return;
        };
        let extent = Extent::of(write);
        let element = write.element;
        if stands_for_new_tensor(subject, effect) {
            let shadow = self.shadow(write.memory);
            shadow.clear(&extent);
            return shadow.store(
                write,
                &Labels {
                    unit: write.run(),
                    values: vec![FRESH; write.runs()],
                },
            );
        }
        if element.is_float() && self.scope == Scope::All {
            let mut finite = true;
            memories.for_each_run(&extent.as_access(write), |bytes| {
                finite &= is_finite(self.simd, element, bytes)
            });
            match &mut labels {
                Some(labels) if finite => {
                    labels.values.iter_mut().for_each(|label| {
                        *label = if *label > FIRST_MADE { *label } else { CLEAN }
                    });
                }
                None if finite => {}
                _ => {
                    let clean = || Labels {
                        unit: element.bytes(),
                        values: vec![CLEAN; write.elements()],
                    };
                    self.blame_values(
                        labels.get_or_insert_with(clean),
                        effect.place,
                        write,
                        memories,
                    );
                }
            }
        }
        let shadow = self.shadow(write.memory);
        shadow.clear(&extent);
        labels
            .filter(|labels| flow::highest(&labels.values) != CLEAN)
            .inspect(|labels| shadow.store(write, labels));
    }

    /// Clears the labels of finite results, and blames this instruction for the others unless an
    /// earlier one has it.
    fn blame_values(
        &mut self,
        labels: &mut Labels,
        place: Place,
        write: &Access,
        memories: &Memories,
    ) {
        let values = memories.values::<f32>(write).unwrap_or_default();
        let mut own = None;
        if labels.values.len() != values.len() {
            return;
        }
        for (element, (label, &value)) in labels.values.iter_mut().zip(&values).enumerate() {
            *label = match *label {
                label if label > FIRST_MADE => label,
                _ if value.is_finite() => CLEAN,
                label if label > GIVEN_INFINITY || label == GIVEN_INFINITY && !value.is_nan() => {
                    label
                }
                _ => *own.get_or_insert_with(|| {
                    *self.known.entry((place, false)).or_insert_with(|| {
                        self.made.push(Made {
                            place,
                            value,
                            access: *write,
                            element,
                        });
                        FIRST_MADE + 1 - self.made.len() as Label
                    })
                }),
            };
        }
    }
}

/// Whether this is a fill that the compiler added only to poison a tile.
fn stands_for_new_tensor(subject: &Subject, effect: &Effect) -> bool {
    // The first test spares most programs the decoding of their debug info.
    effect.writes_ones
        && subject
            .sources
            .location(effect.place)
            .is_some_and(|location| location.kind == Location::UNINITIALIZED)
}
