//! What the chips refuse to run, each rule once.
//!
//! NKI's checks, the back end's verifier and the sanitizer all ask here, and
//! differ only in how they word a breach. The rules and limits are those of the NKI documentation.
//! Where it leaves room, the vendor's NEFFs decide, and the rule says what they show.

use std::ops::RangeInclusive;

use crate::{AluOp, Chip, Dtype, Engine, Generation, Memory};

/// The partitions that share a group of an engine's lanes.
pub const QUADRANT: u32 = 32;
/// The partitions that one of GpSimd's eight cores serves.
pub const GPSIMD_PARTITIONS: u32 = 16;
/// An access pattern has 16 bits for each count.
pub const MOST_COUNT: u32 = u16::MAX as u32;
/// An access pattern has 16 bits for each step, with its sign.
pub const MOST_STEP: u32 = i16::MAX as u32;
/// The bytes of one cell of PSUM, at which a transpose's result and a tile start.
pub const PSUM_CELL_BYTES: u32 = 4;
/// The elements between the two planes of a double-row source are a multiple of this.
pub const PLANE_ALIGNMENT: u32 = 16;
/// The entries of the table that one `gather` reads.
pub const GATHER_TABLE_ENTRIES: u32 = 512;
/// How many elements of a partition `max8`, `find_index8` and `match_replace8` search.
pub const SEARCHED_ELEMENTS: RangeInclusive<u64> = 8..=16384;
/// The sources that one transfer can add up.
pub const MOST_SUMMED_SOURCES: usize = 16;
/// The longest run of a transfer whose descriptors DGE makes.
pub const MOST_DGE_RUN_BYTES: u32 = 1 << 16;
/// The loops around that run, among which the partitions count as one.
pub const MOST_DGE_LOOPS: usize = 2;

/// An engine's lanes are wired to quadrants, to halves or to all partitions. So an operand of so
/// many partitions starts at a multiple of this.
pub fn start_alignment(partitions: u32) -> u32 {
    partitions.next_power_of_two().max(QUADRANT)
}

pub fn may_start_at(first_partition: u32, partitions: u32) -> bool {
    first_partition.is_multiple_of(start_alignment(partitions))
}

/// Whether one loop of an access pattern can hold this. A single round takes no step.
pub const fn is_countable(count: u64, step: i64) -> bool {
    count == 1 || (count <= MOST_COUNT as u64 && step.unsigned_abs() <= MOST_STEP as u64)
}

/// Whether the engine can read and write PSUM. No transfer can.
pub const fn reaches_psum(engine: Engine) -> bool {
    matches!(engine, Engine::Pe | Engine::Act | Engine::Dve)
}

/// Whether one instruction can read operands in these memories: PSUM has one port for it.
///
/// A value for each partition counts like any source. The vendor's programs read those from PSUM
/// too, but never together with another operand there.
pub fn can_read_together(sources: impl IntoIterator<Item = Memory>) -> bool {
    let in_psum = sources.into_iter().filter(|&each| each == Memory::Psum);
    in_psum.count() <= 1
}

/// Whether two whole sources, each a memory and a first partition, can be combined: two in SBUF
/// start at the same partition.
///
/// The vendor's programs keep this for every pair of tiles. They do start a value for each
/// partition, or a source in PSUM, elsewhere.
pub fn sources_line_up(first: (Memory, u32), second: (Memory, u32)) -> bool {
    first.0 == Memory::Psum || second.0 == Memory::Psum || first.1 == second.1
}

/// Whether it moves bits unconverted, and so takes only integer types.
pub const fn is_bitwise(op: AluOp) -> bool {
    use AluOp::*;
    matches!(
        op,
        Not | ArithShiftLeft | ArithShiftRight | And | Or | Xor | ShiftLeft | ShiftRight
    )
}

/// The one engine that can do this arithmetic, where there is no choice.
pub const fn only_engine(op: AluOp) -> Option<Engine> {
    if op.is_integer() || matches!(op, AluOp::Pow) {
        Some(Engine::Pool)
    } else if is_bitwise(op) {
        Some(Engine::Dve)
    } else {
        None
    }
}

/// Whether the Tensor Engine multiplies these. Floats of up to 16 bits mix, and so do the two of 32.
/// It also takes two u8, as the vendor's programs for trn1 show, although NKI does not offer that.
pub const fn can_multiply(weights: Dtype, moving: Dtype) -> bool {
    use Dtype::*;
    matches!(
        (weights, moving),
        (U8, U8)
            | (F32 | F32R, F32 | F32R)
            | (
                Fp8E3 | Fp8E4 | Fp8E5 | Bf16 | F16,
                Fp8E3 | Fp8E4 | Fp8E5 | Bf16 | F16
            )
    )
}

/// The types in which PSUM can take a product of such weights.
pub fn product_types(chip: &Chip, weights: Dtype) -> &'static [Dtype] {
    match weights {
        Dtype::U8 => &[Dtype::U32],
        _ if chip.generation >= Generation::Trn3 => &[Dtype::F32, Dtype::Bf16],
        _ => &[Dtype::F32],
    }
}

/// The first chip whose Tensor Engine takes two rows at once.
pub const DOUBLE_ROW_SINCE: Generation = Generation::Trn2;

pub const fn has_double_row(source: Dtype) -> bool {
    matches!(source, Dtype::Fp8E4 | Dtype::Fp8E5)
}

/// Whether the two planes of a double-row source can lie so many elements apart.
pub const fn planes_fit(step: i64) -> bool {
    step % PLANE_ALIGNMENT as i64 == 0 && is_countable(2, step)
}

/// Whether a double-row product can be written from this partition on.
pub const fn double_row_may_start_at(first_partition: u32) -> bool {
    first_partition == 0
}

/// Whether the bytes from `low` up to `high` lie in one bank of PSUM, as a product must.
pub const fn is_in_one_bank(low: i64, high: i64) -> bool {
    let bank = Chip::PSUM_BANK_BYTES as i64;
    low / bank == (high - 1) / bank
}

/// The words in each partition of the state of an engine's generator.
pub const fn generator_words(engine: Engine) -> u32 {
    match engine {
        Engine::Pool => 6,
        _ => 24,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operands_start_where_their_lanes_are_wired() {
        let starts = |partitions| -> Vec<u32> {
            (0..=128 - partitions)
                .filter(|&first| may_start_at(first, partitions))
                .collect()
        };
        assert_eq!(starts(1), [0, 32, 64, 96]);
        assert_eq!(starts(32), [0, 32, 64, 96]);
        assert_eq!(starts(33), [0, 64]);
        assert_eq!(starts(65), [0]);
    }

    #[test]
    fn a_loop_has_sixteen_bits_for_each_field() {
        assert!(is_countable(65535, -32767) && is_countable(1, 1 << 40));
        assert!(!is_countable(65536, 1) && !is_countable(2, 32768));
    }
}
