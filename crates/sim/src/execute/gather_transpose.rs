//! The DGE transfer that gathers rows and lays each down the partitions.

use opentrn_isa::Memory;
use opentrn_num::Element;

use crate::ErrorKind;
use crate::emulator::Emulator;
use crate::error::Result;
use crate::memory::Loop;
use crate::operation::{Transfer, Window};

/// Only elements of 16 bits can be moved so.
const ELEMENT_BYTES: usize = 2;

impl Emulator<'_, '_> {
    /// An index counts steps of the source's outer loop. With `skip`, a row that is out of bounds
    /// is left out.
    pub(super) fn gather_transpose(
        &mut self,
        core: usize,
        [indices, src, dst]: [&Window; 3],
        skip: bool,
    ) -> Result {
        let variables = &self.program.cores[core].variables;
        let [runs, rows] = src.loops;
        let down = Loop {
            count: src.run / ELEMENT_BYTES,
            step: Memory::Sbuf.stride() as isize,
        };
        for n in 0..rows.count {
            let index = self.number(&indices.nth(n, variables)?) as i64;
            let from = match variables.span(
                src.var,
                src.offset.saturating_add(index * rows.step as i64),
                src.run,
                &[runs],
            ) {
                Err(error) if skip && error.kind == ErrorKind::OutOfBounds => continue,
                span => span.map_err(|error| error.noting(format_args!("index {n} is {index}")))?,
            };
            let column = dst.offset + (ELEMENT_BYTES * n) as i64;
            let to = variables.span(dst.var, column, ELEMENT_BYTES, &[down, dst.loops[1]])?;
            self.transfer(&Transfer::between(
                (from, Element::U8),
                (to, Element::U8),
                None,
            )?)?;
        }
        Ok(())
    }
}
