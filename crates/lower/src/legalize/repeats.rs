//! Scatters that combine, where several updates may have one place.
//!
//! A transfer that adds cannot take an index twice, by NKI's reference. So the updates of a place
//! are combined before anything is written: by a comparison with every place if there are few, by a
//! matmul if they are only counted, and otherwise after a sort. Only an associative operation allows
//! that. Any other combiner takes the updates of each place in turn, starting from the old value.

use opentrn_backend::ir::Chip;
use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::control::repeat_while;
use super::indexing::read_runs;
use super::reduce::{Combiner, each, reduce};
use super::running::running;
use super::sort::sort_keys;
use super::top_k::descending;
use super::value::V;
use crate::core::SHORTEST_RUNNING;

const PARTITIONS: usize = Chip::PARTITIONS;
/// Up to this many elements, a scatter compares every update with every row of its target, instead
/// of sorting. It is not measured: so many f32 are 4 MiB, which stay in SBUF.
const DENSE_ELEMENTS: usize = 1 << 20;
/// With more places, making the matmul's operands takes longer than sorting.
const MOST_COUNTED_PLACES: usize = 1 << 18;
/// With more updates than this times the places, the matmul itself does, unless it fills no more
/// than the Tensor Engine's array.
const MOST_COUNTING_PRODUCTS: usize = 1 << 30;
/// Sorted updates are combined in blocks of so many. Each costs three instructions, and each level
/// of blocks three transfers in a row, which take about as long as these.
const BLOCK: usize = 16;
/// A round of a loop takes so many turns. The engines' meeting is as long as a few small ones.
const TURNS_IN_A_ROUND: usize = 4;
/// Sums and the quotients that find a run's number are exact in f32 below this.
const EXACT_NUMBERS: usize = 1 << 21;

/// Runs of one length, for each target, and the offset at which each is combined with it.
pub struct Updates<'a> {
    pub offsets: V<'a>,
    pub runs: Vec<V<'a>>,
    /// The offset of those that go nowhere, which is the size of a target.
    pub dropped: usize,
}

impl<'a> Updates<'a> {
    fn count(&self) -> usize {
        self.offsets.count()
    }

    fn length(&self) -> usize {
        self.runs[0].dims()[1]
    }

    /// Whether there is one target, and every run is the same.
    fn are_alike(&self) -> bool {
        let &[runs] = &self.runs[..] else {
            return false;
        };
        let source = match runs.op() {
            Op::Reshape => runs.operand(0),
            _ => runs,
        };
        matches!(source.op(), Op::Broadcast { dimensions }
            if dimensions.is_empty() || source == runs && dimensions == &[1])
    }

    /// Whether the sum at a place is a product with the number of its updates.
    fn are_counted(&self, combiner: Combiner) -> bool {
        let element = self.runs[0].element();
        matches!(combiner, Combiner::Binary(Add))
            && self.are_alike()
            && i32::try_from(self.dropped / self.length()).is_ok()
            && self.offsets.element() == S32
            && (element.is_integer() || matches!(element, F32 | Bf16 | F16))
            && (SHORTEST_RUNNING..EXACT_NUMBERS).contains(&self.count())
    }

