//! A program that shows what some tensors hold at the point that a trace has reached.
//!
//! It is a copy of the trace, with a transfer of each tensor to an output. The kernel's own trace
//! is never touched. What has yet to be traced cannot run, which has three consequences:
//!
//! - An open loop on the chip is left after its first round.
//! - Core 0 runs alone, since core 1 is traced after it. Core 1 runs beside as much of core 0 as
//!   comes before their last barrier.
//! - Other ranks are there only if the caller has their arguments.
//!
//! A statement that needs data from someone who is absent is left out, and a tensor that such data
//! could reach is refused. So what is shown is what the whole kernel has there.

use opentrn_backend::ir::{BufferId, Kernel, Op, Role, Statement, Word};

use crate::control::Scopes;
use crate::storage::Storage;
use crate::types::{self, DType};
use crate::{Linked, Memory, Print, Refusal, Result, Tensor, Trace, link};

pub struct Look {
    /// The last core has a print for each tensor: its elements in order, and a byte that is 1 if
    /// the run came to this point.
    pub linked: Linked,
    /// What a reader must be told beside the values.
    pub remarks: Vec<&'static str>,
}

/// Whose absence could change a value. Each is worse than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    None,
    /// Only if the other core writes an argument, which few kernels do.
    Arguments,
    OtherCore,
    Ranks,
}

impl Trace {
    /// `self` is a copy. `first_core` is one of core 0's whole trace, if this is core 1's. With
    /// `has_ranks`, the caller runs the program on every rank.
    pub fn look(
        mut self,
        views: &[Tensor],
        first_core: Option<Trace>,
        has_ranks: bool,
    ) -> Result<Look> {
        let one = self.constant(&[1], DType::U8, vec![1u8].into())?;
        let count = self.logged(&one)?;
        let mut prints = Vec::new();
        for view in views {
            let log = self.logged(view)?;
            let count = count.clone();
            prints.push(Print { log, count });
        }
        let logs = Vec::from_iter(prints.iter().map(|print| print.log.home.buffer));
        let partner = first_core.filter(|first| {
            self.has(is_barrier) && !self.has(Op::involves_ranks) && !first.has(Op::involves_ranks)
        });
        let shared = self.shared_tensors();
        self.scopes = Scopes::default();
        let mut cores = Vec::new();
        if let Some(mut partner) = partner {
            partner.scopes = Scopes::default();
            cores.push((partner, vec![], vec![]));
        }
        cores.push((self, vec![], prints));
        let mut linked = link(cores).map_err(|notice| Refusal(notice.message))?;

        let mut remarks = Vec::new();
        match &mut linked.module.cores[..] {
            [partner, own] => cut_after_last_meeting(partner, own),
            [own] => match leave_out_doubtful(own, &shared, has_ranks, &logs) {
                Doubt::None => {}
                Doubt::Arguments => {
                    remarks.push("unless the other core writes an argument before the barrier")
                }
                Doubt::OtherCore => refuse!("it may depend on the other core; use nl.device_print"),
                Doubt::Ranks => refuse!("it may depend on the ranks; use nl.device_print"),
            },
            _ => {}
        }
        let mut is_in_a_loop = false;
        for kernel in &mut linked.module.cores {
            // They only order statements, and their positions have changed.
            kernel.waits.clear();
            is_in_a_loop = close_scopes(kernel);
        }
        remarks.extend(is_in_a_loop.then_some("in the first iteration of the loop on the chip"));
        Ok(Look { linked, remarks })
    }

    fn has(&self, is_wanted: fn(&Op) -> bool) -> bool {
        let statements = &self.builder.kernel().statements;
        (statements.iter().chain(&self.prologue)).any(|statement| is_wanted(&statement.op))
    }

    /// A new tensor in HBM that gets the view's elements.
    fn logged(&mut self, view: &Tensor) -> Result<Tensor> {
        self.storage(view)?;
        let mut view = view.clone();
        if view.in_psum() {
            // DMA cannot read PSUM, and an engine cannot take every view of it.
            let home = view.home;
            let shape = [home.partitions.into(), home.bytes / types::size(home.dtype)];
            let mut whole = Tensor::over(&shape, home.dtype, Memory::Psum);
            whole.home = home;
            view.home = self.copied(&whole, None, None)?.home;
            view.memory = Memory::Sbuf;
        }
        if view.is_listed() {
            view = self.copied(&view, None, None)?;
        }
        let log = self.scratch(&[view.size()], view.dtype)?;
        self.transfer_within_bounds(&log, &view)?;
        Ok(log)
    }

    fn shared_tensors(&self) -> Vec<SharedTensor> {
        let describe = |(position, storage): (usize, &Storage)| SharedTensor {
            buffer: BufferId::new(position),
            born: storage.born as usize + self.prologue.len(),
            doubt: match storage.is_argument {
                true => Doubt::Arguments,
                false => Doubt::OtherCore,
            },
        };
        let all = self.storages.iter().enumerate();
        all.filter(|(_, storage)| storage.memory == Memory::SharedHbm)
            .map(describe)
            .collect()
    }
}

