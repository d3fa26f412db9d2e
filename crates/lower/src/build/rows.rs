//! Top-k, cumulative reductions and gathers within a row, on the matrices that legalisation leaves.

use opentrn_hlo::{ArrayShape, BinaryOp, ElementType, PadDim};

use super::array::{Array, Source, factors};
use super::{Builder, Leaves};
use crate::nest::{Home, ProgramStep, RowWork, Rows};
use crate::ranking::Search;

/// Below every key of 25 bits.
const LEAST_FLOAT_KEY: f32 = -33_554_432.0;

impl Builder<'_> {
    /// The positions are zeros unless they are wanted.
    pub(super) fn top_k(&mut self, keys: &Array, kept: usize, has_positions: bool) -> Leaves {
        let sizes = keys.sizes();
        let search = Search {
            rows: sizes[0],
            length: sizes[1],
            kept,
            is_wide: keys.element == ElementType::S32,
            has_positions,
        };
        let (work, _) = search.best();
        let padded = search.padded(work);
        let least = match search.is_wide {
            true => i32::MIN.cast_unsigned(),
            false => LEAST_FLOAT_KEY.to_bits(),
        };
        let padding = PadDim {
            high: (padded.length - search.length) as i64,
            ..PadDim::default()
        };
        let least = Array::splat(keys.element, least, &[]);
        let mut keys = self.pad(keys, &least, &[PadDim::default(), padding]);
        let packed = [
            factors(padded.rows, padded.length as i64),
            factors(padded.length, 1),
        ];
        let is_packed = matches!(keys.source, Source::Buffer(_)) && keys.dims == packed;
        if work == RowWork::Network && !is_packed {
            keys = self.pack_row_major(&keys);
        }
        let elements = [keys.element, ElementType::S32];
        let elements = &elements[..1 + usize::from(has_positions)];
        let results = self.rows(work, &[&keys], elements, padded.kept);
        let mut results: Leaves = (results.into_iter())
            .map(|result| result.part(1, 0, kept, 1))
            .collect();
        results.resize(2, Array::splat(ElementType::S32, 0, &[search.rows, kept]));
        results
    }

    pub(super) fn running(&mut self, x: &Array, op: BinaryOp) -> Array {
        self.rows(RowWork::Running(op), &[x], &[x.element], x.sizes()[1])
            .swap_remove(0)
    }

    pub(super) fn lookup(&mut self, table: &Array, positions: &Array) -> Array {
        let length = positions.sizes()[1];
        let inputs = [table, positions];
        self.rows(RowWork::Lookup, &inputs, &[table.element], length)
            .swap_remove(0)
    }

    /// A step whose outputs have these types, and rows of `length`.
    fn rows(
        &mut self,
        work: RowWork,
        inputs: &[&Array],
        elements: &[ElementType],
        length: usize,
    ) -> Leaves {
        let rows = inputs[0].sizes()[0];
        let result =
            |&element| self.row_major(Home::Temporary, &ArrayShape::new(element, [rows, length]));
        let results: Leaves = elements.iter().map(result).collect();
        let mut operand = |x: &Array| (self.strided(x), x.sizes()[1]);
        let step = Rows {
            work,
            rows,
            inputs: inputs.iter().copied().map(&mut operand).collect(),
            outputs: results.iter().map(operand).collect(),
            origin: self.origin(),
        };
        self.program.steps.push(ProgramStep::Rows(Box::new(step)));
        results
    }
}