    /// The whole result, if there is a quicker way to it than by writing runs.
    pub fn applied_densely(&self, x: V<'a>, combiner: Combiner) -> Option<V<'a>> {
        let products = self.dropped.saturating_mul(self.count());
        if self.are_counted(combiner)
            && self.length() == 1
            && self.dropped <= MOST_COUNTED_PLACES
            && (products <= MOST_COUNTING_PRODUCTS || self.dropped <= PARTITIONS * PARTITIONS)
            && products > DENSE_ELEMENTS / 8
        {
            let counts = self.counts().reshape(x.dims());
            let update = self.runs[0].slice(0, 0..1).reshape(&[]);
            let sums = x + times(update.broadcast(x.dims(), &[]), counts, self.count());
            return Some(x.replace(counts.gt(0), sums));
        }
        let (_, identity) = combiner.with_identity(x)?;
        (products <= DENSE_ELEMENTS).then(|| {
            let dims = [self.dropped / self.length(), self.length(), self.count()];
            let starts = x.graph.iota(S32, &dims, 0) * self.length();
            let hits = starts.equals(self.offsets.broadcast(&dims, &[2]));
            let runs = self.runs[0].transpose(&[1, 0]).broadcast(&dims, &[1, 2]);
            let terms = identity.broadcast(&dims, &[]).replace(hits, runs);
            let totals = reduce(&[terms, identity], &[2], combiner)[0];
            let combined = combiner.apply(&[x], &[totals.reshape(x.dims())])[0];
            if !x.element().is_float() || x.splat() == Some(0) {
                return combined;
            }
            // Arithmetic would change a -0 or a NaN that no update changes.
            let changes = match combiner {
                Combiner::Binary(Add) => hits & runs.order_key().f32().differs(-1),
                _ => hits,
            };
            x.replace(changes.reduce(Or, &[2]).reshape(x.dims()), combined)
        })
    }

    /// How many updates each place has, as f32. An offset is two digits, and the product of their
    /// one-hot matrices counts each pair.
    fn counts(&self) -> V<'a> {
        let graph = self.offsets.graph;
        let bits = self.dropped.next_power_of_two().ilog2().div_ceil(2);
        let sizes = [self.dropped.div_ceil(1 << bits), 1 << bits];
        let columns = self.count().div_ceil(PARTITIONS);
        let padding = (PARTITIONS * columns - self.count()) as i64;
        let offsets = self.offsets.pad_dim(0, 0, padding, self.dropped);
        let offsets = offsets.reshape(&[PARTITIONS, columns]);
        let digits = [offsets >> bits, offsets & (sizes[1] - 1)];
        // The two lie in different orders, which keeps the partitions an axis of their own.
        let one_hot = |n: usize| {
            let mut dims = vec![PARTITIONS, columns];
            dims.insert(2 - n, sizes[n]);
            let digit = digits[n].f32().spread(&dims, &[2 - n]);
            graph.iota(F32, &dims, 2 - n).equals(digit).convert(Bf16)
        };
        let dims = DotDims {
            lhs_contracting: vec![0, 1],
            rhs_contracting: vec![0, 2],
            ..DotDims::default()
        };
        let op = Op::Dot(Box::new(dims));
        let counts = graph.emit(op, ArrayShape::new(F32, sizes), &[0, 1].map(one_hot));
        counts.reshape(&[counts.count()]).slice(0, 0..self.dropped)
    }

