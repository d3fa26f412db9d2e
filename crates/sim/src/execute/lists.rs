//! Computations that take a partition's elements as a list: sorts, segments and running totals.

use opentrn_isa::Chip;
use opentrn_num::{Element, Lane};

use super::rows::Block;
use crate::memory::Buffer;

impl Block<'_> {
    /// Writes the first values in order, each followed by its position. Equal values keep their
    /// order.
    pub fn sort(&mut self, element: Element, descending: bool, [a, b, c]: [&mut Buffer; 3]) {
        let width = self.compute.inputs[0].len();
        let kept = self.compute.dst.len() / 2;
        let mut offsets = [0; Chip::PARTITIONS];
        offsets[..self.rows.len()].copy_from_slice(self.input::<i64>(1, 1, a));
        let values = self.input::<i64>(0, width, a);
        let pairs = b.take::<[i64; 2]>(self.rows.len() * kept);
        let keys = c.take::<u64>(width);
        for ((values, pairs), offset) in values
            .chunks(width)
            .zip(pairs.chunks_mut(kept))
            .zip(offsets)
        {
            for (position, (key, &bits)) in keys.iter_mut().zip(values).enumerate() {
                let rank = rank(bits as u32, element);
                *key = u64::from(if descending { !rank } else { rank }) << 32 | position as u64;
            }
            keys.select_nth_unstable(kept - 1).0.sort_unstable();
            for (pair, &key) in pairs.iter_mut().zip(&*keys) {
                let position = key as u32;
                *pair = [values[position as usize], offset + i64::from(position)];
            }
        }
        self.store(pairs.as_flattened());
    }

    /// Where each element's run of equal ids starts, and then one past where each ends. Id 0 is
    /// padding.
    pub fn sequence_bounds(&mut self, a: &mut Buffer, b: &mut Buffer) {
        let len = self.compute.inputs[0].len();
        let bounds = b.take::<f32>(2 * len);
        if self.compute.inputs[0]
            .view()
            .is_some_and(|ids| ids.element.is_float())
        {
            write_bounds(self.input::<f32>(0, len, a), bounds);
        } else {
            write_bounds(self.input::<i64>(0, len, a), bounds);
        }
        self.store(bounds);
    }

    /// Replaces each element by the fold of its group of neighbours up to there.
    pub fn running<L: Lane>(&mut self, op: L::Op, group: usize, a: &mut Buffer, b: &mut Buffer) {
        let values = self.input::<L>(0, self.compute.dst.len(), a);
        let groups = values.len() / group;
        let (totals, next) = b.take::<L>(2 * groups).split_at_mut(groups);
        totals
            .iter_mut()
            .zip(values.chunks(group))
            .for_each(|(total, values)| *total = values[0]);
        for position in 1..group {
            next.iter_mut()
                .zip(values.chunks(group))
                .for_each(|(next, values)| *next = values[position]);
            L::combine(self.chip.simd, op, totals, next);
            values
                .chunks_mut(group)
                .zip(&*totals)
                .for_each(|(values, &total)| values[position] = total);
        }
        self.store(values);
    }
}

/// A number that orders as the element with these bits does. The two zeros are equal, and NaN is
/// above all.
fn rank(bits: u32, element: Element) -> u32 {
    let sign = 1 << (8 * element.bytes() - 1);
    let infinity = match element {
        Element::F16 => 0x7c00,
        Element::Bf16 => 0x7f80,
        Element::F32 => f32::INFINITY.to_bits(),
        _ if element.is_signed_integer() => return bits ^ sign,
        _ => return bits,
    };
    match bits & !sign {
        magnitude if magnitude > infinity => u32::MAX,
        magnitude if bits & sign == 0 => sign + magnitude,
        magnitude => sign - magnitude,
    }
}

fn write_bounds<L: Lane>(ids: &[L], bounds: &mut [f32]) {
    let (starts, ends) = bounds.split_at_mut(ids.len());
    let mut start = 0;
    for run in ids.chunk_by(|left, right| left == right) {
        let end = start + run.len();
        let is_padding = run[0] == L::default();
        starts[start..end].fill(if is_padding { ids.len() } else { start } as f32);
        ends[start..end].fill(if is_padding { -1.0 } else { end as f32 });
        start = end;
    }
}
