//! What operations do to memory and registers.

mod across;
mod collective;
mod dma;
mod exponential;
mod gather_transpose;
mod lists;
mod matmul;
mod microscaling;
mod registers;
mod rows;
mod streams;
mod unpack;
mod weights;

use std::ops::Range;

use opentrn_num::Lane;

pub(crate) use self::collective::Prepared;
pub(crate) use self::microscaling::plane;
pub(crate) use self::unpack::Packed;
pub(crate) use self::weights::Array;
use crate::decode::Table;
use crate::memory::{Buffer, Cursor, OnChip, Region, Stream};
use crate::operation::{Compute, Kernel, Operand};
use crate::shares::Share;

/// One thread's working memory.
#[derive(Default)]
pub(crate) struct Scratch {
    lanes: [Buffer; 3],
    staging: Buffer,
}

/// Work that threads can share.
#[derive(Clone, Copy)]
#[allow(
    clippy::large_enum_variant,
    reason = "jobs are not stored, and must not allocate"
)]
pub(crate) enum Job<'a> {
    Compute {
        compute: Compute,
        chip: OnChip<'a>,
        table: Option<&'a Table>,
        selectors: [u8; 32],
    },
    /// `splits` says that the writes overlap neither each other nor the reads.
    Copy {
        from: (Region<'a>, Stream),
        to: (Region<'a>, Stream),
        splits: bool,
    },
}

impl Job<'_> {
    /// The least work worth a thread's while, in processor cycles.
    const GRAIN: usize = 2000;

    /// Into how many parts it is worth splitting.
    pub fn parts(&self) -> usize {
        match self {
            Job::Compute { compute, .. } if compute.whole => 1,
            Job::Compute { compute, .. } => {
                (compute.cycles() / Self::GRAIN).min(compute.partitions / 4)
            }
            Job::Copy {
                from: (_, from),
                to: (_, to),
                splits: true,
            } => (to.bytes() / 16 + from.runs().max(to.runs())) / Self::GRAIN,
            Job::Copy { .. } => 1,
        }
    }

    pub fn run(&self, share: Share, scratch: &mut Scratch) {
        let share = share.of(match self {
            Job::Compute { compute, .. } => compute.partitions,
            Job::Copy { to, .. } => to.1.bytes(),
        });
        match self {
            _ if share.is_empty() => {}
            Job::Compute {
                compute,
                chip,
                table,
                selectors,
            } => {
                let work = Work {
                    compute,
                    chip: *chip,
                    rows: share,
                    scratch,
                };
                match compute.kernel {
                    Kernel::Matmul(product) => work.matmul(product),
                    Kernel::MatmulMx(product) => work.matmul_mx(product),
                    Kernel::Across(kernel) => work.across(kernel, selectors),
                    _ => work.each_block(*table),
                }
            }
            Job::Copy { from, to, .. } => {
                let [mut from, mut to] =
                    [from, to].map(|&(region, stream)| Cursor::after(region, stream, share.start));
                from.copy_to(&mut to, share.len());
            }
        }
    }
}

impl Compute {
    /// Elements in the longest row that it handles.
    fn width(&self) -> usize {
        self.inputs
            .iter()
            .map(Operand::len)
            .fold(self.dst.len(), usize::max)
    }

    /// A rough cost on the host.
    fn cycles(&self) -> usize {
        match self.kernel {
            Kernel::Matmul(product) => self.partitions * self.dst.len() * (product.depth + 8) / 16,
            Kernel::MatmulMx(product) => self.partitions * self.dst.len() * product.depth,
            Kernel::Move => self.partitions * (self.width() / 8 + 16),
            _ => self.partitions * (self.width() / 2 + 8),
        }
    }
}

/// Some rows of a [`Compute`].
struct Work<'a> {
    compute: &'a Compute,
    chip: OnChip<'a>,
    rows: Range<usize>,
    scratch: &'a mut Scratch,
}

/// Fills `out` with `rows` of `width` lanes, repeating an operand that has one element a row.
fn load<L: Lane>(
    operand: &Operand,
    chip: OnChip,
    rows: Range<usize>,
    width: usize,
    out: &mut [L],
    staging: &mut Buffer,
) {
    match operand {
        Operand::Constant(bits) => chip.simd.run(|| out.fill(constant(*bits))),
        Operand::View(view) if view.len() == width => view.read(chip, rows, out, width, staging),
        Operand::View(view) => {
            let column = &mut [L::default(); 128][..rows.len()];
            view.read(chip, rows, column, 1, staging);
            chip.simd.run(
                #[inline(always)]
                || {
                    out.chunks_mut(width)
                        .zip(column)
                        .for_each(|(row, value)| row.fill(*value))
                },
            );
        }
    }
}

fn constant<L: Lane>(bits: u64) -> L {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<L>()])
}
