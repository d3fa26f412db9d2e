//! Instructions that involve other ranks. Their operands may be in registers and their sizes depend
//! on the group, so each is decoded again when it runs.

use opentrn_collectives::{Kind, MAX_RANKS, Reduction};
use opentrn_isa::layouts::{Collective2, CollectiveExtension};
use opentrn_isa::{
    AluOp, CollectiveKind, DmaAddress, Instruction, Op, Pattern, Register, Update, UpdateMode,
};
use opentrn_neff::Core;
use opentrn_num::Element;

use super::Decoder;
use super::operands::checked_register;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::operation::Window;

/// One core's instructions of this kind, and the manifest's lists of ranks.
#[derive(Default)]
pub(crate) struct Collectives {
    pub instructions: Vec<(Instruction, Option<CollectiveExtension>)>,
    /// Whether any of them moves data.
    pub communicates: bool,
    /// One more than the highest rank that the program names.
    pub ranks: u32,
    groups: Vec<Vec<Vec<u32>>>,
    pairs: Vec<Vec<[u32; 2]>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peers {
    /// An index into `replica_groups`.
    Group(u16),
    /// The same, with each rank sending to the next of its group.
    Ring(u16),
    /// An index into `src_target_pairs`.
    Pairs(u16),
    One(u32),
}

/// What a collective reads beside its source.
#[derive(Clone, Copy)]
pub(crate) enum Second {
    /// Is combined with the source before that is sent.
    Term(Window, Reduction),
    /// Rows of 32-bit counts and offsets, with a column for each rank.
    Counts {
        rows: Window,
        writes_counts: bool,
        has_offsets: bool,
        same_for_all: bool,
    },
}

pub(crate) struct Request {
    pub kind: Kind,
    pub peers: Peers,
    pub element: Element,
    pub src: Window,
    pub dst: Window,
    /// The destination gives only its start, and is as long as the result.
    pub open_ended: bool,
    /// The loop along which the ranks' chunks lie.
    pub dimension: usize,
    pub second: Option<Second>,
}

pub(crate) enum CollectiveTask {
    Communicate(Box<Request>),
    /// The rank's own number, or that of the rank so many places before it in a group.
    LoadRank(Register, Option<(u16, u16)>),
}

impl Collectives {
    pub fn new(core: &Core) -> Collectives {
        Collectives {
            groups: core.replica_groups.clone(),
            pairs: core.src_target_pairs.clone(),
            ..Default::default()
        }
    }

    /// Checks what the instruction names. One that moves data signals when that is done, so its
    /// update is taken away.
    pub fn add(
        &mut self,
        instruction: (Instruction, Option<CollectiveExtension>),
        work: &CollectiveTask,
        update: &mut Update,
    ) -> Result<u32> {
        let peers = match work {
            CollectiveTask::Communicate(request) => {
                let counts = matches!(
                    update.mode,
                    UpdateMode::None | UpdateMode::Increment | UpdateMode::Add
                );
                ensure!(
                    counts,
                    Unsupported,
                    "a collective whose update is not `++` or `+=`"
                );
                self.communicates = true;
                *update = Update::default();
                Some(request.peers)
            }
            CollectiveTask::LoadRank(_, ring) => ring.map(|(group, _)| Peers::Ring(group)),
        };
        let highest = match peers {
            None => None,
            Some(Peers::One(peer)) => Some(peer),
            Some(Peers::Group(index) | Peers::Ring(index)) => {
                highest_in_groups(self.groups(index)?)?
            }
            Some(Peers::Pairs(index)) => highest_in_pairs(self.pairs(index)?)?,
        };
        let highest = highest.unwrap_or(0);
        ensure!(
            (highest as usize) < MAX_RANKS,
            Unsupported,
            "rank {highest}, past the limit of {MAX_RANKS} ranks"
        );
        self.ranks = self.ranks.max(highest + 1);
        self.instructions.push(instruction);
        Ok(self.instructions.len() as u32 - 1)
    }

    /// A program that lists no groups has one, of all ranks.
    fn groups(&self, index: u16) -> Result<&[Vec<u32>]> {
        match self.groups.get(usize::from(index)) {
            None if index == 0 => Ok(&[]),
            found => found
                .map(Vec::as_slice)
                .ok_or_else(|| error!(Illegal, "`replica_groups` has no entry {index}")),
        }
    }

