//! Random numbers.

use opentrn_isa::layouts::{Dropout, Fill, RandomOut, RandomRange, RandomSeed, SetSeed};
use opentrn_isa::{DataSource, Dtype, Engine, RandomAlgorithm, RandomOutput, Register, SeedSource};
use opentrn_num::{Element, FloatOp, IntegerKind, IntegerOp};

use super::operands::check_count;
use super::staging::floats;
use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{AlongRows, Computation, Compute, Operand, Stage, state};

impl Decoder<'_> {
    /// This engine's generator, and the first `words` of its state.
    fn generator(&self, words: u16) -> (u32, View) {
        self.relies.on(Rule::RandomStreams);
        let offset = if self.engine == Engine::Pool {
            state::GPSIMD_RANDOM
        } else {
            state::VECTOR_RANDOM
        };
        (offset, View::row(Space::State, Element::U32, offset, words))
    }

    fn whole_state(&self, algorithm: RandomAlgorithm, tile: &View) -> Result<View> {
        ensure!(
            algorithm == RandomAlgorithm::Xorwow,
            Unsupported,
            "the state of the `{algorithm}` generator"
        );
        let words = if self.engine == Engine::Pool { 6 } else { 24 };
        let fits = tile.len == u32::from(words) && tile.element.bytes() == 4;
        ensure!(
            fits,
            Illegal,
            "this engine's generator has {words} words of state in each partition"
        );
        Ok(self.generator(words).1)
    }

    pub(super) fn rng(&self, op: &Fill) -> Result<Compute> {
        unused!(op, value, parallel);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        ensure!(
            dst.element.bytes() <= 4,
            Illegal,
            "random numbers have at most 32 bits"
        );
        Ok(self.compute(
            Computation::Along(AlongRows::Random {
                state: self.generator(6).0,
            }),
            op.partitions,
            dst.raw(),
            &[],
        ))
    }

    /// Uniform values from `min` to `max`, each from 24 random bits.
    pub(super) fn random_range(&self, op: &RandomRange) -> Result<Compute> {
        ensure!(
            op.algorithm == RandomAlgorithm::Xorwow,
            Unsupported,
            "the `{}` generator",
            op.algorithm
        );
        ensure!(
            op.output == RandomOutput::Uniform,
            Unsupported,
            "random numbers that are `{}`",
            op.output
        );
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        self.rounds_to(dst.element);
        let stage = |computation, element, len, inputs: &[Operand]| {
            self.stage(computation, op.partitions, (element, len), inputs)
                .map(Operand::View)
        };
        let bits = stage(
            Computation::Along(AlongRows::Random {
                state: self.generator(6).0,
            }),
            Element::U32,
            dst.len(),
            &[],
        )?;
        let shift = Stage {
            op: IntegerOp {
                kind: IntegerKind::ShiftRight,
                signed: false,
                bits: 32,
            },
            reversed: false,
        };
        let steps = stage(
            Computation::Integers([Some(shift), None]),
            Element::U32,
            dst.len(),
            &[bits, Operand::Constant(8)],
        )?;
        let min = self.scalar(op.min, Dtype::F32, op.partitions)?;
        let inputs = [
            self.scalar(op.max, Dtype::F32, op.partitions)?,
            min,
            Operand::float(1.0 / (1 << 24) as f32),
        ];
        let step = stage(
            floats(&[FloatOp::Subtract, FloatOp::Multiply]),
            Element::F32,
            1,
            &inputs,
        )?;
        Ok(self.compute(
            floats(&[FloatOp::Multiply, FloatOp::Add]),
            op.partitions,
            dst,
            &[steps, step, min],
        ))
    }

    pub(super) fn dropout(&self, op: &Dropout) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            op.dst_type == op.src_type,
            Illegal,
            "this instruction moves bits and cannot convert"
        );
        let inputs = [
            Operand::View(src.raw()),
            self.scalar(op.threshold, op.threshold_type, op.partitions)?,
        ];
        let computation = AlongRows::Dropout {
            state: self.generator(6).0,
            keep_rate: op.keep_rate,
        };
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst.raw(),
            &inputs,
        ))
    }

    pub(super) fn set_random_state(&self, op: &RandomSeed) -> Result<Compute> {
        ensure!(
            op.source == SeedSource::Tile,
            Unsupported,
            "a generator's state in the instruction"
        );
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        let dst = self.whole_state(op.algorithm, &src)?;
        Ok(self.compute(
            Computation::ConcatenateIntegers,
            op.partitions,
            dst,
            &[Operand::View(src.raw())],
        ))
    }

    pub(super) fn get_random_state(&self, op: &RandomOut) -> Result<Compute> {
        unused!(op, steps, output, parameters);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        let src = self.whole_state(op.algorithm, &dst)?;
        Ok(self.compute(
            Computation::Integers([None; 2]),
            op.partitions,
            dst.raw(),
            &[Operand::View(src)],
        ))
    }

    /// Six equal words, from which each partition derives a state of its own when it first draws.
    pub(super) fn set_seed(&self, op: &SetSeed) -> Result<Compute> {
        let seed = if op.source == DataSource::Register {
            self.register(Register(op.seed.0.min(255) as u8))?
        } else {
            op.seed.0
        };
        Ok(self.compute(
            Computation::Integers([None; 2]),
            128,
            self.generator(6).1,
            &[Operand::Constant(seed.into())],
        ))
    }
}
