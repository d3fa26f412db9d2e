//! What operations do to memory and registers.
//!
//! A computation widens a block of rows to fp32 or 64-bit lanes, works on those, and narrows the
//! result. Decoding has checked every operand's bounds. No row's result depends on how the rows are
//! cut into blocks or shared among threads, so the bits are the same for any number of threads.

mod across;
mod activate;
mod arithmetic;
mod collective;
mod dma;
mod exponential;
mod gather_transpose;
mod lists;
mod look;
mod ramps;
mod registers;
mod rows;
mod searches;
mod streams;
mod tensor;
mod transfer;
mod transpose;
mod unpack;

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_num::Lane;
use opentrn_num::simd::{Simd, Stretch, Workspace};

pub(crate) use self::collective::Prepared;
pub(crate) use self::look::{Answer, Question};
pub(crate) use self::registers::load_registers;
pub(crate) use self::rows::{Places, run_rows};
pub(crate) use self::tensor::{Array, Held, Placed, Written, multiply, plane};
pub(crate) use self::unpack::Packed;

use crate::decode::Table;
use crate::host::Share;
use crate::memory::{Buffer, ByteStream, Cursor, OnChip, Region, Rows, View};
use crate::operation::{Computation, Compute, Operand};

/// One thread's working memory.
#[derive(Default)]
pub(crate) struct Scratch {
    lanes: [Buffer; 3],
    staging: Buffer,
    /// Those of a chain's steps that never reach the chip's memory.
    pub results: Buffer,
    matmul: Workspace,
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
    Copy {
        from: (Region<'a>, ByteStream),
        to: (Region<'a>, ByteStream),
    },
}

impl Job<'_> {
    /// The least work worth a thread's while, in processor cycles. The number is a guess.
    const GRAIN: usize = 2000;

    /// Into how many parts it is worth splitting.
    pub fn parts(&self) -> usize {
        match self {
            Job::Compute { compute, .. } => {
                let most = match compute.is_cut_by_columns() {
                    true => compute.dst.len() / Stretch::SHORTEST,
                    false => compute.partitions / 4,
                };
                (compute.cycles() / Self::GRAIN).min(most)
            }
            Job::Copy {
                from: (_, from),
                to: (_, to),
            } => (to.bytes() / 16 + from.runs().max(to.runs())) / Self::GRAIN,
        }
    }

    /// Whether no share of it touches a byte that another share writes.
    pub fn has_separate_shares(&self) -> bool {
        match self {
            Job::Compute { compute, .. } => compute.has_separate_rows(),
            Job::Copy { from, to } => !from.0.overlaps(to.0) && to.1.is_disjoint(),
        }
    }

    pub fn run(&self, share: Share, scratch: &mut Scratch) {
        if let Job::Compute { compute, chip, .. } = self
            && let Computation::Matmul(_) = compute.computation
        {
            let [rows, columns] = compute.part_of_matmul(share);
            let portion = Portion {
                compute,
                chip: *chip,
                rows,
                scratch,
            };
            return portion.matmul(columns);
        }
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
                let portion = Portion {
                    compute,
                    chip: *chip,
                    rows: share,
                    scratch,
                };
                match compute.computation {
                    Computation::MatmulMx(_) => portion.by_cells(),
                    Computation::Transposition { depth, is_identity } => {
                        portion.transposition(depth, is_identity)
                    }
                    Computation::Across(computation) => portion.across(computation, selectors),
                    _ => portion.each_block(*table),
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
    pub fn width(&self) -> usize {
        self.inputs
            .iter()
            .map(Operand::len)
            .fold(self.dst.len(), usize::max)
    }

    /// The partitions of each input.
    pub fn input_rows(&self) -> usize {
        match self.computation {
            Computation::Matmul(product) | Computation::MatmulMx(product) => product.depth,
            Computation::Transposition { depth, .. } => depth,
            _ => self.partitions,
        }
    }

    /// Beside its operands, row `n` of a computation touches only its own row of the engines'
    /// state.
    pub fn has_separate_rows(&self) -> bool {
        let dst = &self.dst;
        let written = dst.extent();
        let is_product = matches!(
            self.computation,
            Computation::Matmul(_) | Computation::MatmulMx(_) | Computation::Transposition { .. }
        );
        let is_harmless = |input: &View| {
            let read = input.extent();
            let width = read.end.max(written.end) - read.start.min(written.start);
            let shift = usize::from(input.partition.abs_diff(dst.partition));
            let are_columns_apart = read.end <= written.start || written.end <= read.start;
            // Every row of a product reads all rows of its inputs.
            let are_rows_apart = !is_product && (shift == 0 || shift >= self.partitions);
            width <= dst.space.stride() as i64 && (are_columns_apart || are_rows_apart)
        };
        let inputs = self.inputs.iter().filter_map(Operand::view);
        let fits_its_row = written.end - written.start <= dst.space.stride() as i64;
        !self.whole
            && fits_its_row
            && inputs
                .filter(|input| input.space == dst.space)
                .all(is_harmless)
    }

    /// A rough cost on the host.
    pub fn cycles(&self) -> usize {
        match self.computation {
            Computation::Matmul(product) if self.inputs[2].view().is_some() => {
                self.partitions * self.dst.len() * product.depth / 3
            }
            // Reading an operand costs as much as two more rows of the other.
            Computation::Matmul(product) => {
                (self.partitions + 2) * (self.dst.len() + 2) * (product.depth + 4) / 16
            }
            Computation::Transposition { .. } => self.partitions * self.dst.len() / 8,
            Computation::MatmulMx(product) => self.partitions * self.dst.len() * product.depth,
            Computation::Move => self.partitions * (self.width() / 8 + 16),
            _ => self.partitions * (self.width() / 2 + 8),
        }
    }
}

/// Some rows of a [`Compute`].
struct Portion<'a> {
    compute: &'a Compute,
    chip: OnChip<'a>,
    rows: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Operand {
    /// Where it lies on the chip. A constant has no rows.
    fn place<'a>(&self, chip: OnChip<'a>) -> Rows<'a> {
        let nowhere = Rows {
            region: Region::shared(&[]),
            start: 0,
            pitch: 0,
        };
        self.view().map_or(nowhere, |view| Rows::of(chip, view))
    }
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
    let place = operand.place(chip);
    load_from(operand, place, chip.simd, rows, width, out, staging);
}

/// [`load`], from wherever `place` says that the operand's view lies.
fn load_from<L: Lane>(
    operand: &Operand,
    place: Rows,
    simd: Simd,
    rows: Range<usize>,
    width: usize,
    out: &mut [L],
    staging: &mut Buffer,
) {
    match operand {
        Operand::Constant(bits) => simd.run(
            #[inline(always)]
            || out.fill(constant(*bits)),
        ),
        Operand::View(view) if view.len() == width => {
            place.read(view, simd, rows, out, width, staging)
        }
        Operand::View(view) => {
            let column = &mut [L::default(); Chip::PARTITIONS][..rows.len()];
            place.read(view, simd, rows, column, 1, staging);
            simd.run(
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
