//! Collectives, in the flat form that legalisation leaves, and the rank's number.

use opentrn_backend::ir::{AluOp, CollectiveKind as Kind};
use opentrn_hlo::{ArrayShape, BinaryOp, Collective, CollectiveKind, Result};

use super::Builder;
use super::array::{Array, Source};
use crate::nest::{Exchange, Home, Step};

impl Builder<'_> {
    pub(super) fn collective(&mut self, collective: &Collective, x: &Array, shape: &ArrayShape) -> Result<Array> {
        let kind = match collective.kind {
            CollectiveKind::AllGather => Kind::AllGather,
            CollectiveKind::AllReduce => Kind::AllReduce,
            CollectiveKind::AllToAll => Kind::AllToAll,
            CollectiveKind::CollectivePermute => Kind::Permute,
            CollectiveKind::ReduceScatter => Kind::ReduceScatter,
        };
        let op = match collective.reducer.map(|reducer| self.reducer(reducer)).transpose()? {
            None => AluOp::Bypass,
            Some(BinaryOp::Maximum) => AluOp::Max,
            Some(BinaryOp::Minimum) => AluOp::Min,
            Some(_) => AluOp::Add,
        };
        let in_a_run = x.dims[0].len() <= 1 && (x.stride(0) == 1 || x.count() == 1);
        let x = if in_a_run && matches!(x.source, Source::Buffer(_)) { x.clone() } else { self.pack_row_major(x) };
        let result = self.row_major(Home::Temporary, shape);
        let ranks = collective.groups.iter().map(|group| group.iter().map(|&rank| rank as u32).collect()).collect();
        let (src, dst) = ((self.strided(&x), x.count()), (self.strided(&result), shape.count()));
        let exchange = Exchange { kind, op, ranks, src, dst, origin: self.origin() };
        self.program.steps.push(Step::Exchange(Box::new(exchange)));
        Ok(result)
    }

    pub(super) fn rank(&mut self, shape: &ArrayShape) -> Array {
        let result = self.row_major(Home::Temporary, shape);
        let dst = self.strided(&result);
        self.program.steps.push(Step::Rank(dst));
        result
    }
}
