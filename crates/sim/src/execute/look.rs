//! What the loop itself needs to know of memory.

use smallvec::{SmallVec, smallvec};

use super::tensor::picks;
use crate::emulator::Emulator;
use crate::error::Result;
use crate::memory::{Cursor, Region, View};
use crate::operation::RangeCheck;
use crate::variables::Span;

#[derive(Clone, Copy)]
pub(crate) enum Question {
    /// Its bytes, in order.
    Bytes(Span),
    /// One byte: whether a transpose's moving operand keeps the weights' rows in order. It fails
    /// unless each column picks one row.
    IsIdentity {
        core: usize,
        moving: View,
        depth: usize,
    },
    /// No bytes. It fails unless all the addresses are in range.
    InRange { core: usize, check: RangeCheck },
}

pub(crate) type Answer = SmallVec<[u8; 16]>;

impl Emulator<'_, '_> {
    /// Answers once all earlier work on those bytes is done.
    pub fn look(&mut self, question: &Question) -> Result<Answer> {
        let known = (self.plan.as_mut()).and_then(|plan| plan.settle_question(question));
        known.map_or_else(|| self.answer(question), Ok)
    }

    /// Answers from memory as it is.
    pub fn answer(&mut self, question: &Question) -> Result<Answer> {
        match *question {
            Question::Bytes(span) => {
                let mut bytes = smallvec![0; span.stream.bytes()];
                let mut sink = Cursor::over(Region::exclusive(&mut bytes));
                Cursor::new(self.machine.regions[span.region], span.stream)
                    .copy_to(&mut sink, span.stream.bytes());
                Ok(bytes)
            }
            Question::IsIdentity {
                core,
                ref moving,
                depth,
            } => {
                let picks = picks(self.on_chip(core), moving, depth, &mut self.host.scratch)?;
                let is_identity = (0..).zip(picks).all(|(column, pick)| pick.row == column);
                Ok(smallvec![is_identity.into()])
            }
            Question::InRange { core, ref check } => {
                self.range_check(core, check).map(|()| Answer::new())
            }
        }
    }
}
