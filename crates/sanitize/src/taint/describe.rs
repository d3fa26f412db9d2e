//! The labels that reached an output or an address, in words.

use std::collections::BTreeMap;

use foldhash::HashSet;
use opentrn_neff::Tensor;
use opentrn_num::Lane;
use opentrn_sim::observer::Memory;
use opentrn_sim::{Allocation, Place};

use super::{
    CHUNK, CLEAN, FIRST_MADE, FIRST_UNINITIALIZED, FRESH, FreshRead, GIVEN_NAN, Label, Made, Taint,
    is_finite,
};
use crate::finding::fold;
use crate::render::count;
use crate::shadow::{Extent, Hull};
use crate::{Finding, Kind, Scope, Severity, Subject};

/// The elements of an output that have one label.
#[derive(Clone, Copy)]
struct Reach {
    first: usize,
    last: usize,
    count: usize,
}

/// By label, so the earliest origin comes last.
#[derive(Default)]
struct Reaches(BTreeMap<Label, Reach>);

impl Reaches {
    /// Elements come in rising order.
    fn add(&mut self, label: Label, first: usize, last: usize) {
        let reach = self.0.entry(label).or_insert(Reach {
            first,
            last: first,
            count: 1,
        });
        reach.count += last + 1 - first.max(reach.last + 1).min(last + 1);
        reach.last = last;
    }
}

impl Reach {
    fn describe(self, tensor: &Tensor) -> String {
        let mut rest = self.first;
        let mut index = Vec::from_iter(tensor.shape.iter().rev().map(|&size| {
            let coordinate = rest % size;
            rest /= size;
            coordinate
        }));
        index.reverse();
        let all = tensor.bytes() / tensor.dtype.size();
        format!(
            "{} of its {}, the first at {index:?}",
            self.count,
            count(all, "element")
        )
    }
}

impl Taint {
    /// `outputs` are there if the program ran to its end. `racing` instructions are blamed for
    /// nothing.
    pub fn describe(
        mut self,
        subject: &Subject,
        outputs: Option<&[&mut [u8]]>,
        racing: &HashSet<Place>,
    ) -> Vec<Finding> {
        let is_settled = |taint: &Taint, label| !racing.contains(&taint.fresh_read(label).place);
        let addresses = self
            .addresses
            .iter()
            .filter(|&&(_, label)| is_settled(&self, label));
        let addresses = fold(addresses, |(place, _)| subject.likeness(*place)).into_iter();
        let mut found = Vec::from_iter(addresses.map(|(&(place, label), repeats)| {
            let message =
                "uninitialized data is used as an address, an operand or a condition".into();
            let mut finding = Finding {
                repeats,
                ..self.uninitialized(subject, label, message)
            };
            finding.sites.extend(
                (place != self.fresh_read(label).place)
                    .then(|| subject.site(place, "and it is used here")),
            );
            finding
        }));
        let mut unwritten = Vec::new();
        let mut tainted = Vec::new();
        let mut strange = Vec::new();
        for (memory, allocation) in subject.program.allocations() {
            let (Allocation::Output(n), Some(outputs)) = (allocation, outputs) else {
                continue;
            };
            let tensor = &subject.outputs[n];
            let mut reaches = Reaches::default();
            self.survey(memory, tensor, outputs[n], &mut reaches);
            for (label, reach) in reaches.0.into_iter().rev() {
                match label {
                    FRESH => unwritten.push(never_written(subject, memory, tensor, reach)),
                    _ if label > FIRST_MADE => {
                        tainted.extend(is_settled(&self, label).then_some((label, tensor, reach)))
                    }
                    _ => strange.push((label, tensor, reach)),
                }
            }
        }
        found.extend(unwritten);
        let tainted = fold(tainted, |&(label, ..)| {
            subject.likeness(self.fresh_read(label).place)
        });
        found.extend(
            tainted
                .into_iter()
                .map(|((label, tensor, reach), repeats)| {
                    let message = format!("uninitialized data reaches output {:?}", tensor.name);
                    let notes = vec![format!("it reaches {}", reach.describe(tensor))];
                    Finding {
                        notes,
                        repeats,
                        ..self.uninitialized(subject, label, message)
                    }
                }),
        );
        strange.sort_by_key(|&(label, ..)| std::cmp::Reverse(label));
        let strange = fold(strange, |&(label, ..)| {
            self.made(label).map(|made| subject.likeness(made.place))
        });
        let strange = strange.into_iter();
        found.extend(strange.map(|((label, tensor, reach), repeats)| Finding {
            repeats,
            ..self.nan(subject, label, tensor, reach)
        }));
        found
    }

