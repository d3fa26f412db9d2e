//! Collectives and the rank's number, both by way of HBM.

use opentrn_backend::ir::{Op, View};

use super::Tiler;
use super::patch::dtype;
use crate::nest::{Access, Exchange};

fn run(hbm: View, access: &Access, count: usize) -> View {
    hbm.typed(dtype(access.element)).run(access.at.offset as u64, count as u32)
}

impl Tiler<'_> {
    pub(super) fn exchange(&mut self, Exchange { kind, op, ranks, src, dst, origin }: &Exchange) {
        self.kernel.resume(*origin);
        let (src, dst) = (run(self.saved(src.0.buffer), &src.0, src.1), run(self.evict(dst.0.buffer), &dst.0, dst.1));
        self.kernel.push(Op::Collective { kind: *kind, op: *op, ranks: ranks.clone(), dst, src, term: None, along: 0 });
    }

    pub(super) fn rank(&mut self, dst: &Access) {
        let dst = run(self.evict(dst.buffer), dst, 1);
        self.kernel.push(Op::Rank { dst, ring: Vec::new(), hops: 0 });
    }
}
