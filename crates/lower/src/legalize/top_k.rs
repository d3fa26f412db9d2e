//! The largest elements of each row, with ties in their order, and the first extreme one.
//!
//! A long row is first cut into groups. The `k` largest elements lie in the `k` groups with the
//! largest maxima: an element outside them is beaten by one in each. So one pass over the row, on
//! all partitions, leaves two searches that are far shorter: of the maxima, and of those groups.

use opentrn_backend::cost::Nanoseconds;
use opentrn_backend::ir::Chip;
use opentrn_hlo::BinaryOp::{Maximum, Minimum};
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;
use rustc_hash::FxHashMap;

use super::along::{runs_along, take_along};
use super::facts::EXACT;
use super::value::V;
use crate::nest::RowWork;
use crate::ranking::{LONGEST_NETWORK, Search, TRIP_THROUGH_HBM, sweep, tiles};

/// The sizes of group that are tried. With fewer, a group is less than a burst of HBM.
const GROUPS: [usize; 7] = [4, 8, 16, 32, 64, 128, 256];
/// From this length on, the four passes that groups save the search for one extreme element take
/// longer than fetching a group.
const LEAST_GROUPED_ROW: usize = 1024;

/// Matrices of s32, with a row for each row that was searched.
#[derive(Clone, Copy)]
pub struct Largest<'a> {
    pub keys: V<'a>,
    pub positions: V<'a>,
}

/// What the elements of a matrix are ranked by.
#[derive(Clone, Copy)]
pub struct Ranking<'a, 'b> {
    /// Gives an s32 for each element, whatever its place.
    pub key: &'b dyn Fn(V<'a>) -> V<'a>,
    /// Whether the later of equal elements comes first.
    pub prefers_later: bool,
}

impl<'a> Ranking<'a, '_> {
    pub fn of_keys(prefers_later: bool) -> Self {
        Self {
            key: &|keys| keys,
            prefers_later,
        }
    }
}

fn search_of(keys: V, kept: usize, has_positions: bool) -> Search {
    Search {
        rows: keys.dims()[0],
        length: keys.dims()[1],
        kept,
        is_wide: !keys.facts().is_exact(),
        has_positions,
    }
}

/// The core's own top-k. Positions cost nothing unless they are used.
fn core(keys: V, kept: usize) -> Largest {
    let graph = keys.graph;
    let facts = keys.facts();
    let &[rows, length] = keys.dims() else {
        unreachable!("the callers pass a matrix")
    };
    if length == 1 {
        let positions = keys.fill(0);
        return Largest { keys, positions };
    }
    let source = if facts.is_exact() { keys.f32() } else { keys };
    let shapes = [source.element(), S32].map(|element| ArrayShape::new(element, [rows, kept]));
    let op = Op::TopK {
        k: kept,
        largest: true,
    };
    let results = graph.emit_several(op, &shapes, &[source]);
    let keys = match facts.is_exact() {
        true => results[0].exactly(S32),
        false => results[0],
    };
    Largest {
        keys: keys.bounded(facts.least, facts.greatest),
        positions: results[1].bounded(0, length as i128 - 1),
    }
}

/// Each row of s32 keys, in descending order.
pub fn descending(keys: V) -> V {
    core(keys, keys.dims()[1]).keys
}

/// A search of the whole rows. Where a network can carry each position in its key's word, it does a
/// third of the work.
fn search(keys: V, kept: usize) -> Largest {
    let facts = keys.facts();
    let places = keys.dims()[1].next_power_of_two();
    let half = (facts.greatest - facts.least) / 2 + 1;
    let fits_a_word = half * places as i128 <= 1 << 31;
    if !fits_a_word || search_of(keys, kept, true).best().0 != RowWork::Network {
        return core(keys, kept);
    }
    let middle = facts.least + half;
    let last = places - 1;
    let words = (keys - middle) * places + (keys.fill(last) - keys.graph.iota(S32, keys.dims(), 1));
    let words = core(words, kept).keys;
    Largest {
        keys: (words.shr_signed(places.ilog2()) + middle).bounded(facts.least, facts.greatest),
        positions: ((words & last) ^ last).bounded(0, keys.dims()[1] as i128 - 1),
    }
}

