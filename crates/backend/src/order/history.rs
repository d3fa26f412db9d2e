//! The accesses to some memory that a later statement may have to wait for.

use std::ops::Range;

use super::graph::{Graph, NodeId};
use crate::footprint::Footprint;
use crate::ir::Role;

/// The reads, and the writes, that are told apart. Each new access is compared with all of them,
/// and 32 independent ones are enough to keep the 16 DMA engines and the other engines busy.
const REMEMBERED: usize = 64;

#[derive(Clone, Copy)]
struct Access {
    footprint: Footprint,
    node: NodeId,
    /// Whether a later access waits for it.
    is_followed: bool,
}

#[derive(Clone, Default)]
pub(super) struct History {
    writes: Vec<Access>,
    reads: Vec<Access>,
    /// The last statement of the Tensor Engine that wrote it.
    pub last_product: Option<NodeId>,
    /// Numbers the displacement that the footprints leave out; 0 is none.
    frame: u32,
}

impl History {
    /// Makes footprints count from another displacement. Earlier ones may then lie anywhere.
    pub fn move_to(&mut self, frame: u32, whole: impl Fn() -> Footprint) {
        if std::mem::replace(&mut self.frame, frame) != frame {
            let all = self.writes.iter_mut().chain(&mut self.reads);
            all.for_each(|access| access.footprint = whole());
        }
    }

    /// Visits the accesses that one with this role and footprint must wait for.
    pub fn conflicts(&mut self, role: Role, footprint: &Footprint, mut visit: impl FnMut(NodeId)) {
        let mut search = |accesses: &mut [Access]| {
            for access in accesses {
                if access.footprint.overlaps(footprint) {
                    access.is_followed = true;
                    visit(access.node);
                }
            }
        };
        search(&mut self.writes);
        if role != Role::Read {
            search(&mut self.reads);
        }
    }

    /// Adds an access that waits for its conflicts. The history is only asked about bytes `within`.
    pub fn record(
        &mut self,
        graph: &mut Graph,
        role: Role,
        footprint: Footprint,
        node: NodeId,
        within: Range<i64>,
    ) {
        let list = if role == Role::Read {
            &mut self.reads
        } else {
            // Whatever conflicts with a covered access conflicts with this one, which follows it.
            let shows = |other: &Access| !footprint.covers_within(&other.footprint, &within);
            self.writes.retain(shows);
            self.reads.retain(shows);
            &mut self.writes
        };
        list.push(Access {
            footprint,
            node,
            is_followed: false,
        });
        if list.len() > REMEMBERED {
            let older = &list[..REMEMBERED / 2];
            let footprints = older.iter().map(|access| access.footprint);
            let hull = footprints.fold(older[0].footprint, Footprint::hull);
            let join = graph.join(older.iter().map(|access| access.node));
            let folded = join.map(|node| Access {
                footprint: hull,
                node,
                is_followed: false,
            });
            list.splice(..REMEMBERED / 2, folded);
        }
    }

    /// The nodes after which every access is complete.
    pub fn last_accesses(&self) -> impl Iterator<Item = NodeId> {
        let all = self.writes.iter().chain(&self.reads);
        all.filter(|access| !access.is_followed)
            .map(|access| access.node)
    }

    pub fn clear(&mut self) {
        self.writes.clear();
        self.reads.clear();
        self.last_product = None;
    }
}
