//! A bitonic network, in the passes that [`crate::ranking`] plans.
//!
//! Keys that need no positions are one word each, and a stage is a maximum and a minimum. Otherwise
//! an element is two floats, which order as the key and then the position do:
//!
//! - `high` has the key's upper 29 bits as its own bits, under an exponent's that keep it from 2 to
//!   2^65. So it orders the same as a float and as an integer, and either engine can compare it.
//! - `low` is a whole number: the key's other three bits, above the complement of the position.
//!
//! No two elements of a row are then equal, so the network is stable.

use opentrn_backend::ir::{AluOp, Dim, Dtype, Op, Region, Scalar, View};
use opentrn_hlo::{ElementType, Result};
use smallvec::smallvec;

use super::super::patch::{PARTITIONS, dim, pieces};
use super::{Batch, Tiler, batches};
use crate::nest::{Access, Affine, Rows};
use crate::ranking::{LONGEST_NETWORK, Pass, Search, Stage};

const SPARE_KEY_BITS: u32 = 3;
const POSITION_BITS: u32 = LONGEST_NETWORK.ilog2();
const POSITION_MASK: u32 = (1 << POSITION_BITS) - 1;
/// Flips the sign of a key that was shifted down, and sets the top bit of the exponent.
const HIGH_PATTERN: u32 = 0x5000_0000;
/// 2^47, which makes the least difference of two highs larger than any of two lows.
const HIGH_WEIGHT: f32 = (1u64 << 47) as f32;
const SIGN: u32 = 1 << 31;

/// One word of each element, for some segments.
#[derive(Clone, Copy)]
struct Word {
    tile: View,
    /// The bits whose complement reverses the order.
    turning: u32,
}

/// Where a batch of segments lies in a buffer that holds all of them.
struct Place {
    batch: Batch,
    start: usize,
    loops: Vec<Dim>,
}

impl Place {
    fn contiguous(batch: Batch, segment: usize) -> Place {
        let run = batch.each * segment;
        Place {
            batch,
            start: batch.first * segment,
            loops: vec![dim(batch.partitions, run as i64), Dim::new(run as u32, 1)],
        }
    }

    fn of(&self, buffer: View) -> Region {
        buffer.region(self.start as u64, self.loops.clone())
    }
}

/// The tiles of a pass over `total` elements.
fn places(pass: &Pass, total: usize) -> Vec<Place> {
    let Some((runs, gap)) = pass.gathered else {
        // Only a whole partition can be turned over.
        let shares = pass.turns.iter().all(Vec::is_empty);
        let length = if shares { pass.segment } else { usize::MAX };
        let batches = batches(total / pass.segment, length).into_iter();
        return Vec::from_iter(batches.map(|batch| Place::contiguous(batch, pass.segment)));
    };
    // The elements are `[blocks, runs, columns, run]`, and a partition takes one column of a block.
    let run = pass.segment / runs;
    let columns = gap / run;
    let mut places = Vec::new();
    for (block, blocks) in pieces(total / (runs * gap), (PARTITIONS / columns).max(1)) {
        for (column, columns) in pieces(columns, PARTITIONS) {
            let batch = Batch {
                first: 0,
                partitions: blocks * columns,
                each: 1,
            };
            let loops = [(blocks, runs * gap), (columns, run), (runs, gap), (run, 1)];
            places.push(Place {
                batch,
                start: block * runs * gap + column * run,
                loops: Vec::from(loops.map(|(count, step)| dim(count, step as i64))),
            });
        }
    }
    places
}

/// A packed access, with rows of `length`.
fn in_rows_of(access: &Access, length: usize) -> Access {
    let at = Affine {
        offset: access.at.offset,
        strides: smallvec![length as i64, 1],
    };
    Access { at, ..*access }
}

