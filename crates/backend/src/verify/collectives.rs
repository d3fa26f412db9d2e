//! The rules of operations that involve other ranks.

use std::collections::HashSet;

use super::Checked;
use super::operations::{Rules, same_type};
use crate::ir::*;

fn distinct<'a>(mut ranks: impl Iterator<Item = &'a u32>, role: &str) -> Checked {
    let mut seen = HashSet::new();
    ranks
        .find(|&rank| !seen.insert(rank))
        .map_or(Ok(()), |rank| {
            Err(format!("rank {rank} occurs twice {role}"))
        })
}

fn total(view: &View) -> u64 {
    view.elements().saturating_mul(view.partitions.into())
}

impl Rules<'_> {
    fn describable(&self, view: &View) -> Checked {
        let loops = view.dims.len() + usize::from(self.0.space(view).on_chip());
        ensure!(
            loops <= 2,
            "an operand has two loops at most, and in SBUF its partitions are one"
        );
        ensure!(
            view.offset < 1 << 32,
            "an operand must start within 4 GiB of its buffer's start"
        );
        Ok(())
    }

    pub(super) fn among_ranks(&self, op: &Op) -> Checked {
        use CollectiveKind::*;
        match op {
            Op::Collective {
                kind,
                op,
                ranks,
                dst,
                src,
                term,
                along,
                ..
            } => {
                let takes_term = matches!(kind, PermuteReduce | PermuteReduceImplicit);
                let reduces = takes_term || matches!(kind, AllReduce | ReduceScatter);
                ensure!(
                    !matches!(kind, Invalid | AllToAllV | AllGatherV | ReduceScatterV),
                    "it cannot be `{kind}`"
                );
                ensure!(
                    !reduces || matches!(op, AluOp::Add | AluOp::Max | AluOp::Min),
                    "`op` is add, max or min"
                );
                ensure!(
                    takes_term == term.is_some() && *along < 2,
                    "`term` or `along` does not fit `{kind}`"
                );
                for view in [dst, src].into_iter().chain(term) {
                    self.describable(view).and(same_type(view, src))?;
                }
                if matches!(kind, Permute | PermuteReduce) {
                    ensure!(
                        ranks.iter().all(|pair| pair.len() == 2),
                        "`ranks` must be pairs of source and target"
                    );
                    distinct(ranks.iter().map(|pair| &pair[1]), "as a target")?;
                } else {
                    distinct(ranks.iter().flatten(), "in the groups")?;
                }
                let read = total(src);
                let written = total(dst);
                let fits = |size: u64| match kind {
                    AllGather => read.saturating_mul(size) == written,
                    ReduceScatter => written.saturating_mul(size) == read,
                    AllToAll => read == written && read.is_multiple_of(size),
                    _ => read == written,
                };
                let unfit = ranks.iter().map(Vec::len).find(|&size| !fits(size as u64));
                unfit.map_or(Ok(()), |size| {
                    Err(format!(
                        "{read} elements cannot give {written} among {size} ranks"
                    ))
                })
            }
            Op::VariableCollective {
                ranks,
                dst,
                src,
                counts,
                ..
            } => {
                ensure!(
                    matches!(counts.dtype, Dtype::U32 | Dtype::I32),
                    "`counts` must be words"
                );
                [dst, src, counts]
                    .into_iter()
                    .try_for_each(|view| self.describable(view))?;
                same_type(dst, src).and(distinct(ranks.iter().flatten(), "in the groups"))
            }
            Op::Send { src: data, .. } | Op::Receive { dst: data, .. } => {
                let is_a_run = data.dims.len() == 1 && (data.dims[0].step == 1 || total(data) == 1);
                ensure!(
                    is_a_run && !self.0.space(data).on_chip(),
                    "its data must be one run in HBM"
                );
                self.describable(data)
            }
            Op::Rank { dst, ring, hops } => {
                ensure!(
                    total(dst) == 1 && matches!(dst.dtype, Dtype::U32 | Dtype::I32),
                    "`dst` must be one word"
                );
                ensure!(*hops <= 0xffff, "`hops` must fit 16 bits");
                self.describable(dst)
                    .and(distinct(ring.iter().flatten(), "in the groups"))
            }
            _ => Ok(()),
        }
    }
}