/// The positions of the largest wide keys, if their order does not matter. The high bits of the
/// last one are a threshold. A key's low bits count only at it, which leaves an f32 room for the
/// position.
fn in_any_order(keys: V, kept: usize, prefers_later: bool) -> V {
    let dims = keys.dims();
    let places = dims[1].next_power_of_two();
    let high = keys.shr_signed(8).bounded(-(1 << 23), (1 << 23) - 1);
    let threshold = core(high, kept).keys.f32().index(1, kept - 1);
    let distance = high.f32() - threshold.spread(dims, &[1]);
    let class = (distance * 256 + (keys & 255).f32()).max(-1).min(256);
    let position = keys.graph.iota(F32, dims, 1);
    let words = match prefers_later {
        true => class * places + position,
        false => class * places - position,
    };
    let most = 257 * places as i128;
    let words = core(words.exactly(S32).bounded(-most, most), kept).keys;
    let positions = if prefers_later { words } else { -words };
    (positions & (places - 1)).bounded(0, dims[1] as i128 - 1)
}

/// Chooses the sizes of groups for one search and those that it leads to.
struct Grouping {
    search: Search,
    /// For a length of row: its best price, and the groups that this takes.
    known: FxHashMap<usize, (Nanoseconds, Option<usize>)>,
}

impl Grouping {
    fn best(&mut self, length: usize) -> (Nanoseconds, Option<usize>) {
        if let Some(&known) = self.known.get(&length) {
            return known;
        }
        let Search { rows, kept, .. } = self.search;
        let whole = Search {
            length,
            ..self.search
        };
        let mut best = match length <= LONGEST_NETWORK {
            true => (whole.best().1, None),
            false => (Nanoseconds::MAX, None),
        };
        for group in GROUPS
            .into_iter()
            .filter(|group| 2 * (kept + 1) * group <= length)
        {
            let ordering = Search {
                length: kept,
                is_wide: false,
                has_positions: false,
                ..self.search
            };
            // The maxima of wide keys take four instructions. They go through HBM to reach their
            // row's partition, and the groups' numbers and the groups go there and back.
            let sweeps = if whole.is_wide { 4 } else { 1 };
            let price = sweeps * sweep((rows * length).div_ceil(Chip::PARTITIONS))
                + ordering.best().1
                + tiles(rows * kept) * sweep(group)
                + 5 * TRIP_THROUGH_HBM;
            let searches = [length / group, kept * group + length % group];
            let price = searches.into_iter().fold(price, |price, length| {
                price.saturating_add(self.best(length).0)
            });
            if price < best.0 {
                best = (price, Some(group));
            }
        }
        self.known.insert(length, best);
        best
    }
}

/// The whole groups of each row, as a third dimension.
fn in_groups(x: V, group: usize) -> V {
    let count = x.dims()[1] / group;
    x.slice(1, 0..count * group)
        .reshape(&[x.dims()[0], count, group])
}

/// The `chosen` groups of each row, and then the elements after the last whole group.
fn candidates<'a>(x: V<'a>, chosen: V<'a>, group: usize) -> V<'a> {
    let length = x.dims()[1];
    let rest = x.slice(1, length / group * group..length);
    x.graph
        .concatenate(&[runs_along(x, chosen * group, group), rest], 1)
}

/// Where in their rows of `length` the candidates at `places` are.
fn positions_of<'a>(places: V<'a>, chosen: V<'a>, group: usize, length: usize) -> V<'a> {
    let chosen = match length % group {
        0 => chosen,
        _ => chosen.pad_dim(1, 0, 1, length / group),
    };
    let groups = match chosen.dims()[1] {
        1 => chosen,
        _ => take_along(chosen, places >> group.ilog2()),
    };
    (groups * group + (places & (group - 1))).bounded(0, length as i128 - 1)
}