    pub fn pairs(&self, index: u16) -> Result<&[[u32; 2]]> {
        let found = self.pairs.get(usize::from(index));
        found
            .map(Vec::as_slice)
            .ok_or_else(|| error!(Illegal, "`src_target_pairs` has no entry {index}"))
    }

    /// The group that `rank` is in. An entry that names no rank means all of them.
    pub fn group(&self, index: u16, rank: u32, ranks: u32) -> Result<Vec<u32>> {
        let groups = self.groups(index)?;
        if groups.iter().all(Vec::is_empty) {
            return Ok((0..ranks).collect());
        }
        let found = groups.iter().find(|group| group.contains(&rank)).cloned();
        found.ok_or_else(|| {
            error!(
                BadInput,
                "rank {rank} is in no group of entry {index}; the program is for {} ranks",
                self.ranks
            )
        })
    }
}

fn highest_once(mut ranks: Vec<u32>, role: &str) -> Result<Option<u32>> {
    ranks.sort_unstable();
    match ranks.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(twice) => Err(error!(Illegal, "rank {} occurs twice {role}", twice[0])),
        None => Ok(ranks.last().copied()),
    }
}

fn highest_in_groups(groups: &[Vec<u32>]) -> Result<Option<u32>> {
    highest_once(groups.concat(), "in this instruction's replica groups")
}

/// A source may have several targets.
fn highest_in_pairs(pairs: &[[u32; 2]]) -> Result<Option<u32>> {
    let target = highest_once(
        pairs.iter().map(|pair| pair[1]).collect(),
        "as a target of this permute",
    )?;
    Ok(target.max(pairs.iter().map(|pair| pair[0]).max()))
}

fn reduction(op: AluOp) -> Result<Reduction> {
    match op {
        AluOp::Add | AluOp::AddInt => Ok(Reduction::Add),
        AluOp::Max | AluOp::MaxInt | AluOp::MaxUint => Ok(Reduction::Max),
        AluOp::Min | AluOp::MinInt | AluOp::MinUint => Ok(Reduction::Min),
        _ => Err(error!(
            Illegal,
            "a collective reduces with `add`, `max` or `min`, not `{op}`"
        )),
    }
}

fn kind_and_peers(kind: CollectiveKind, op: AluOp, group: u16) -> Result<(Kind, Peers)> {
    use CollectiveKind::*;
    Ok(match kind {
        AllReduce => (Kind::AllReduce(reduction(op)?), Peers::Group(group)),
        ReduceScatter => (Kind::ReduceScatter(reduction(op)?), Peers::Group(group)),
        AllGather => (Kind::AllGather, Peers::Group(group)),
        AllToAll => (Kind::AllToAll, Peers::Group(group)),
        AllToAllV | AllGatherV => (Kind::AllToAllV, Peers::Group(group)),
        Permute | PermuteReduce => (Kind::Permute, Peers::Pairs(group)),
        PermuteImplicit | PermuteReduceImplicit => (Kind::Permute, Peers::Ring(group)),
        ReduceScatterV => return Err(error!(Unsupported, "the collective `{kind}`")),
        Invalid => return Err(error!(Illegal, "this collective has no kind")),
    })
}

