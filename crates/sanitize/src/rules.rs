//! Rules of the chip that the emulator has no need of, and so would let pass. The rules
//! themselves are in [`opentrn_isa::rules`].

use foldhash::HashSet;
use opentrn_isa::{Address, Op, rules};
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Effect, Memory};

use crate::finding::fold;
use crate::{Finding, Kind, Subject};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Breach {
    /// An operand's first partition, and how many it has.
    Start(usize, usize),
    TwoSourcesInPsum,
    /// The first partitions of two sources in SBUF.
    SourcesApart(u32, u32),
}

#[derive(Default)]
pub struct Rules {
    breaches: Vec<(Place, Breach)>,
    seen: HashSet<Place>,
}

/// The memory and first partition of an operand on the chip.
type Start = (opentrn_isa::Memory, u32);

fn start_of(access: &Access) -> Option<Start> {
    let memory = match access.memory {
        Memory::Sbuf(_) => opentrn_isa::Memory::Sbuf,
        Memory::Psum(_) => opentrn_isa::Memory::Psum,
        _ => return None,
    };
    Some((memory, (access.start() / access.memory.pitch()?) as u32))
}

fn misaligned(access: &Access) -> Option<Breach> {
    let (_, first) = start_of(access)?;
    (!rules::may_start_at(first, access.rows as u32))
        .then_some(Breach::Start(first as usize, access.rows))
}

/// An effect's reads may include the destination and values for each partition, so it is the
/// instruction that says which are its two whole sources.
fn between_sources(op: &Op) -> Option<Breach> {
    let addresses = match op {
        Op::TensorTensor(tiles)
        | Op::TensorTensorBits(tiles)
        | Op::AddBf16(tiles)
        | Op::SubtractBf16(tiles)
        | Op::MultiplyBf16(tiles)
        | Op::CopyPredicated(tiles)
        | Op::CastPredicated(tiles) => [tiles.src0.address, tiles.src1.address],
        Op::ScalarTensorTensor(tiles)
        | Op::ScalarTensorTensorBits(tiles)
        | Op::Scan(tiles)
        | Op::SelectReduce(tiles) => [tiles.src0.address, tiles.src1.address],
        _ => return None,
    };
    let [first, second] =
        addresses.map(|address| Address::place(address).map(|(memory, row, _)| (memory, row)));
    let (first, second) = first.zip(second)?;
    if !rules::can_read_together([first.0, second.0]) {
        return Some(Breach::TwoSourcesInPsum);
    }
    (!rules::sources_line_up(first, second)).then_some(Breach::SourcesApart(first.1, second.1))
}

impl Rules {
    pub fn check(&mut self, subject: &Subject, effect: &Effect) {
        if !effect.in_lanes {
            return;
        }
        let reads = || effect.reads.iter().map(|(read, _)| read);
        let breach = reads()
            .chain(&effect.write)
            .find_map(misaligned)
            .or_else(|| {
                let starts = || reads().filter_map(start_of);
                let first = starts().next()?;
                let too_many = !rules::can_read_together(starts().map(|(memory, _)| memory));
                let apart = starts().any(|other| !rules::sources_line_up(first, other));
                if !too_many && !apart {
                    return None;
                }
                match &subject.program.instruction_at(effect.place)?.op {
                    // These read nothing but one source and their values for each partition.
                    Op::TensorScalar(_) | Op::TensorScalarBits(_) | Op::Activate(_) => {
                        too_many.then_some(Breach::TwoSourcesInPsum)
                    }
                    op => between_sources(op),
                }
            });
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
                Breach::SourcesApart(first, second) => (
                    format!("the sources start at partitions {first} and {second} of SBUF"),
                    "copy one of them, so that both start at the same partition",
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
