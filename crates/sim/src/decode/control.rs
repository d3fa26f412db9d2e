//! Instructions on registers and semaphores.

use opentrn_isa::layouts::{
    Branch, ClearSemaphores, Control, MemoryAccess, Move, RegisterAlu, Runtime, VariableAccess,
};
use opentrn_isa::{
    AluOp, BranchMode, BranchTest, ClearMode, DataSource, DmaAddress, Dtype, Pattern, Register,
    RuntimeAction,
};
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};

use super::operands::checked_register;
use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::memory::Loop;
use crate::operation::{Alu, Exchange, Operation, RegisterInput, ScalarOp, Window};
use crate::semaphores::mask_of;

/// Instructions complete whole and in order here, so there is nothing to wait for.
pub(super) fn pause(op: &Control) -> Result<Operation> {
    unused!(op, set, interrupt, notification, payload);
    Ok(Operation::Nothing)
}

/// The stream's steps end an engine's program. The emulator has GPSIMD's own instructions without
/// any library.
pub(super) fn runtime_action(op: &Runtime) -> Result<Operation> {
    ensure!(
        op.action != RuntimeAction::Invalid,
        Illegal,
        "this instruction needs an `action`"
    );
    ensure!(
        op.action != RuntimeAction::RankInGroup,
        Unsupported,
        "the runtime's action `{}`",
        op.action
    );
    Ok(Operation::Nothing)
}

pub(super) fn clear_semaphores(op: &ClearSemaphores) -> Operation {
    let mask = if op.mode == ClearMode::Mask {
        op.mask
    } else {
        mask_of(op.first..=op.last)
    };
    Operation::ClearSemaphores {
        mask,
        events: op.mode == ClearMode::Events,
    }
}

fn pair(low: Register, high: Register, element: Element) -> Result<(Register, Option<Register>)> {
    Ok((
        checked_register(low)?,
        (element.bytes() == 8)
            .then(|| checked_register(high))
            .transpose()?,
    ))
}