impl Tiler<'_> {
    pub(super) fn network(&mut self, step: &Rows) -> Result<()> {
        let input = &step.inputs[0].0;
        let search = Search::of(step);
        let is_pairs = search.has_positions || search.is_wide && !self.compares_integers();
        let passes = search.passes();
        // Where the last pass left each word, and what it is.
        let mut saved: Vec<(View, u32)> = Vec::new();
        for (number, pass) in passes.iter().enumerate() {
            let total = step.rows * pass.length;
            let places = places(pass, total);
            self.check_size(places.len() * pass.stages.len() * 2, step.origin)?;
            let kept = pass.kept();
            let is_last = number + 1 == passes.len();
            for (output, _) in step.outputs.iter().filter(|_| is_last) {
                let sizes = [total / pass.segment, kept];
                self.admit_rows(&in_rows_of(output, kept), sizes, places[0].batch.span());
            }
            let sources = std::mem::take(&mut saved);
            for place in places {
                let mut words = if number == 0 {
                    self.first_words(input, pass, place.batch, is_pairs)
                } else {
                    let load = |&(buffer, turning): &(View, u32)| {
                        let elements = (place.batch.each * pass.segment) as u32;
                        let partitions = place.batch.partitions as u32;
                        let tile = self.kernel.sbuf(buffer.dtype, partitions, elements);
                        self.transfer(&tile.into(), &place.of(buffer));
                        Word { tile, turning }
                    };
                    sources.iter().map(load).collect()
                };
                self.turn(&mut words, place.batch, &pass.turns[0]);
                for &stage in &pass.stages {
                    self.exchange_pairs(&mut words, stage);
                }
                self.turn(&mut words, place.batch, &pass.turns[1]);
                if is_last {
                    self.store_words(step, place.batch, kept, &words);
                    continue;
                }
                let place = match pass.gathered {
                    Some(_) => place,
                    None => Place::contiguous(place.batch, kept),
                };
                for (n, word) in words.iter().enumerate() {
                    if saved.len() == n {
                        let left = (total / pass.segment * kept) as u64;
                        saved.push((self.kernel.scratch(word.tile.dtype, left), word.turning));
                    }
                    self.transfer(&place.of(saved[n].0), &word.tile.into());
                }
            }
        }
        Ok(())
    }

    fn compares_integers(&self) -> bool {
        self.kernel.chip().generation >= AluOp::MaxInt.since()
    }

    fn first_words(
        &mut self,
        input: &Access,
        pass: &Pass,
        batch: Batch,
        is_pairs: bool,
    ) -> Vec<Word> {
        let window = batch.window(&in_rows_of(input, pass.segment), 0, pass.segment);
        let mut keys = self.fetch_run(&window);
        if !is_pairs {
            let turning = match keys.dtype {
                Dtype::F32 => SIGN,
                _ => u32::MAX,
            };
            return vec![Word {
                tile: keys,
                turning,
            }];
        }
        if keys.dtype == Dtype::F32 {
            keys = self.converted(Dtype::I32, keys);
        }
        let bits = |op, bits| (op, Scalar::bits(bits));
        let upper = [
            bits(AluOp::ShiftRight, SPARE_KEY_BITS),
            bits(AluOp::Xor, HIGH_PATTERN),
        ];
        let high = self.on_bits(keys, &upper).typed(Dtype::F32);
        let spare = self.on_bits(keys, &[bits(AluOp::And, (1 << SPARE_KEY_BITS) - 1)]);
        let counts = self.tile_like(Dtype::I32, keys);
        self.kernel.push(Op::Iota {
            dst: counts,
            base: (batch.first * pass.segment % pass.length) as i32,
            partition_step: keys.elements() as i32,
            ramp: counts.dims,
        });
        let within_row = [
            bits(AluOp::And, pass.length as u32 - 1),
            bits(AluOp::Xor, POSITION_MASK),
        ];
        let positions = self.on_bits(counts, &within_row);
        let shifted = (AluOp::Multiply, LONGEST_NETWORK as f32);
        let low = self.combined_twice(spare, shifted, (AluOp::Add, positions));
        let words = [(high, u32::MAX >> SPARE_KEY_BITS), (low, SIGN)];
        Vec::from(words.map(|(tile, turning)| Word { tile, turning }))
    }

    fn store_words(&mut self, step: &Rows, batch: Batch, kept: usize, words: &[Word]) {
        let window = |n: usize| batch.window(&in_rows_of(&step.outputs[n].0, kept), 0, kept);
        let [high, low] = words else {
            return self.store_run(&window(0), words[0].tile);
        };
        let bits = |op, bits| (op, Scalar::bits(bits));
        let low = self.converted(Dtype::I32, low.tile);
        let upper = [
            bits(AluOp::Xor, HIGH_PATTERN),
            bits(AluOp::ShiftLeft, SPARE_KEY_BITS),
        ];
        let upper = self.on_bits(high.tile, &upper);
        let spare = self.on_bits(low, &[bits(AluOp::ShiftRight, POSITION_BITS)]);
        let mut keys = self.combined(Dtype::I32, AluOp::Or, upper, spare);
        if step.outputs[0].0.element == ElementType::F32 {
            keys = self.converted(Dtype::F32, keys);
        }
        self.store_run(&window(0), keys);
        if step.outputs.len() > 1 {
            let steps = [AluOp::And, AluOp::Xor].map(|op| bits(op, POSITION_MASK));
            let positions = self.on_bits(low, &steps);
            self.store_run(&window(1), positions);
        }
    }

    fn converted(&mut self, dtype: Dtype, src: View) -> View {
        let dst = self.tile_like(dtype, src);
        self.kernel.copy(dst, src);
        dst
    }

    /// Turns each partition's segment over, once for each of `bits` that is set in its number.
    fn turn(&mut self, words: &mut [Word], batch: Batch, bits: &[u32]) {
        if bits.is_empty() {
            return;
        }
        let numbers = self.kernel.sbuf(Dtype::I32, batch.partitions as u32, 1);
        self.kernel.push(Op::Iota {
            dst: numbers,
            base: batch.first as i32,
            partition_step: 1,
            ramp: numbers.dims,
        });
        let everywhere = |&bit: &u32| {
            let steps = [(AluOp::ShiftLeft, 31 - bit), (AluOp::ArithShiftRight, 31)];
            self.on_bits(numbers, &steps.map(|(op, by)| (op, Scalar::bits(by))))
        };
        let masks: Vec<View> = bits.iter().map(everywhere).collect();
        for word in words {
            let step = |&mask: &View| {
                let mask = self.on_bits(mask, &[(AluOp::And, Scalar::bits(word.turning))]);
                (AluOp::Xor, mask.column(0).into())
            };
            let steps: Vec<(AluOp, Scalar)> = masks.iter().map(step).collect();
            word.tile = self.on_bits(word.tile, &steps).typed(word.tile.dtype);
        }
    }

    fn exchange_pairs(&mut self, words: &mut [Word], stage: Stage) {
        let (Stage::Apart(run) | Stage::Mirrored(run) | Stage::Halving(run)) = stage;
        let pairs = words[0].tile.elements() as u32 / 2;
        let half = |tile: View, start: usize, step: i32| {
            let outer = Dim::new(pairs / run as u32, 2 * run as i32);
            let half = tile.strided(start as u64, [outer, Dim::new(run as u32, step)]);
            match (run, outer.count) {
                (1, _) => half.with_dims([outer].into()),
                (_, 1) => half.with_dims([half.dims[1]].into()),
                _ => half,
            }
        };
        let sources = |word: &Word| match stage {
            Stage::Apart(_) => [half(word.tile, 0, 1), half(word.tile, run, 1)],
            _ => [half(word.tile, 0, 1), half(word.tile, 2 * run - 1, -1)],
        };
        let [a, b] = sources(&words[0]);
        let lows = words.get(1).map(sources);
        // The second half of a mirrored stage is written forwards, and is bitonic all the same.
        let mut destinations = |word: &mut Word| {
            if let Stage::Halving(_) = stage {
                word.tile = self.tile_like(word.tile.dtype, a);
                return vec![word.tile];
            }
            word.tile = self.tile_like(word.tile.dtype, word.tile);
            vec![half(word.tile, 0, 1), half(word.tile, run, 1)]
        };
        let destinations: Vec<Vec<View>> = words.iter_mut().map(&mut destinations).collect();

        let on_integers = a.dtype == Dtype::I32 || lows.is_some() && self.compares_integers();
        let (dtype, ops) = match on_integers {
            true => (Dtype::I32, [AluOp::MaxInt, AluOp::MinInt]),
            false => (Dtype::F32, [AluOp::Max, AluOp::Min]),
        };
        for (&dst, op) in destinations[0].iter().zip(ops) {
            let [dst, a, b] = [dst, a, b].map(|view| view.typed(dtype));
            self.kernel.tensor_tensor(op, dst, a, b);
        }
        let Some([low_a, low_b]) = lows else { return };
        let high_lead = self.combined(Dtype::F32, AluOp::Subtract, b, a);
        let low_lag = self.combined(Dtype::F32, AluOp::Subtract, low_a, low_b);
        let weighted = (AluOp::Multiply, HIGH_WEIGHT);
        let swaps = self.combined_twice(high_lead, weighted, (AluOp::Gt, low_lag));
        let change = self.combined(Dtype::F32, AluOp::Multiply, swaps, low_lag);
        let updates = [(AluOp::Subtract, low_a), (AluOp::Add, low_b)];
        for (&dst, (op, low)) in destinations[1].iter().zip(updates) {
            self.kernel.tensor_tensor(op, dst, low, change);
        }
    }
}
