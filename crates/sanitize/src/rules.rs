//! Rules of the chip that the emulator has no need of, and so would let pass.

use foldhash::HashSet;
use opentrn_isa::Op;
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Effect, Memory};

use crate::finding::fold;
use crate::{Finding, Kind, Subject};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Breach {
    /// An operand's first partition, and how many it has.
    Start(usize, usize),
    TwoSourcesInPsum,
}

#[derive(Default)]
pub struct Rules {
    breaches: Vec<(Place, Breach)>,
    seen: HashSet<Place>,
}

/// An engine's lanes are wired to quadrants of 32 partitions, halves, or the whole.
fn misaligned(access: &Access) -> Option<Breach> {
    let pitch = access
        .memory
        .pitch()
        .filter(|_| matches!(access.memory, Memory::Sbuf(_) | Memory::Psum(_)))?;
    let first = access.start() / pitch;
    (!first.is_multiple_of(access.rows.next_power_of_two().max(32)))
        .then_some(Breach::Start(first, access.rows))
}

impl Rules {
    pub fn check(&mut self, subject: &Subject, effect: &Effect) {
        if !effect.in_lanes {
            return;
        }
        let mut operands = effect
            .reads
            .iter()
            .map(|(read, _)| read)
            .chain(&effect.write);
        let op = || {
            subject
                .program
                .instruction_at(effect.place)
                .map(|instruction| instruction.op)
        };
        let is_tensor_tensor =
            || matches!(op(), Some(Op::TensorTensor(_) | Op::TensorTensorBits(_)));
        let in_psum = effect
            .reads
            .iter()
            .filter(|(read, _)| matches!(read.memory, Memory::Psum(_)))
            .count();
        let breach = operands
            .find_map(misaligned)
            .or((in_psum > 1 && is_tensor_tensor()).then_some(Breach::TwoSourcesInPsum));
        self.breaches.extend(
            breach
                .filter(|_| self.seen.insert(effect.place))
                .map(|breach| (effect.place, breach)),
        );
    }

    pub fn describe(self, subject: &Subject) -> Vec<Finding> {
        let folded = fold(self.breaches, |(place, breach)| {
            (subject.likeness(*place), std::mem::discriminant(breach))
        });
        let describe = |((place, breach), repeats)| {
            let (message, help) = match breach {
                Breach::Start(first, rows) => (
                    format!(
                        "an operand of {} cannot start at partition {first}",
                        crate::render::count(rows, "partition")
                    ),
                    "up to 32 partitions start at a multiple of 32, up to 64 at 0 or 64, and \
                     more at 0",
                ),
                Breach::TwoSourcesInPsum => (
                    "both sources are in PSUM".into(),
                    "copy one of them to SBUF first",
                ),
            };
            let finding = Finding::new(
                Kind::Illegal,
                message,
                vec![subject.site(place, "the chip would not run this")],
            );
            Finding {
                help: vec![help.into()],
                repeats,
                ..finding
            }
        };
        folded.into_iter().map(describe).collect()
    }
}