struct SharedTensor {
    buffer: BufferId,
    /// A position among the linked statements.
    born: usize,
    /// After a barrier that the other core did not come to.
    doubt: Doubt,
}

fn is_barrier(op: &Op) -> bool {
    matches!(op, Op::CoreBarrier { .. })
}

/// Keeps `open` as the positions of the loops and branches that have not ended.
fn follow_scopes(open: &mut Vec<usize>, position: usize, op: &Op) {
    match op {
        Op::Loop {} | Op::If { .. } => open.push(position),
        Op::End {} => drop(open.pop()),
        _ => {}
    }
}

fn open_scopes(kernel: &Kernel) -> Vec<usize> {
    let mut open = Vec::new();
    for (position, statement) in kernel.statements.iter().enumerate() {
        follow_scopes(&mut open, position, &statement.op);
    }
    open
}

/// Ends each open branch, and each open loop after its first round. Says whether there was a loop.
fn close_scopes(kernel: &mut Kernel) -> bool {
    let mut has_loop = false;
    for start in open_scopes(kernel).into_iter().rev() {
        let origin = kernel.statements[start].origin;
        if let Op::While { condition } = &kernel.statements[start + 1].op {
            let stop = Op::Memset {
                dst: condition.run(0, 1),
                bits: Word(0),
            };
            kernel.statements.push(Statement::new(stop, origin));
            has_loop = true;
        }
        kernel.statements.push(Statement::new(Op::End {}, origin));
    }
    has_loop
}

/// Drops what `partner` does after the last barrier of `own`. A scope around that barrier which has
/// ended in `own` runs to its end in both.
fn cut_after_last_meeting(partner: &mut Kernel, own: &Kernel) {
    let statements = own.statements.iter().enumerate();
    let barriers = Vec::from_iter(statements.filter(|(_, each)| is_barrier(&each.op)));
    let last = barriers.last().map_or(0, |barrier| barrier.0);
    let depth = open_scopes(own).partition_point(|&start| start < last);
    let mut passed = 0;
    let mut open = Vec::new();
    let end = (partner.statements.iter().enumerate()).position(|(position, statement)| {
        follow_scopes(&mut open, position, &statement.op);
        passed += usize::from(is_barrier(&statement.op));
        passed >= barriers.len() && open.len() <= depth
    });
    if let Some(end) = end {
        partner.statements.truncate(end + 1);
    }
}

/// Follows absent data from buffer to buffer, and removes the statements that it reaches. Gives the
/// worst doubt about any of `logs`.
fn leave_out_doubtful(
    kernel: &mut Kernel,
    shared: &[SharedTensor],
    has_ranks: bool,
    logs: &[BufferId],
) -> Doubt {
    // Beside the buffers, three more things hold a doubt: what the engines keep between
    // instructions, the pinned tiles, which may overlap, and the course that the run takes.
    let [state, pinned, course] = [0, 1, 2].map(|n| kernel.buffers.len() + n);
    let holder = |buffer: BufferId| match kernel.buffer(buffer).address {
        Some(_) => pinned,
        None => buffer.index(),
    };
    let mut held = vec![Doubt::None; course + 1];
    let mut of_statements = vec![Doubt::None; kernel.statements.len()];
    let has_loops = (kernel.statements.iter()).any(|each| matches!(each.op, Op::Loop {}));
    let mut written = Vec::new();
    loop {
        let before = held.clone();
        for (position, Statement { op, .. }) in kernel.statements.iter().enumerate() {
            let mut doubt = match op {
                Op::CoreBarrier { .. } => Doubt::OtherCore,
                _ if op.involves_ranks() && !has_ranks => Doubt::Ranks,
                _ => Doubt::None,
            };
            op.for_each_operand(|role, view| {
                if role != Role::Write {
                    doubt = doubt.max(held[holder(view.buffer)]);
                }
                written.extend((role != Role::Read).then(|| holder(view.buffer)));
            });
            match op {
                Op::CoreBarrier { data, .. } if data.is_empty() => {
                    for tensor in shared.iter().take_while(|tensor| tensor.born <= position) {
                        let own = &mut held[tensor.buffer.index()];
                        *own = tensor.doubt.max(*own);
                    }
                }
                _ if op.is_control() => written.push(course),
                _ if op.is_stateful() && !op.involves_ranks() && !is_barrier(op) => {
                    doubt = doubt.max(held[state]);
                    written.push(state);
                }
                _ => {}
            }
            for each in written.drain(..) {
                held[each] = doubt.max(held[each]);
            }
            of_statements[position] = doubt;
        }
        if !has_loops || held == before {
            break;
        }
    }
    let mut doubts = of_statements.into_iter();
    kernel
        .statements
        .retain(|_| doubts.next() < Some(Doubt::OtherCore));
    let of_logs = logs.iter().map(|log| held[log.index()]);
    of_logs.fold(held[course], Doubt::max)
}
