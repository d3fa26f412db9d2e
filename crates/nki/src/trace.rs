//! The record of one core's run through a kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

use opentrn_backend::ir::{Builder, LabelId, Op, Origin, OriginId, Statement, StatementId};
use opentrn_isa::{Chip, Engine, Generation};

use crate::control::Scopes;
use crate::storage::Storage;
use crate::types::{self, DType};
use crate::{Result, Tensor, check};

/// About twice the 2.6 million that must compile, and so a few GB.
const MOST_STATEMENTS: usize = 5_000_000;

pub(crate) const MIXED_E4M3: &str = "a kernel cannot compute with both float8_e4m3 and \
    float8_e4m3fn, which the vendor's compiler rejects too (NCC_EOCP001); choose one, and use \
    .view() for the other's bits";

/// Tells a trace's tensors from those of every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceId(u32);

impl TraceId {
    pub const NONE: TraceId = TraceId(0);

    fn new() -> TraceId {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        TraceId(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A clone can be linked and run while the original goes on, which shows the values so far.
#[derive(Clone)]
pub struct Trace {
    pub(crate) id: TraceId,
    pub(crate) builder: Builder,
    /// The kernel's definition, to which belongs what is made before or after its function runs.
    pub(crate) own_origin: OriginId,
    /// The line that is being traced.
    pub(crate) origin: OriginId,
    /// One for each of the builder's buffers.
    pub(crate) storages: Vec<Storage>,
    /// For each origin, the label of the last tensor made there, which the next one mostly has too.
    pub(crate) last_labels: Vec<LabelId>,
    /// Statements that run before all others, and whether new ones go there.
    pub(crate) prologue: Vec<Statement>,
    pub(crate) in_prologue: bool,
    /// Copies out of temporary tiles, each a destination and a source, due after the next statement.
    pub(crate) pending: Vec<(Tensor, Tensor)>,
    pub(crate) scopes: Scopes,
    /// The one of the two e4m3 types that the kernel computes with. They share one type code, whose
    /// meaning a program chooses once.
    pub(crate) e4m3: Option<DType>,
    /// Each broken rule that is only a warning.
    pub(crate) advice: BTreeMap<OriginId, String>,
    /// Each rule of `docs/portability.md` that is broken.
    pub(crate) unportable: BTreeSet<(OriginId, String)>,
    /// Whether data or other ranks decide how long it runs.
    pub(crate) is_steered: bool,
}

impl Trace {
    /// `file` and `line` are those of the kernel's definition.
    pub fn new(name: &str, chip: &'static Chip, file: &str, line: u32) -> Trace {
        let mut builder = Builder::new(name, chip);
        let own_origin = builder.origin(origin("kernel", file, line));
        Trace {
            id: TraceId::new(),
            builder,
            own_origin,
            origin: own_origin,
            storages: Vec::new(),
            last_labels: Vec::new(),
            prologue: Vec::new(),
            in_prologue: false,
            pending: Vec::new(),
            scopes: Scopes::default(),
            e4m3: None,
            advice: BTreeMap::new(),
            unportable: BTreeSet::new(),
            is_steered: false,
        }
    }

    pub fn chip(&self) -> &'static Chip {
        self.builder.chip()
    }

    pub(crate) fn is_at_least(&self, generation: Generation) -> bool {
        self.chip().generation >= generation
    }

    pub(crate) fn needs(&self, first: Generation, what: impl fmt::Display) -> Result<()> {
        check::needs(self.chip(), first, what)
    }

    /// Declares a call of `function` in the kernel's source, and goes there.
    pub fn new_origin(&mut self, function: &str, file: &str, line: u32) -> OriginId {
        self.origin = self.builder.origin(origin(function, file, line));
        self.origin
    }

    /// What follows comes from this line.
    pub fn resume(&mut self, origin: OriginId) {
        self.origin = origin;
        self.builder.resume(origin);
    }

    /// How many statements there are so far.
    pub fn position(&self) -> u32 {
        self.builder.kernel().statements.len() as u32
    }

    pub fn last_statement(&self) -> Option<StatementId> {
        self.builder.last()
    }

    /// With no `engine`, the back end chooses one.
    pub fn emit(&mut self, op: Op, engine: Option<Engine>) -> Result<()> {
        self.is_steered |=
            op.involves_ranks() || matches!(op, Op::Loop {} | Op::If { .. } | Op::Operator { .. });
        match engine {
            _ if self.in_prologue => self.prologue.push(Statement {
                op,
                engine,
                origin: self.origin,
                in_order: false,
            }),
            Some(engine) => self.builder.push_on(engine, op),
            None => self.builder.push(op),
        }
        ensure!(
            self.position() as usize + self.prologue.len() <= MOST_STATEMENTS,
            "the kernel has more than {MOST_STATEMENTS} instructions; use nl.fori_loop for its \
             outer loop"
        );
        if !self.pending.is_empty() {
            for (dst, src) in std::mem::take(&mut self.pending) {
                self.copy(&dst, &src, None)?;
            }
        }
        Ok(())
    }

    /// For an operation whose operands are the user's own, with no fitting in between: a collective,
    /// a custom operator, or a transfer near the limits of a descriptor. The verifier's rule for it
    /// is then the user's to keep.
    pub fn emit_verified(&mut self, op: Op, engine: Option<Engine>) -> Result<()> {
        let statement = Statement {
            op,
            engine,
            origin: self.origin,
            in_order: false,
        };
        opentrn_backend::verify_operation(self.builder.kernel(), &statement)
            .map_err(crate::Refusal)?;
        self.emit(statement.op, engine)
    }

    /// After a call that failed part-way, which a kernel may catch.
    pub fn abandon_call(&mut self) {
        self.pending.clear();
    }

    /// While it is on, statements go before all others, outside every loop.
    pub fn set_in_prologue(&mut self, is_on: bool) {
        self.in_prologue = is_on;
    }

    /// Notes a broken rule, of which there will be one warning for each line of the kernel.
    pub fn advise(&mut self, message: impl fmt::Display) {
        let entry = self.advice.entry(self.origin);
        entry.or_insert_with(|| message.to_string());
    }

    /// Notes that the present line breaks a rule of `docs/portability.md`.
    pub fn not_portable(&mut self, rule: &str) {
        self.unportable.insert((self.origin, rule.into()));
    }

    /// Notes operands whose values count, and not only their bits.
    pub(crate) fn note_e4m3(&mut self, operands: &[&Tensor]) -> Result<()> {
        for tensor in operands {
            check::narrow(tensor)?;
            match tensor.dtype {
                DType::F8E4M3Fn => self.needs(Generation::Trn3, "arithmetic on float8_e4m3fn")?,
                DType::F8E4M3 => {}
                _ => continue,
            }
            ensure!(
                *self.e4m3.get_or_insert(tensor.dtype) == tensor.dtype,
                "{MIXED_E4M3}"
            );
        }
        Ok(())
    }

    /// Checks that the chip can convert the operands to and from fp32.
    pub fn numeric(&mut self, operands: &[&Tensor]) -> Result<()> {
        for tensor in operands {
            ensure!(
                !types::is_packed(tensor.dtype),
                "{} can be only copied, or used by nc_matmul_mx",
                tensor.type_name()
            );
        }
        self.note_e4m3(operands)
    }
}

fn origin(function: &str, file: &str, line: u32) -> Origin {
    Origin {
        kind: function.into(),
        file: file.into(),
        line,
        ..Origin::default()
    }
}
