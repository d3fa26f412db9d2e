//! The Scalar Engine's functions.

use opentrn_backend::ir::{Function, Op};
use opentrn_isa::{Accumulate, Engine, Generation};

use crate::types::DType;
use crate::{Result, Tensor, Trace, Value, check};

/// `function(data * scale + bias)`, and what the engine's accumulator does with the results.
pub struct Activation<'a> {
    pub function: Function,
    pub scale: Value<'a>,
    pub bias: Value<'a>,
    pub accumulate: Accumulate,
    /// Where the accumulator is read out.
    pub total: Option<&'a Tensor>,
}

impl Activation<'_> {
    /// The function alone.
    pub fn of(function: Function) -> Self {
        Activation {
            function,
            scale: Value::float(1.0),
            bias: Value::float(0.0),
            accumulate: Accumulate::Idle,
            total: None,
        }
    }
}

impl Trace {
    /// Its `scale` and `bias` may be `None`.
    pub fn activation(&mut self, dst: &Tensor, data: &Tensor, given: Activation) -> Result<()> {
        check::elementwise(named![dst, data])?;
        if let Some(bias) = given.bias.tensor() {
            check::not_typed(&[DType::F32r], named![bias])?;
        }
        check::lists(dst, Some(Engine::Act), named![data])?;
        match (&given.bias, given.function) {
            (Value::None, _) => {}
            (_, Function::Reciprocal) => self.needs(Generation::Trn2, "a bias on nl.reciprocal")?,
            (Value::Tensor(_), _) => {}
            _ => self.needs(Generation::Trn2, "a bias that is a number")?,
        }
        let activation = Activation {
            scale: given.scale.or(1.0),
            bias: given.bias.or(0.0),
            ..given
        };
        self.activate(dst, data, &activation)
    }

    /// `activation` on operands that suit it.
    pub fn activate(&mut self, dst: &Tensor, data: &Tensor, activation: &Activation) -> Result<()> {
        let &Activation {
            function,
            accumulate,
            total,
            ..
        } = activation;
        self.numeric(&[dst, data])?;
        let scale = self.scalar("scale", &activation.scale, dst, Some(DType::F32))?;
        let bias = self.scalar("bias", &activation.bias, dst, None)?;
        let src = self.source(data, 3)?;
        let results = self.target(dst, 3)?;
        let op = match (accumulate, total) {
            (Accumulate::Idle, None) => Op::Activate {
                function,
                dst: results,
                src,
                scale,
                bias,
            },
            _ => Op::ActivateAccumulate {
                function,
                dst: results,
                src,
                scale,
                bias,
                accumulate,
                total: self.total("reduce_res", total, dst)?,
            },
        };
        self.emit(op, None)
    }
}
