//! Copies, fills and shuffles on the chip.

use std::borrow::Cow;

use opentrn_backend::ir::Op;
use opentrn_isa::{Engine, Generation, Word, rules};

use crate::types;
use crate::{NumberKind, Result, Tensor, Trace, Value, check};

const QUADRANT: i64 = rules::QUADRANT as i64;
/// The selector of a partition that a shuffle leaves as it is.
const KEEP: u8 = u8::MAX;
/// From here on, three more shuffles take longer than the 1.3 microseconds of a transfer.
const SHORTEST_TRANSFERRED_ROW: i64 = 512;

impl Trace {
    pub fn tensor_copy(
        &mut self,
        dst: &Tensor,
        src: &Tensor,
        engine: Option<Engine>,
    ) -> Result<()> {
        check::elementwise(named![dst, src])?;
        check::lists(dst, engine, named![src])?;
        match engine {
            Some(Engine::Pool) => {
                check::on_gpsimd(named![dst, src])?;
                ensure!(
                    !dst.is_listed() && !src.is_listed(),
                    "with an `.indirect()` view it runs only on the Vector or the Scalar Engine"
                );
            }
            Some(Engine::Act) => self.needs(
                Generation::Trn2,
                "a copy on the Scalar Engine (use nisa.activation with nl.copy)",
            )?,
            _ => {}
        }
        if types::code(dst.dtype) != types::code(src.dtype) {
            self.numeric(&[dst, src])?;
        }
        self.copy(dst, src, engine)
    }

    pub fn memset(&mut self, dst: &Tensor, value: &Value, engine: Option<Engine>) -> Result<()> {
        check::not_empty(named![dst])?;
        if let Value::Number(number) = value
            && number.kind != NumberKind::Integer
            && types::is_integer(dst.dtype)
        {
            let message = format_args!(
                "`value` is the float {number}, but `dst` is {}, so it must be an integer",
                dst.type_name()
            );
            ensure!(number.is_whole(), "{message}");
            self.advise(message);
        }
        self.fill(dst, value, engine)
    }

    /// `memset`, which here takes any number for any type.
    pub fn fill(&mut self, dst: &Tensor, value: &Value, engine: Option<Engine>) -> Result<()> {
        match engine {
            Some(Engine::Pool) => check::on_gpsimd(named![dst])?,
            _ => check::on_chip(named![dst])?,
        }
        let Value::Number(number) = value else {
            refuse!(
                "`value` must be a number that is known while the kernel is traced, not {value}"
            );
        };
        let bits = types::bits_of(*number, dst.dtype)?;
        let op = Op::Memset {
            dst: self.target(dst, 4)?,
            bits: Word(bits),
        };
        self.emit(op, engine)?;
        if bits == 0 && dst.in_psum() && dst.is_direct() {
            self.note_zeroed(dst)?;
        }
        Ok(())
    }

    /// Gives every partition of `dst` the one partition of `row`, bit for bit. A shuffle stays within
    /// its quadrant, and takes as long for one as for all four. So a long row is first transferred
    /// to the start of each.
    pub(crate) fn fill_partitions(&mut self, dst: &Tensor, row: &Tensor) -> Result<()> {
        let starts = (0..dst.rows()).step_by(QUADRANT as usize);
        let is_long = row.elements() >= SHORTEST_TRANSFERRED_ROW && dst.rows() > QUADRANT;
        if is_long && row.in_sbuf() && row.is_direct() && row.is_contiguous() {
            for first in starts {
                self.transfer(&dst.part(0, first, 1), row)?;
            }
            let quadrants = (dst.rows() + QUADRANT - 1) / QUADRANT;
            return self.shuffle_quadrants(dst, dst, 0..quadrants * QUADRANT, [0; 32]);
        }
        for first in starts {
            let rows = dst.part(0, first, QUADRANT.min(dst.rows() - first));
            self.shuffle(&rows, row, [0; 32])?;
        }
        Ok(())
    }

    /// In each quadrant, partition `p` gets partition `selectors[p]`. It writes only the partitions
    /// that `dst` has.
    pub fn shuffle(&mut self, dst: &Tensor, src: &Tensor, selectors: [u8; 32]) -> Result<()> {
        let src = match src.is_direct() {
            true => Cow::Borrowed(src),
            false => Cow::Owned(self.copied(src, None, None)?),
        };
        let rest = dst.rows() % QUADRANT;
        let whole = dst.rows() - rest;
        if whole > 0 {
            self.shuffle_quadrants(dst, &src, 0..whole, selectors)?;
        }
        if rest > 0 {
            let mut some = selectors;
            some[rest as usize..].fill(KEEP);
            self.shuffle_quadrants(dst, &src, whole..whole + QUADRANT, some)?;
        }
        Ok(())
    }

    fn shuffle_quadrants(
        &mut self,
        dst: &Tensor,
        src: &Tensor,
        rows: std::ops::Range<i64>,
        selectors: [u8; 32],
    ) -> Result<()> {
        let count = rows.end - rows.start;
        let src = self.widened(src, count, rows.start)?;
        let dst = self.widened(dst, count, rows.start)?;
        let op = Op::Shuffle {
            src: self.source(&src, 4)?,
            dst: self.updated(&dst, 4)?,
            selectors,
        };
        self.emit(op, None)
    }
}
