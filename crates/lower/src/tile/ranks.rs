//! Collectives, sends, receives, the rank's number and random words, all by way of HBM.

use opentrn_backend::ir::{Dtype, Engine, Op, Space, View};

use super::Tiler;
use super::patch::dtype;
use crate::nest::{Access, Exchange, Message};

fn run(hbm: View, access: &Access, count: usize) -> View {
    hbm.typed(dtype(access.element))
        .run(access.at.offset as u64, count as u32)
}

impl Tiler<'_> {
    /// Scratch memory to take the place of an input or an output. In the vendor's programs no
    /// collective names one: the runtime fixes a collective's addresses when it loads the program,
    /// and a tensor's come with each execution.
    fn stand_in(&mut self, view: &View) -> Option<View> {
        let is_tensor = matches!(
            self.kernel.kernel().space(view),
            Space::Input(_) | Space::Output(_) | Space::Argument(_)
        );
        is_tensor.then(|| self.kernel.scratch(view.dtype, view.elements()))
    }

    fn outgoing(&mut self, (access, count): &(Access, usize)) -> View {
        let src = run(self.saved(access.buffer), access, *count);
        self.stand_in(&src)
            .inspect(|&copy| self.kernel.dma(copy, src))
            .unwrap_or(src)
    }

    /// `op` makes the operation that writes to the place that it is given.
    fn incoming(&mut self, (access, count): &(Access, usize), op: impl FnOnce(View) -> Op) {
        let dst = run(self.evict(access.buffer), access, *count);
        let staged = self.stand_in(&dst);
        self.kernel.push(op(staged.unwrap_or(dst)));
        if let Some(staged) = staged {
            self.kernel.dma(dst, staged);
        }
    }

    pub(super) fn exchange(
        &mut self,
        Exchange {
            kind,
            op,
            ranks,
            src,
            dst,
            barriers_passed,
            origin,
        }: &Exchange,
    ) {
        self.kernel.resume(*origin);
        let src = self.outgoing(src);
        let ranks = ranks.clone();
        self.incoming(dst, |dst| Op::Collective {
            kind: *kind,
            op: *op,
            ranks,
            dst,
            src,
            term: None,
            along: 0,
            barriers_passed: *barriers_passed,
        });
    }

    pub(super) fn message(
        &mut self,
        &Message {
            is_sent,
            peer,
            ref data,
            origin,
        }: &Message,
    ) {
        self.kernel.resume(origin);
        if is_sent {
            let src = self.outgoing(data);
            self.kernel.push(Op::Send { peer, src });
        } else {
            self.incoming(data, |dst| Op::Receive { peer, dst });
        }
    }

    pub(super) fn random_words(&mut self, dst: &Access, count: usize) {
        let words = self.kernel.sbuf(Dtype::U32, 1, count as u32);
        self.kernel.push_on(Engine::Dve, Op::Random { dst: words });
        let dst = run(self.evict(dst.buffer), dst, count);
        self.kernel.dma(dst, words);
    }

    pub(super) fn rank(&mut self, dst: &Access) {
        let dst = run(self.evict(dst.buffer), dst, 1);
        self.kernel.push(Op::Rank {
            dst,
            ring: Vec::new(),
            hops: 0,
        });
    }
}
