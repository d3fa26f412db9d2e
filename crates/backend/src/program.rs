//! A kernel on its way through the passes.
//!
//! Statements are large, and most pass through unchanged. So a program borrows them from the kernel
//! that it was given, copies one only to change it, and keeps their order as a list of ids. A given
//! statement keeps its id.

use index_vec::{IndexVec, index_vec};

use crate::ir::*;

index_vec::define_index_type! {
    /// A place in a program's order.
    pub(crate) struct Position = u32;
    DEFAULT = Position::new(0);
}

index_vec::define_index_type! {
    struct OwnId = u32;
}

#[derive(Clone)]
pub(crate) struct KernelProgram<'k> {
    /// All but the statements.
    pub kernel: Kernel,
    given: &'k [Statement],
    /// For each statement, its place in `own`; the first place stands for none.
    copies: IndexVec<StatementId, OwnId>,
    /// Those that passes have added or changed.
    own: IndexVec<OwnId, Statement>,
    /// These overrule the statements' own.
    engines: IndexVec<StatementId, Option<Engine>>,
    /// The order in which the statements take effect.
    pub order: Vec<StatementId>,
}

impl<'k> KernelProgram<'k> {
    pub fn new(given: &'k Kernel) -> KernelProgram<'k> {
        let count = given.statements.len();
        KernelProgram {
            kernel: Kernel {
                chip: given.chip,
                name: given.name.clone(),
                inputs: given.inputs.clone(),
                outputs: given.outputs.clone(),
                buffers: given.buffers.clone(),
                labels: given.labels.clone(),
                origins: given.origins.clone(),
                statements: Vec::new(),
                waits: given.waits.clone(),
            },
            given: &given.statements,
            copies: index_vec![OwnId::new(0); count],
            own: index_vec![Statement::new(Op::End {}, OriginId::default()); 1],
            engines: index_vec![None; count],
            order: (0..count).map(StatementId::new).collect(),
        }
    }

    #[inline]
    pub fn statement(&self, id: StatementId) -> &Statement {
        match self.copies[id] {
            own if own == OwnId::new(0) => &self.given[id.index()],
            copy => &self.own[copy],
        }
    }

    pub fn has(&self, id: StatementId) -> bool {
        id.index() < self.copies.len()
    }

    #[inline]
    pub fn at(&self, position: Position) -> &Statement {
        self.statement(self.order[position.index()])
    }

    /// The statements in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Position, &Statement)> {
        let ids = self.order.iter().enumerate();
        ids.map(|(position, &id)| (Position::new(position), self.statement(id)))
    }

    /// Those of one engine, which are found without reading the others.
    pub fn on(&self, engine: Engine) -> impl DoubleEndedIterator<Item = (Position, &Statement)> {
        let ids = self.order.iter().enumerate();
        ids.filter(move |(_, id)| self.engine(**id) == engine)
            .map(|(position, &id)| (Position::new(position), self.statement(id)))
    }

    pub fn op_mut(&mut self, id: StatementId) -> &mut Op {
        if self.copies[id] == OwnId::new(0) {
            self.copies[id] = self.own.push(self.given[id.index()].clone());
        }
        &mut self.own[self.copies[id]].op
    }

    #[inline]
    pub fn engine(&self, id: StatementId) -> Engine {
        self.engines[id].unwrap_or_else(|| self.statement(id).runs_on())
    }

    pub fn set_engine(&mut self, id: StatementId, engine: Engine) {
        self.engines[id] = Some(engine);
    }

    /// Adds a statement at the end of the order.
    pub fn push(&mut self, engine: Engine, op: Op, origin: OriginId) {
        let statement = self.own.push(Statement::new(op, origin));
        self.order.push(self.copies.push(statement));
        self.engines.push(Some(engine));
    }

    /// A copy of the statement, with its engine.
    pub fn resolved(&self, id: StatementId) -> Statement {
        let statement = self.statement(id);
        Statement {
            engine: self.engines[id].or(statement.engine),
            ..statement.clone()
        }
    }

    /// The program so far as a plain kernel.
    pub fn to_kernel(&self) -> Kernel {
        let mut kernel = self.kernel.clone();
        kernel.statements = self.order.iter().map(|&id| self.resolved(id)).collect();
        let mut renumbered = index_vec![StatementId::default(); self.copies.len()];
        for (position, &id) in self.order.iter().enumerate() {
            renumbered[id] = StatementId::new(position);
        }
        for id in kernel.waits.as_flattened_mut() {
            *id = renumbered[*id];
        }
        kernel
    }
}
