//! Random numbers.

use opentrn_isa::layouts::{Dropout, Fill, RandomOut, RandomSeed, SetSeed};
use opentrn_isa::{DataSource, Engine, RandomAlgorithm, Register, SeedSource};
use opentrn_num::Element;

use super::operands::check_count;
use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{Compute, Kernel, Operand, StreamKernel, state};

impl Decoder<'_> {
    /// This engine's generator, and the first `words` of its state.
    fn generator(&self, words: u16) -> (u32, View) {
        self.relies.on(Rule::RandomStreams);
        let offset = if self.engine == Engine::Pool { state::GPSIMD_RANDOM } else { state::VECTOR_RANDOM };
        (offset, View::row(Space::State, Element::U32, offset, words))
    }

    fn whole_state(&self, algorithm: RandomAlgorithm, tile: &View) -> Result<View> {
        ensure!(algorithm == RandomAlgorithm::Xorwow, Unsupported, "the state of the `{algorithm}` generator");
        let words = if self.engine == Engine::Pool { 6 } else { 24 };
        let fits = tile.len == u32::from(words) && tile.element.bytes() == 4;
        ensure!(fits, Illegal, "this engine's generator has {words} words of state in each partition");
        Ok(self.generator(words).1)
    }

    pub(super) fn rng(&self, op: &Fill) -> Result<Compute> {
        unused!(op, value, parallel);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        ensure!(dst.element.bytes() <= 4, Illegal, "random numbers have at most 32 bits");
        Ok(self.compute(
            Kernel::Stream(StreamKernel::Random { state: self.generator(6).0 }),
            op.partitions,
            dst.raw(),
            &[],
        ))
    }

    pub(super) fn dropout(&self, op: &Dropout) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        ensure!(op.dst_type == op.src_type, Illegal, "this instruction moves bits and cannot convert");
        let inputs = [Operand::View(src.raw()), self.scalar(op.threshold, op.threshold_type, op.partitions)?];
        let kernel = StreamKernel::Dropout { state: self.generator(6).0, keep_rate: op.keep_rate };
        Ok(self.compute(Kernel::Stream(kernel), op.partitions, dst.raw(), &inputs))
    }

    pub(super) fn set_random_state(&self, op: &RandomSeed) -> Result<Compute> {
        ensure!(op.source == SeedSource::Tile, Unsupported, "a generator's state in the instruction");
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        let dst = self.whole_state(op.algorithm, &src)?;
        Ok(self.compute(Kernel::ConcatenateIntegers, op.partitions, dst, &[Operand::View(src.raw())]))
    }

    pub(super) fn get_random_state(&self, op: &RandomOut) -> Result<Compute> {
        unused!(op, steps, output, parameters);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        let src = self.whole_state(op.algorithm, &dst)?;
        Ok(self.compute(Kernel::Integers([None; 2]), op.partitions, dst.raw(), &[Operand::View(src)]))
    }

    /// Six equal words, from which each partition derives a state of its own when it first draws.
    pub(super) fn set_seed(&self, op: &SetSeed) -> Result<Compute> {
        let seed = if op.source == DataSource::Register {
            self.register(Register(op.seed.0.min(255) as u8))?
        } else {
            op.seed.0
        };
        Ok(self.compute(Kernel::Integers([None; 2]), 128, self.generator(6).1, &[Operand::Constant(seed.into())]))
    }
}
