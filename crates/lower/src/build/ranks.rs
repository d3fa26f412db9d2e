//! Collectives, sends and receives, in the flat form that legalisation leaves, and the rank's
//! number.

use opentrn_backend::ir::{AluOp, CollectiveKind as Kind};
use opentrn_hlo::{ArrayShape, BinaryOp, Collective, CollectiveKind, Op, Result, Route};

use super::array::{Array, Source};
use super::{Builder, not_core};
use crate::nest::{Exchange, Home, Message, ProgramStep};

impl Builder<'_> {
    pub(super) fn collective(
        &mut self,
        collective: &Collective,
        x: &Array,
        shape: &ArrayShape,
    ) -> Result<Array> {
        let kind = match collective.kind {
            CollectiveKind::AllGather => Kind::AllGather,
            CollectiveKind::AllReduce => Kind::AllReduce,
            CollectiveKind::AllToAll => Kind::AllToAll,
            CollectiveKind::CollectiveBroadcast => {
                return Err(not_core(&Op::Collective(collective.clone().into())));
            }
            CollectiveKind::CollectivePermute => Kind::Permute,
            CollectiveKind::ReduceScatter => Kind::ReduceScatter,
        };
        let op = match collective
            .reducer
            .map(|reducer| self.reducer(reducer))
            .transpose()?
        {
            None => AluOp::Bypass,
            Some(BinaryOp::Maximum) => AluOp::Max,
            Some(BinaryOp::Minimum) => AluOp::Min,
            Some(_) => AluOp::Add,
        };
        let x = self.in_a_run(x);
        let result = self.row_major(Home::Temporary, shape);
        let ranks = collective
            .groups
            .iter()
            .map(|group| group.iter().map(|&rank| rank as u32).collect())
            .collect();
        let src = (self.strided(&x), x.count());
        let dst = (self.strided(&result), shape.count());
        let exchange = Exchange {
            kind,
            op,
            ranks,
            src,
            dst,
            barriers_passed: 0,
            origin: self.origin(),
        };
        self.program
            .steps
            .push(ProgramStep::Exchange(Box::new(exchange)));
        Ok(result)
    }

    pub(super) fn send(&mut self, route: &Route, x: &Array) -> Result<()> {
        let x = self.in_a_run(x);
        self.message(true, route, &x)
    }

    pub(super) fn receive(&mut self, route: &Route, shape: &ArrayShape) -> Result<Array> {
        let result = self.row_major(Home::Temporary, shape);
        self.message(false, route, &result).map(|()| result)
    }

    fn message(&mut self, is_sent: bool, route: &Route, x: &Array) -> Result<()> {
        let Route::Peer(peer) = *route else {
            return Err(not_core(&Op::Send(route.clone().into())));
        };
        let message = Message {
            is_sent,
            peer: peer as u32,
            data: (self.strided(x), x.count()),
            origin: self.origin(),
        };
        self.program
            .steps
            .push(ProgramStep::Message(Box::new(message)));
        Ok(())
    }

    /// The flat array, with its elements next to each other in a buffer.
    fn in_a_run(&mut self, x: &Array) -> Array {
        let is_dense = x.dims[0].len() <= 1 && (x.stride(0) == 1 || x.count() == 1);
        if is_dense && matches!(x.source, Source::Buffer(_)) && !self.is_window(x) {
            x.clone()
        } else {
            self.pack_row_major(x)
        }
    }

    pub(super) fn rank(&mut self, shape: &ArrayShape) -> Array {
        let result = self.row_major(Home::Temporary, shape);
        let dst = self.strided(&result);
        self.program.steps.push(ProgramStep::Rank(dst));
        result
    }
}
