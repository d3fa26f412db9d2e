//! Loops and branches on the chip, what belongs to each of them, and the order of statements.

use opentrn_backend::ir::{Op, StatementId};

use crate::accumulation::{Paths, Round};
use crate::types::DType;
use crate::{Axis, Result, Tensor, Trace};

/// Far deeper than a kernel that ends could nest them. `docs/limits.md` states it.
const MOST_DEPTH: usize = 64;

/// A loop's or a branch's position among all that the trace has opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoopId(u32);

#[derive(Clone)]
struct Scope {
    id: LoopId,
    /// The position of its first statement.
    start: u32,
    is_loop: bool,
    paths: Paths,
    round: Round,
}

#[derive(Clone, Default)]
pub(crate) struct Scopes {
    /// For each loop, the one around it.
    parents: Vec<Option<LoopId>>,
    /// Outermost first.
    open: Vec<Scope>,
    /// Tiles that later statements may use again, each with how many loops were open at its making.
    remembered: Vec<(usize, String, Tensor)>,
    is_in_order: bool,
}

impl Scopes {
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// How many loops are open, without the branches.
    pub fn repeating(&self) -> usize {
        let loops = self.open.iter().filter(|scope| scope.is_loop);
        loops.count()
    }

    pub fn open_paths(&mut self) -> impl Iterator<Item = &mut Paths> {
        self.open.iter_mut().map(|scope| &mut scope.paths)
    }

    /// From the innermost.
    pub fn open_rounds(&mut self) -> impl Iterator<Item = &mut Round> {
        self.open.iter_mut().rev().map(|scope| &mut scope.round)
    }

    /// Open or closed.
    pub fn loops(&self) -> usize {
        self.parents.len()
    }
}

impl Trace {
    pub fn loop_depth(&self) -> usize {
        self.scopes.depth()
    }

    pub fn innermost_loop(&self) -> Option<LoopId> {
        self.scopes.open.last().map(|scope| scope.id)
    }

    /// The position of the first statement of the innermost open loop or branch.
    pub fn loop_start(&self) -> Option<u32> {
        self.scopes.open.last().map(|scope| scope.start)
    }

    fn open_scope(&mut self, is_loop: bool, paths: Paths) -> Result<()> {
        ensure!(
            !self.scopes.is_in_order,
            "a loop on the chip cannot be inside nl.no_reorder, and nor can a branch"
        );
        ensure!(
            self.loop_depth() < MOST_DEPTH,
            "loops on the chip nest at most {MOST_DEPTH} deep, with their branches"
        );
        let start = self.position();
        let id = LoopId(self.scopes.loops() as u32);
        self.scopes.parents.push(self.innermost_loop());
        self.scopes.open.push(Scope {
            id,
            start,
            is_loop,
            paths,
            round: Round::default(),
        });
        Ok(())
    }

    /// Opens a loop that goes on while the word `condition` is not zero.
    pub fn open_loop(&mut self, condition: &Tensor) -> Result<()> {
        self.open_scope(true, Paths::default())?;
        self.emit(Op::Loop {}, None)?;
        let condition = self.view(condition, &[])?;
        self.emit(Op::While { condition }, None)
    }

    /// Opens a branch that is taken if the word `condition` is not zero.
    pub fn open_branch(&mut self, condition: &Tensor) -> Result<()> {
        let condition = self.view(condition, &[])?;
        self.open_scope(false, Paths::default())?;
        self.emit(Op::If { condition }, None)
    }

    /// Ends the open branch, and starts the one that is taken otherwise.
    pub fn other_branch(&mut self) -> Result<()> {
        let Scope {
            is_loop: false,
            mut paths,
            ..
        } = self.leave_scope()?
        else {
            refuse!("a loop on the chip was left by `break` or `return`, which it cannot be");
        };
        paths.turn_back(&mut self.storages);
        self.open_scope(false, paths)?;
        self.emit(Op::Else {}, None)
    }

    /// Closes the innermost loop or branch.
    pub fn close_scope(&mut self) -> Result<()> {
        let scope = self.leave_scope()?;
        if let Some(outer) = self.scopes.open.last_mut() {
            outer.round.absorb(&scope.round);
        }
        self.emit(Op::End {}, None)?;
        if scope.is_loop {
            scope.paths.join_skipped(&mut self.storages);
            return scope.round.check_repeatable();
        }
        scope.paths.join(&mut self.storages);
        Ok(())
    }

    fn leave_scope(&mut self) -> Result<Scope> {
        let Some(scope) = self.scopes.open.pop() else {
            refuse!("no loop is open");
        };
        let depth = self.loop_depth();
        self.scopes.remembered.retain(|made| made.0 <= depth);
        Ok(scope)
    }

    /// The tile of this type that was remembered for `purpose`, in this loop or around it.
    pub fn remembered(&self, purpose: &str, dtype: DType) -> Option<&Tensor> {
        let mut tiles = self.scopes.remembered.iter();
        let found = tiles.find(|(_, own, tile)| tile.dtype == dtype && own == purpose);
        found.map(|(_, _, tile)| tile)
    }

    pub fn remember(&mut self, purpose: &str, tile: &Tensor) {
        let made = (self.loop_depth(), purpose.into(), tile.clone());
        self.scopes.remembered.push(made);
    }

    /// While it is on, each engine runs new statements in the order written. Gives the old setting.
    pub fn set_in_order(&mut self, is_on: bool) -> bool {
        self.scopes.is_in_order = is_on;
        self.builder.in_order(is_on)
    }

    /// Makes a statement wait for an earlier one. Each comes with the innermost loop around it.
    pub fn depend(
        &mut self,
        consumer: (Option<StatementId>, Option<LoopId>),
        producer: (Option<StatementId>, Option<LoopId>),
    ) -> Result<()> {
        let parent = |id: &LoopId| self.scopes.parents.get(id.0 as usize).copied().flatten();
        let mut around = std::iter::successors(consumer.1, parent);
        ensure!(
            producer.1.is_none_or(|own| around.any(|id| id == own)),
            "a producer must be in the same loop on the chip as this instruction, or in a scope \
             around it"
        );
        if let (Some(later), Some(earlier)) = (consumer.0, producer.0) {
            self.builder.wait_for(later, earlier);
        }
        Ok(())
    }

    /// Meets the other core. With no `mailboxes`, it orders all the memory that the cores share.
    pub fn barrier(&mut self, mailboxes: Option<&Tensor>) -> Result<()> {
        let all_of = |tensor: &Tensor| self.region(tensor, &[Axis::run(tensor.size())]);
        let data = Vec::from_iter(mailboxes.map(all_of).transpose()?);
        self.emit(Op::CoreBarrier { id: 0, data }, None)
    }
}