impl Decoder<'_> {
    pub(super) fn set_registers(&self, op: &Move) -> Result<Operation> {
        let element = self.element(op.dtype)?;
        let count = usize::from(op.count);
        ensure!(
            (1..=8).contains(&count),
            Illegal,
            "a move sets 1 to 8 registers, not {count}"
        );
        ensure!(
            element.bytes() <= 4,
            Illegal,
            "a move takes at most 32 bits; set each half on its own"
        );
        let bytes = op.values.map(|word| word.0.to_le_bytes());
        let mut constants = [0; 8];
        i64::widen(
            Simd::PORTABLE,
            element,
            bytes.as_flattened(),
            &mut constants,
        );
        let mut values = constants.map(|value| RegisterInput::Constant(value as u64));
        for (n, value) in values[..count].iter_mut().enumerate() {
            checked_register(op.dst[n])?;
            if op.source == DataSource::Register {
                *value = RegisterInput::Registers(checked_register(op.src[n])?, None);
            }
        }
        Ok(Operation::SetRegisters {
            targets: op.dst,
            values,
            count,
        })
    }

    /// Registers compute in their operands' own type.
    fn scalar_op(&self, op: AluOp, element: Element) -> Result<ScalarOp> {
        let op = if element.is_float() {
            ensure!(
                element == Element::F32,
                Unsupported,
                "register arithmetic in {element:?}"
            );
            self.float_op(op)?.map(ScalarOp::Float)
        } else {
            self.integer_op(op, element, 8 * element.bytes() as u8)?
                .map(ScalarOp::Integer)
        };
        Ok(op.unwrap_or(ScalarOp::Left))
    }

    pub(super) fn register_alu(&self, op: &RegisterAlu) -> Result<Operation> {
        let element = self.element(op.dtype)?;
        let result = if op.dst_type == Dtype::Invalid {
            element
        } else {
            self.element(op.dst_type)?
        };
        ensure!(
            result.is_float() == element.is_float(),
            Unsupported,
            "register arithmetic that converts"
        );
        let registers = |low, high| {
            pair(low, high, element).map(|(low, high)| RegisterInput::Registers(low, high))
        };
        let right = match op.source {
            DataSource::Register => registers(op.src1, op.src1_high)?,
            DataSource::Immediate => RegisterInput::Constant(op.value),
        };
        ensure!(
            result.bytes() <= element.bytes().max(4),
            Unsupported,
            "register arithmetic that widens"
        );
        let inputs = [registers(op.src0, op.src0_high)?, right];
        let dst = Some(pair(op.dst, op.dst_high, result)?);
        Ok(Operation::Alu(Alu {
            op: self.scalar_op(op.op, element)?,
            inputs,
            dst,
        }))
    }

    pub(super) fn branch_test(&self, op: &Branch) -> Result<Operation> {
        use BranchTest::*;
        let to_label = matches!(
            op.mode,
            BranchMode::Immediate | BranchMode::RelativeImmediate
        );
        ensure!(
            to_label,
            Unsupported,
            "a branch to an address in a register"
        );
        let test = match op.test {
            Always => {
                return Ok(Operation::Alu(Alu {
                    op: ScalarOp::Left,
                    inputs: [RegisterInput::Constant(1); 2],
                    dst: None,
                }));
            }
            Lt | LtRegister => AluOp::Lt,
            Le | LeRegister => AluOp::Le,
            Eq | EqRegister => AluOp::Eq,
            Ne | NeRegister => AluOp::Ne,
            Ge | GeRegister => AluOp::Ge,
            Gt | GtRegister => AluOp::Gt,
        };
        let element = self.element(op.dtype)?;
        ensure!(element.bytes() <= 4, Illegal, "a branch compares 32 bits");
        let register =
            |register| checked_register(register).map(|low| RegisterInput::Registers(low, None));
        let right = if op.test as u8 >= LtRegister as u8 {
            register(op.src1)?
        } else {
            RegisterInput::Constant(op.value.0.into())
        };
        Ok(Operation::Alu(Alu {
            op: self.scalar_op(test, element)?,
            inputs: [register(op.src0)?, right],
            dst: None,
        }))
    }

    pub(super) fn exchange(&self, op: &VariableAccess, store: bool) -> Result<Operation> {
        let VariableAccess {
            data,
            source,
            dtype,
            var,
            offset,
            counts,
            steps,
        } = *op;
        let address = DmaAddress::Variable { id: var, offset };
        self.exchange_at(
            &MemoryAccess {
                data,
                source,
                dtype,
                address,
                counts,
                steps,
            },
            store,
        )
    }

    pub(super) fn exchange_at(&self, op: &MemoryAccess, store: bool) -> Result<Operation> {
        let element = self.element(op.dtype)?;
        let direction = match (store, op.source) {
            (false, DataSource::Register) => Exchange::Load,
            (true, DataSource::Register) => Exchange::Store,
            (_, DataSource::Immediate) => Exchange::StoreConstants,
        };
        ensure!(
            store || direction == Exchange::Load,
            Illegal,
            "a load goes to registers"
        );
        let size = element.bytes();
        let count = usize::from(op.counts[0]) * usize::from(op.counts[1]);
        let used = count
            * if direction == Exchange::StoreConstants {
                size
            } else {
                size.div_ceil(4)
            };
        ensure!(
            (1..=op.data.len()).contains(&used),
            Illegal,
            "{count} elements do not fit in `data`"
        );
        if direction != Exchange::StoreConstants {
            op.data[..used]
                .iter()
                .try_for_each(|&number| checked_register(Register(number)).map(drop))?;
        }
        let loops = [0, 1].map(|n| Loop {
            count: op.counts[n].into(),
            step: op.steps[n] as isize * size as isize,
        });
        let Window { var, offset, .. } = self.window(op.address, 1, Pattern::default())?;
        let span = self.variables.span(var, offset, size, &loops)?;
        Ok(Operation::Exchange {
            span,
            element,
            data: op.data,
            direction,
        })
    }
}