/// The `kept` largest of each row of a matrix, from the largest on. `None` if rows are too long.
pub fn largest<'a>(x: V<'a>, ranking: Ranking<'a, '_>, kept: usize) -> Option<Largest<'a>> {
    let keys = (ranking.key)(x);
    if kept == 1 && !ranking.prefers_later {
        let [keys, positions] = first_extreme(keys, 1, true).map(|x| x.reshape(&[x.count(), 1]));
        return Some(Largest { keys, positions });
    }
    let mut grouping = Grouping {
        search: search_of(keys, kept, true),
        known: FxHashMap::default(),
    };
    let (price, _) = grouping.best(x.dims()[1]);
    (price < Nanoseconds::MAX).then(|| by_groups(x, ranking, &mut grouping))
}

fn by_groups<'a>(x: V<'a>, ranking: Ranking<'a, '_>, grouping: &mut Grouping) -> Largest<'a> {
    let length = x.dims()[1];
    let kept = grouping.search.kept;
    let Some(group) = grouping.best(length).1 else {
        let keys = (ranking.key)(x);
        if !ranking.prefers_later {
            return search(keys, kept);
        }
        let Largest { keys, positions } = search(keys.reverse(&[1]), kept);
        let positions = positions.fill(length - 1) - positions;
        return Largest { keys, positions };
    };
    let maxima = (ranking.key)(in_groups(x, group)).reduce(Maximum, &[2]);
    let whole = search_of(maxima, kept, true);
    let is_last = grouping.best(whole.length).1.is_none();
    let chosen = match is_last && whole.is_wide && whole.best().0 == RowWork::Rounds {
        true => in_any_order(maxima, kept, ranking.prefers_later),
        false => by_groups(maxima, Ranking::of_keys(ranking.prefers_later), grouping).positions,
    };
    // Ties are settled by place, so the groups must stay in the order that they had.
    let chosen = descending(chosen.reversed_if(true)).reversed_if(true);
    let found = by_groups(candidates(x, chosen, group), ranking, grouping);
    Largest {
        keys: found.keys,
        positions: positions_of(found.positions, chosen, group, length),
    }
}

/// The greatest or least element along a dimension, and its first position. A NaN beats any number.
pub fn first_extreme(x: V, dim: usize, greatest: bool) -> [V; 2] {
    if x.element().is_small_float() {
        let [value, position] = first_extreme(x.f32(), dim, greatest);
        return [value.convert(x.element()), position];
    }
    let op = if greatest { Maximum } else { Minimum };
    let length = x.dims()[dim];
    let is_innermost = x.dims()[dim + 1..].iter().all(|&size| size == 1);
    if length as i128 >= EXACT || is_innermost && length >= LEAST_GROUPED_ROW {
        let kept = other_dims(x.rank(), &[&[dim]]);
        let rows = x.transpose(&[&kept[..], &[dim]].concat());
        let rows = rows.reshape(&[x.count() / length, length]);
        let group = 1 << length.ilog2().div_ceil(2);
        let column = |x: V<'_>| [x.count(), 1];
        let [_, chosen] = first_extreme(in_groups(rows, group).reduce(op, &[2]), 1, greatest);
        let chosen = chosen.reshape(&column(chosen));
        let [value, place] = first_extreme(candidates(rows, chosen, group), 1, greatest);
        let position = positions_of(place.reshape(&column(place)), chosen, group, length);
        return [value, position].map(|result| result.reshape(&pick(x.dims(), &kept)));
    }
    let value = x.reduce(op, &[dim]);
    let wins = x.equals(value.spread(x.dims(), &[dim])) | x.differs(x);
    let before_end = x.graph.iota(F32, x.dims(), dim) - length;
    let position = (wins.f32() * before_end).reduce(Minimum, &[dim]) + length;
    [value, position.exactly(S32).bounded(0, length as i128 - 1)]
}
