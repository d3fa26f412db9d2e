//! The Tensor Engine's double-row mode, in which fp8 goes at twice the rate.
//!
//! It takes two pieces of the depth at once, as two planes of each operand's tile. So a product of
//! fp8 waits for a later one into the same elements of its bank, and the two go as one if their
//! operands lie in the same tiles, a distance apart that the mode allows. Otherwise each goes alone.

use opentrn_backend::ir::{Builder, Chip, Dim, Dims, Op, View, bytes_of};
use opentrn_hlo::ElementType;
use opentrn_isa::rules;

use super::narrow::engine_fp8;

/// For the same elements. The bytes of a word may be four pieces of the depth, whose partners are
/// those of the next word.
const MOST_WAITING: usize = 4;

/// The products into one bank of PSUM.
#[derive(Default)]
pub struct Accumulation {
    /// Whether one has been put there.
    is_begun: bool,
    /// `[dst, weights, moving]` of those that may yet find a partner.
    waiting: Vec<[View; 3]>,
}

impl Accumulation {
    /// The operands keep their values until [`Accumulation::finish`].
    pub fn add(&mut self, kernel: &mut Builder, product @ [dst, weights, moving]: [View; 3]) {
        if !may_be_doubled(kernel.chip(), product) {
            return self.push(kernel, product, false);
        }
        let places = (0..self.waiting.len()).filter(|&place| self.waiting[place][0] == dst);
        let partner = places.clone().find_map(|place| {
            let [_, own_weights, own_moving] = self.waiting[place];
            Some((
                place,
                planes(own_weights, weights)?,
                planes(own_moving, moving)?,
            ))
        });
        if let Some((place, weights, moving)) = partner {
            self.waiting.remove(place);
            return self.push(kernel, [dst, weights, moving], true);
        }
        if let [oldest, ref others @ ..] = Vec::from_iter(places)[..]
            && 1 + others.len() == MOST_WAITING
        {
            let oldest = self.waiting.remove(oldest);
            self.push(kernel, oldest, false);
        }
        self.waiting.push(product);
    }

    /// After this the bank holds the sum.
    pub fn finish(&mut self, kernel: &mut Builder) {
        for product in std::mem::take(&mut self.waiting) {
            self.push(kernel, product, false);
        }
    }

    fn push(&mut self, kernel: &mut Builder, [dst, weights, moving]: [View; 3], double_row: bool) {
        kernel.push(Op::Matmul {
            dst,
            weights,
            moving,
            begin: !std::mem::replace(&mut self.is_begun, true),
            double_row,
            scales: Vec::new(),
        });
    }
}

/// Whether the chip has the mode for an operand of this type.
pub fn has_double_row(element: ElementType, chip: &Chip) -> bool {
    chip.generation >= rules::DOUBLE_ROW_SINCE
        && engine_fp8(element, chip).is_some_and(rules::has_double_row)
}

fn may_be_doubled(chip: &Chip, [dst, weights, moving]: [View; 3]) -> bool {
    rules::has_double_row(weights.dtype)
        && rules::has_double_row(moving.dtype)
        && chip.generation >= rules::DOUBLE_ROW_SINCE
        && rules::double_row_may_start_at(dst.first_partition.into())
}

/// Both as one source, if the second is the first further on.
fn planes(first: View, second: View) -> Option<View> {
    let step = (second.offset as i64 - first.offset as i64) / bytes_of(first.dtype) as i64;
    let is_alike = View {
        offset: first.offset,
        ..second
    } == first;
    if !is_alike || step <= 0 || !rules::planes_fit(step) || first.dims.len() > 2 {
        return None;
    }
    let loops = Vec::from_iter(
        [Dim::new(2, step as i32)]
            .into_iter()
            .chain(first.dims.iter().copied()),
    );
    Some(first.with_dims(Dims::new(&loops)?))
}