    /// The number of each update's place, which has fewer bits to sort than its offset.
    fn keys(&self) -> V<'a> {
        let length = self.length();
        let places = self.dropped / length;
        if length == 1 || places >= EXACT_NUMBERS {
            let keys = (self.offsets / length).bounded(0, places as i128);
            let fits = keys.facts().fits(S32);
            return if fits { keys.convert(S32) } else { keys };
        }
        let quotients = self.offsets.f32() * (length as f64).recip() + 0.5;
        let keys = quotients.floor_of_small().exactly(S32);
        keys.bounded(0, places as i128)
    }

    /// Undoes [`Updates::keys`].
    fn offsets_of(&self, keys: V<'a>) -> V<'a> {
        keys.convert(self.offsets.element()) * self.length()
    }

    /// Updates that have the same effect when they are applied one after another. Within each, runs
    /// that share a place are equal.
    pub fn without_repeats(self, combiner: Combiner) -> Vec<Self> {
        if self.are_alike() && matches!(combiner, Combiner::Binary(Maximum | Minimum | And | Or)) {
            return vec![self];
        }
        if self.are_counted(combiner) {
            return vec![self.counted()];
        }
        let (keys, order) = sort_keys(self.keys());
        let length = self.length();
        let order = by_blocks(order, 0);
        let starts = order.reshape(&[order.count()]) * length;
        let dims = [order.dims(), &[length]].concat();
        let mut runs = each(&self.runs, |x| read_runs(x, starts, length).reshape(&dims));
        let mut offsets = by_blocks(self.offsets_of(keys), self.dropped);
        // The last of a block may have a place in common with later blocks, so those go up a level.
        // They come before the rest of their places' updates, and are applied first.
        let mut levels = Vec::new();
        loop {
            let [block, blocks] = [offsets.dims()[0], offsets.dims()[1]];
            let next = offsets.pad_dim(0, -1, 1, -1);
            let goes_on = offsets.equals(next);
            let mut totals = vec![each(&runs, |x| x.slice(0, 0..1))];
            for n in 1..block {
                let own = each(&runs, |x| x.slice(0, n..n + 1));
                let joins = goes_on.slice(0, n - 1..n).broadcast(own[0].dims(), &[0, 1]);
                let combined = combiner.apply(&totals[n - 1], &own);
                let pairs = own.into_iter().zip(combined);
                totals.push(pairs.map(|(own, all)| own.replace(joins, all)).collect());
            }
            let written = if blocks == 1 { block } else { block - 1 };
            let joined = |array: usize| {
                let parts = Vec::from_iter(totals[..written].iter().map(|total| total[array]));
                let parts = offsets.graph.concatenate(&parts, 0);
                parts.reshape(&[written * blocks, length])
            };
            let ends = offsets.replace(goes_on, self.dropped).slice(0, 0..written);
            levels.push(Self {
                offsets: ends.reshape(&[ends.count()]),
                runs: (0..runs.len()).map(joined).collect(),
                dropped: self.dropped,
            });
            if blocks == 1 {
                return levels.into_iter().rev().collect();
            }
            runs = each(&totals[block - 1], |x| by_blocks(x.index(0, 0), 0));
            offsets = by_blocks(offsets.index(0, block - 1), self.dropped);
        }
    }

    /// The same updates, with those of each place together and in their order.
    pub fn sorted(self) -> Self {
        let (keys, order) = sort_keys(self.keys());
        let length = self.length();
        Self {
            offsets: self.offsets_of(keys),
            runs: each(&self.runs, |x| read_runs(x, order * length, length)),
            dropped: self.dropped,
        }
    }

    /// Of [sorted](Updates::sorted) updates, the offsets of those that are the last of their places.
    pub fn last_offsets(&self) -> V<'a> {
        let next = self.offsets.pad_dim(0, -1, 1, -1);
        (self.offsets).replace(self.offsets.equals(next), self.dropped)
    }

    /// What each of [sorted](Updates::sorted) updates leaves at its place, which held `old`.
    ///
    /// In a turn, every update is applied to what the one before it left in the turn before. So
    /// `n` turns settle the first `n` updates of every place.
    pub fn applied_in_turn(&self, old: &[V<'a>], combiner: Combiner) -> Vec<V<'a>> {
        let previous = self.offsets.pad_dim(0, 1, -1, -1);
        let follows = self.offsets.equals(previous) & self.offsets.lt(self.dropped);
        let first = combiner.apply(old, &self.runs);
        let state = [&[follows, follows], &first[..], old, &self.runs].concat();
        let last = match self.count() - 1 {
            turns @ ..=TURNS_IN_A_ROUND => take_turns(&state, turns, combiner),
            _ => repeat_while(
                &state,
                |state| state[0].reduce(Or, &[0]),
                |state| take_turns(state, TURNS_IN_A_ROUND, combiner),
            ),
        };
        last[2..2 + old.len()].to_vec()
    }

    /// After a sort, the last of each place's updates stands for all, by how far back the first is.
    fn counted(self) -> Self {
        let count = self.count();
        let keys = descending(self.keys().reshape(&[1, count])).reshape(&[count]);
        let positions = keys.graph.iota(F32, &[count], 0);
        let is_first = keys.differs(keys.pad_dim(0, 1, -1, -1));
        let firsts = running(is_first.f32() * positions, 0, Maximum, false);
        let counts = positions - firsts.expect("there are enough of them") + 1;
        let runs = self.runs[0];
        let goes_on = keys.equals(keys.pad_dim(0, -1, 1, -1));
        Self {
            offsets: self.offsets_of(keys).replace(goes_on, self.dropped),
            runs: vec![times(runs, counts.broadcast(runs.dims(), &[0]), count)],
            dropped: self.dropped,
        }
    }
}

/// The `state` says which updates are not settled, and which follow another of their place. Then
/// come what they leave so far, the old values and the updates, each for every target.
fn take_turns<'a>(state: &[V<'a>], turns: usize, combiner: Combiner) -> Vec<V<'a>> {
    let mut is_open = state[0];
    let follows = state[1];
    let (left, given) = state[2..].split_at((state.len() - 2) / 3);
    let (old, runs) = given.split_at(left.len());
    let earlier = |x: V<'a>| x.pad_dim(0, 1, -1, 0);
    let joins = follows.broadcast(old[0].dims(), &[0]);
    let mut left = left.to_vec();
    for _ in 0..turns {
        let found = (old.iter().zip(left)).map(|(old, left)| old.replace(joins, earlier(left)));
        left = combiner.apply(&Vec::from_iter(found), runs);
        is_open = follows & earlier(is_open);
    }
    [&[is_open, follows], &left[..], given].concat()
}

/// The sum of `counts` terms `x`. They are whole f32, of at most `most`.
fn times<'a>(x: V<'a>, counts: V<'a>, most: usize) -> V<'a> {
    match x.element() {
        element if element.is_float() => (x.f32() * counts).convert(element),
        element => {
            x * counts
                .exactly(S32)
                .bounded(0, most as i128)
                .convert(element)
        }
    }
}

/// Cuts the first dimension into blocks, as `[place in the block, block]`.
fn by_blocks(x: V, fill: usize) -> V {
    let count = x.dims()[0];
    let block = count.min(BLOCK);
    let blocks = count.div_ceil(block);
    let mut order = Vec::from_iter(0..=x.rank());
    order.swap(0, 1);
    x.pad_dim(0, 0, (blocks * block - count) as i64, fill)
        .reshape(&[&[blocks, block], &x.dims()[1..]].concat())
        .transpose(&order)
}
