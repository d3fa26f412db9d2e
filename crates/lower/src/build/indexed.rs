//! Gather and scatter, in the flat forms that legalisation leaves.

use opentrn_hlo::ArrayShape;
use smallvec::smallvec;

use super::Builder;
use super::array::{Array, Source};
use crate::nest::{Access, Affine, Home, Indexed, ProgramStep};

impl Builder<'_> {
    pub(super) fn gather(&mut self, table: &Array, starts: &Array, shape: &ArrayShape) -> Array {
        let contiguous = table.dims[0].len() <= 1 && (table.stride(0) == 1 || table.count() == 1);
        if contiguous && let Some([table, starts]) = self.under_window(table, starts) {
            return self.gather(&table, &starts, shape);
        }
        let table = if contiguous && !self.is_window(table) {
            table.clone()
        } else {
            self.pack_row_major(table)
        };
        let result = self.row_major(Home::Temporary, shape);
        let indexed = self.indexed(&table, starts, &result);
        self.program.steps.push(ProgramStep::Gather(indexed));
        result
    }

    pub(super) fn scatter(&mut self, table: &Array, starts: &Array, updates: &Array) -> Array {
        if updates.count() == 0 {
            return table.clone();
        }
        let result = self.pack_row_major(table);
        let indexed = self.indexed(&result, starts, updates);
        self.program.steps.push(ProgramStep::Scatter(indexed));
        result
    }

    fn indexed(&mut self, table: &Array, starts: &Array, runs: &Array) -> Indexed {
        let sizes = runs.sizes();
        let table = self.strided(table);
        let table = Access {
            at: Affine {
                strides: smallvec![],
                ..table.at
            },
            ..table
        };
        let starts = self.view(starts, |starts| starts.reshape(&sizes[..1]));
        let starts = self.strided(&starts);
        let runs = self.strided(runs);
        Indexed {
            count: sizes[0],
            length: sizes[1],
            table,
            starts,
            runs,
            origin: self.origin(),
        }
    }

    /// The array in memory, with one stride for each dimension.
    pub(super) fn strided(&mut self, x: &Array) -> Access {
        match x.source {
            Source::Buffer(buffer) if x.dims.iter().all(|dim| dim.len() <= 1) => {
                x.access(buffer, (0..x.dims.len()).map(|dim| x.stride(dim)).collect())
            }
            _ => {
                let packed = self.pack_row_major(x);
                self.strided(&packed)
            }
        }
    }
}