    /// Finds the elements of an output that are uninitialized, or not finite by the program's own
    /// doing.
    fn survey(&mut self, memory: Memory, tensor: &Tensor, bytes: &[u8], reaches: &mut Reaches) {
        let seeks_nans = self.scope == Scope::All;
        let simd = self.simd;
        let size = tensor.dtype.size();
        let shadow = &*self.shadow(memory);
        shadow.for_each_piece(&Extent::new(0, bytes.len(), &[]), |label, piece| {
            if label > FIRST_MADE {
                reaches.add(label, piece.start / size, (piece.end - 1) / size);
            }
        });
        let Some(element) = tensor.dtype.stored_element().filter(|_| seeks_nans) else {
            return;
        };
        for (n, chunk) in bytes
            .chunks(CHUNK * size)
            .enumerate()
            .filter(|(_, chunk)| !is_finite(simd, element, chunk))
        {
            let mut values = vec![0f32; chunk.len() / size];
            f32::widen(simd, element, chunk, &mut values);
            let access = opentrn_sim::observer::Access::new(
                memory,
                element,
                n * CHUNK * size,
                chunk.len(),
                &[],
            );
            for ((at, value), label) in (n * CHUNK..)
                .zip(values)
                .zip(shadow.load(&access, size).values)
            {
                if !value.is_finite()
                    && (label == CLEAN || (GIVEN_NAN + 1..=FIRST_MADE).contains(&label))
                {
                    reaches.add(label, at, at);
                }
            }
        }
    }

    fn fresh_read(&self, label: Label) -> &FreshRead {
        &self.fresh_reads[(FIRST_UNINITIALIZED - label) as usize]
    }

    fn made(&self, label: Label) -> Option<&Made> {
        self.made.get((FIRST_MADE - label) as usize)
    }

    fn uninitialized(&self, subject: &Subject, label: Label, message: String) -> Finding {
        let &FreshRead {
            place,
            memory,
            hull,
        } = self.fresh_read(label);
        let (label, help) = match (memory, place.engine) {
            (Memory::Psum(_), opentrn_isa::Engine::Pe) => (
                "this may add to what an earlier program left in PSUM",
                "set `begin=1` on the first matmul into each bank",
            ),
            (Memory::Latches(_), _) => (
                "this reads engine state that nothing has set",
                "load or reset that state first",
            ),
            (Memory::Registers(..), _) => (
                "this reads a register that nothing has set",
                "set it first, with `move`",
            ),
            _ => (
                "this reads bytes that nothing has written",
                "write them first, or leave them out of the operand",
            ),
        };
        let finding = Finding::new(
            Kind::Uninitialized,
            message,
            vec![subject.site(place, label)],
        );
        Finding {
            bytes: Some(subject.bytes(memory, hull)),
            help: vec![help.into()],
            ..finding
        }
    }

    fn nan(&self, subject: &Subject, label: Label, tensor: &Tensor, reach: Reach) -> Finding {
        let notes = vec![format!("it reaches {}", reach.describe(tensor))];
        let Some(Made {
            place,
            value,
            access,
            element,
        }) = self.made(label)
        else {
            let message = format!(
                "output {:?} holds a NaN or an infinity from a constant or from integer bits",
                tensor.name
            );
            return Finding {
                notes,
                ..Finding::new(Kind::Nan, message, vec![])
            };
        };
        let what = if value.is_nan() {
            "a NaN"
        } else {
            "an infinity"
        };
        let message = format!("{what} arises here and reaches output {:?}", tensor.name);
        let size = access.element.bytes();
        let mut done = 0;
        let mut position = 0;
        access.for_each_run(|at| {
            if (done..done + access.run()).contains(&(element * size)) {
                position = at + element * size - done;
            }
            done += access.run();
        });
        let (row, start) = access
            .memory
            .pitch()
            .map_or((0, position), |pitch| (position / pitch, position % pitch));
        let bytes = Some(subject.bytes(
            access.memory,
            Hull {
                rows: 1 << row,
                start,
                end: start + size,
            },
        ));
        Finding {
            notes,
            bytes,
            ..Finding::new(
                Kind::Nan,
                message,
                vec![subject.site(*place, format!("this makes {value}"))],
            )
        }
    }
}

fn never_written(subject: &Subject, memory: Memory, tensor: &Tensor, reach: Reach) -> Finding {
    let size = tensor.dtype.size();
    let part = if reach.count * size == tensor.bytes() {
        ""
    } else {
        "part of "
    };
    let finding = Finding::new(
        Kind::Uninitialized,
        format!("{part}output {:?} is never written", tensor.name),
        vec![],
    );
    let bytes = subject.bytes(
        memory,
        Hull::flat(reach.first * size, (reach.last + 1 - reach.first) * size),
    );
    let notes = vec![format!("this leaves {}", reach.describe(tensor))];
    Finding {
        severity: Severity::Warning,
        bytes: Some(bytes),
        notes,
        ..finding
    }
}