impl Decoder<'_> {
    pub fn collective(
        &self,
        op: &Op,
        extension: Option<&CollectiveExtension>,
    ) -> Result<CollectiveTask> {
        let flat = |(kind, peers),
                    element: Element,
                    [src, dst]: [(u32, u64); 2],
                    count: u64|
         -> Result<Request> {
            let [src, dst] = [src, dst].map(|(id, start)| {
                let offset = i64::try_from(start)
                    .unwrap_or(i64::MAX)
                    .saturating_mul(element.bytes() as i64);
                let loops = [
                    Loop {
                        count: count as usize,
                        step: element.bytes() as isize,
                    },
                    Loop::ONCE,
                ];
                Ok(Window {
                    var: self.variables.by_id(id)?,
                    offset,
                    run: element.bytes(),
                    loops,
                })
            });
            Ok(Request {
                kind,
                peers,
                element,
                src: src?,
                dst: dst?,
                open_ended: true,
                dimension: 0,
                second: None,
            })
        };
        let request = match op {
            Op::GlobalRank(op) => {
                return Ok(CollectiveTask::LoadRank(checked_register(op.dst)?, None));
            }
            Op::CurrentRank(op) => {
                self.relies.on(Rule::CollectiveRing);
                return Ok(CollectiveTask::LoadRank(
                    checked_register(op.dst)?,
                    Some((op.group, op.iteration)),
                ));
            }
            Op::AllReduce(op) => {
                let kind = kind_and_peers(CollectiveKind::AllReduce, op.op, 0)?;
                flat(
                    kind,
                    self.element(op.dtype)?,
                    [(op.src, 0), (op.dst, 0)],
                    op.count,
                )?
            }
            Op::Collective(op) => {
                use CollectiveKind::*;
                let has_two_sources = matches!(
                    op.kind,
                    PermuteReduce | PermuteReduceImplicit | AllToAllV | AllGatherV
                );
                ensure!(
                    !has_two_sources,
                    Illegal,
                    "`{}` has a second source, so it needs `collective2`",
                    op.kind
                );
                self.relies.on_if(
                    matches!(op.kind, AllGather | ReduceScatter),
                    Rule::CollectiveShape,
                );
                let sides = [(op.src, op.src_offset), (op.dst, op.dst_offset)];
                flat(
                    kind_and_peers(op.kind, op.op, op.group)?,
                    self.element(op.dtype)?,
                    sides,
                    op.count,
                )?
            }
            Op::SendReceive(op) => {
                let peer = Peers::One(u32::try_from(op.peer).unwrap_or(u32::MAX));
                let kind = if op.send { Kind::Send } else { Kind::Receive };
                flat(
                    (kind, peer),
                    Element::U8,
                    [(op.var, op.offset); 2],
                    op.bytes,
                )?
            }
            Op::Collective2(op) => {
                let missing = || {
                    error!(
                        Illegal,
                        "a `collective2` needs a `collective_extension` after it"
                    )
                };
                self.collective2(op, extension.ok_or_else(missing)?)?
            }
            _ => unreachable!("the loader passes only these"),
        };
        self.relies.on_if(
            matches!(request.kind, Kind::AllReduce(_) | Kind::ReduceScatter(_)),
            Rule::CollectiveOrder,
        );
        self.relies.on_if(
            matches!(request.peers, Peers::Pairs(_)),
            Rule::CollectivePairs,
        );
        self.relies.on_if(
            matches!(request.peers, Peers::Ring(_)),
            Rule::CollectiveRing,
        );
        let listed = [request.src.var, request.dst.var]
            .into_iter()
            .any(|var| self.variables.is_list(var));
        ensure!(
            !listed,
            Unsupported,
            "a coalesced collective, whose operands are lists of variables"
        );
        Ok(CollectiveTask::Communicate(Box::new(request)))
    }

    fn collective2(&self, op: &Collective2, more: &CollectiveExtension) -> Result<Request> {
        use CollectiveKind::*;
        ensure!(
            more.cross_sbuf == 0,
            Unsupported,
            "a collective that also writes the other core's SBUF"
        );
        ensure!(
            op.dimension < 2,
            Illegal,
            "a collective's dimension is 0 or 1, not {}",
            op.dimension
        );
        let (kind, peers) = kind_and_peers(op.kind, op.op, more.group)?;
        let element = self.element(op.dtype)?;
        let operand =
            |address: DmaAddress, pattern: Pattern<2, i32, u32>, run: usize| -> Result<Window> {
                let loops = pattern.loops().map(|(count, step)| Loop {
                    count: count as usize,
                    step: step as isize * run as isize,
                });
                Ok(Window {
                    run,
                    loops,
                    ..self.window(address, 1, Pattern::default())?
                })
            };
        let second = match op.kind {
            PermuteReduce | PermuteReduceImplicit => Some(Second::Term(
                operand(op.src1, op.src1_loops, element.bytes())?,
                reduction(op.op)?,
            )),
            AllToAllV | AllGatherV => Some(Second::Counts {
                rows: operand(op.src1, op.src1_loops, 4)?,
                writes_counts: more.src1_mask & 4 == 0,
                has_offsets: more.src1_mask & 8 != 0,
                same_for_all: op.kind == AllGatherV,
            }),
            _ => None,
        };
        let [src, dst] = [(op.src0, op.src0_loops), (more.dst, more.dst_loops)];
        let src = operand(src.0, src.1, element.bytes())?;
        let dst = operand(dst.0, dst.1, element.bytes())?;
        self.relies.on_if(
            op.dimension == 1 || dst.loops[1].count > 1 && !matches!(kind, Kind::AllReduce(_)),
            Rule::CollectiveShape,
        );
        Ok(Request {
            kind,
            peers,
            element,
            src,
            dst,
            open_ended: false,
            dimension: op.dimension.into(),
            second,
        })
    }
}
