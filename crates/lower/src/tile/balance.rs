//! Shares the element-wise work of a long step among the Vector, Scalar and GpSimd Engines.
//!
//! The statements are taken in order. Each that several engines would do with the same result goes
//! where its time, weighted by how far that engine is behind, is least. So what an engine is least
//! bad at moves first, and only as much of it as evens out the load.

use opentrn_backend::ir::{AluOp, Dtype, Engine, Kernel, Op, Space, Statement, StatementId};
use opentrn_isa::Generation;

use super::Tiler;

const ENGINES: [Engine; 3] = [Engine::Dve, Engine::Act, Engine::Pool];
/// An engine's weight grows by a factor of e for each stretch of patience that it is behind: this,
/// which is about one instruction on a large tile, or half the longest instruction so far.
const LEAST_PATIENCE_NS: f32 = 1500.0;
/// In such stretches, the most that an engine counts as ahead: older idleness cannot take new work.
const MOST_LEAD: f32 = 4.0;

impl Tiler<'_> {
    /// For the statements from `first` on, which must have work enough to overlap. Those of up to
    /// `few` elements stay where they are.
    pub(super) fn balance(&mut self, first: usize, few: u64) {
        let mut patience = LEAST_PATIENCE_NS;
        let mut busy = [0f32; ENGINES.len()];
        for id in (first..self.kernel.kernel().statements.len()).map(StatementId::new) {
            let kernel = self.kernel.kernel();
            let statement = &kernel.statements[id.index()];
            let able = able(kernel, statement, few);
            let behind = busy.into_iter().fold(0.0, f32::max);
            let offers = (0..ENGINES.len()).filter(|&n| able[n]).map(|n| {
                let time = self.prices.statement(kernel, &statement.op, ENGINES[n]) as f32;
                let start = busy[n].max(behind - MOST_LEAD * patience);
                let weight = |at: f32| ((at - behind) / patience).min(80.0).exp();
                (weight(start + time) - weight(start), n, start, time)
            });
            let Some((_, chosen, start, time)) = offers.min_by(|a, b| a.0.total_cmp(&b.0)) else {
                continue;
            };
            busy[chosen] = start + time;
            patience = patience.max(time / 2.0);
            // Otherwise the back end may yet find a way for the Scalar Engine to do it.
            if able[0] && able[1] || chosen > 0 {
                self.kernel.statement_mut(id).engine = Some(ENGINES[chosen]);
            }
        }
    }
}

/// For each of [`ENGINES`], whether it may run the statement.
fn able(kernel: &Kernel, statement: &Statement, few: u64) -> [bool; 3] {
    use AluOp::{Add, Bypass, Multiply, Subtract};
    let mut is_in_sbuf = true;
    let mut is_of_floats = true;
    let mut elements = 0;
    statement.op.for_each_operand(|_, view| {
        elements = elements.max(view.elements());
        is_in_sbuf &= *kernel.space(&view) == Space::Sbuf;
        is_of_floats &= matches!(view.dtype, Dtype::F32 | Dtype::Bf16 | Dtype::F16);
    });
    let is_plain = |op| matches!(op, Add | Subtract | Multiply | Bypass);
    let is_free = statement.engine.is_none() && is_of_floats && elements > few;
    match statement.op {
        Op::Copy { .. } if is_free => [true, kernel.chip.generation > Generation::Trn1, is_in_sbuf],
        Op::TensorTensor { op, .. } if is_free => [true, false, is_in_sbuf && is_plain(op)],
        Op::TensorScalar { op0, op1, .. } if is_free => {
            [true, false, is_in_sbuf && is_plain(op0) && is_plain(op1)]
        }
        Op::TensorTensor { op, .. } | Op::TensorScalar { op0: op, .. } if op.is_integer() => {
            [false, false, true]
        }
        Op::Dma { .. } | Op::DmaTranspose { .. } | Op::DynamicDma { .. } => [false; 3],
        _ if statement.op.is_control() => [false; 3],
        _ => ENGINES.map(|engine| {
            Some(&engine) == statement.engine.as_ref().or(statement.op.engines().first())
        }),
    }
}
