//! Sorting and top-k, as a bitonic network whose exchanges all point the same way. Each element
//! carries its position, which breaks ties and marks the padding up to a power of two; the padding
//! then never moves.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::facts::EXACT;
use super::integer::difference;
use super::reduce::each;
use super::value::V;

/// Whether the first element goes before the second. Each is given as all its arrays, with its
/// position last.
type Order<'a, 'b> = &'b dyn Fn(&[V<'a>], &[V<'a>]) -> V<'a>;

/// Orders by the first array, an integer of at most 32 bits, and then by position.
fn by_key<'a>(descending: bool) -> impl Fn(&[V<'a>], &[V<'a>]) -> V<'a> {
    move |a, b| {
        let weight = if descending { -2 * EXACT } else { 2 * EXACT };
        (difference(a[0], b[0]) * weight + (a[a.len() - 1] - b[b.len() - 1])).lt(0)
    }
}

/// The first `keep` elements, in order, along the last dimension. The positions come last, as f32.
fn network<'a>(arrays: &[V<'a>], keep: usize, before: Order<'a, '_>) -> Vec<V<'a>> {
    let graph = arrays[0].graph;
    let (&size, outer) = arrays[0].dims().split_last().expect("verified");
    let rows = outer.iter().product::<usize>();
    let result = [outer, &[keep]].concat();
    if size as i128 > EXACT {
        let arrays = [arrays, &[arrays[0].f32()]].concat();
        return each(&arrays, |x| {
            graph.refuse(
                "sorting more than 2^24 elements",
                &ArrayShape::new(x.element(), &result[..]),
            )
        });
    }
    let mut length = size.next_power_of_two();
    let kept = keep.next_power_of_two();
    let mut arrays = each(arrays, |x| {
        x.reshape(&[rows, size])
            .pad_dim(1, 0, (length - size) as i64, 0)
    });
    arrays.push(graph.iota(F32, &[rows, length], 1));
    // Pairs elements `half` apart or, if `mirror`, from opposite ends of two sorted runs of that
    // length.
    let pairs = |arrays: &[V<'a>], half: usize, mirror: bool| {
        let own = each(arrays, |x| {
            x.reshape(&[rows, x.count() / rows / half / 2, 2, half])
        });
        let partner = each(&own, |x| x.reverse(if mirror { &[2, 3] } else { &[2] }));
        let first = each(&own, |x| x.slice(2, 0..1));
        let second = each(&partner, |x| x.slice(2, 0..1));
        let swap = before(&second, &first);
        let swap = if size.is_power_of_two() {
            swap
        } else {
            swap & second[second.len() - 1].lt(size)
        };
        (own, partner, swap)
    };
    let exchange = |arrays: &[V<'a>], half: usize, mirror: bool| {
        let (own, partner, swap) = pairs(arrays, half, mirror);
        let both = match mirror && half > 1 {
            true => graph.concatenate(&[swap, swap.reverse(&[3])], 2),
            false => swap.broadcast(own[0].dims(), &[0, 1, 2, 3]),
        };
        own.into_iter()
            .zip(partner)
            .map(|(own, partner)| own.replace(both, partner))
            .collect::<Vec<_>>()
    };
    let merge = |arrays: Vec<V<'a>>, run: usize| {
        (0..run.ilog2())
            .rev()
            .fold(arrays, |arrays, bit| exchange(&arrays, 1 << bit, false))
    };
    for run in (0..kept.ilog2()).map(|bit| 1 << bit) {
        arrays = merge(exchange(&arrays, run, true), run);
    }
    // Of each two runs, only the better half can still be among the first.
    while length > kept {
        let (own, partner, swap) = pairs(&arrays, kept, true);
        let better = own
            .into_iter()
            .zip(partner)
            .map(|(own, partner)| own.slice(2, 0..1).replace(swap, partner.slice(2, 0..1)));
        (arrays, length) = (merge(better.collect(), kept), length / 2);
    }
    each(&arrays, |x| {
        x.reshape(&[rows, length])
            .slice(1, 0..keep)
            .reshape(&result)
    })
}

/// Sorts a vector of integers stably. Gives it, and the position that each element had.
pub fn sort_keys(keys: V) -> (V, V) {
    let sorted = network(&[keys], keys.count(), &by_key(false));
    (
        sorted[0],
        sorted[1].exactly(S32).bounded(0, keys.count() as i128 - 1),
    )
}

pub fn top_k(x: V, k: usize, largest: bool, index_type: ElementType) -> Vec<V> {
    let key = x.order_key();
    let size = x.dims()[x.rank() - 1];
    let sorted = if key.element().bytes() == 8 {
        let direction = if largest {
            Direction::Gt
        } else {
            Direction::Lt
        };
        network(&[x], k, &|a, b| {
            a[0].compare(direction, b[0])
                .replace(a[0].equals(b[0]), a[1].lt(b[1]))
        })
    } else {
        network(&[key, x], k, &by_key(largest)).split_off(1)
    };
    vec![
        sorted[0],
        sorted[1]
            .exactly(S32)
            .bounded(0, size as i128 - 1)
            .convert(index_type),
    ]
}

pub fn sort<'a>(
    arrays: &[V<'a>],
    dimension: usize,
    stable: bool,
    comparator: ComputationId,
) -> Vec<V<'a>> {
    let graph = arrays[0].graph;
    let size = arrays[0].dims()[dimension];
    let order = [
        &other_dims(arrays[0].rank(), &[&[dimension]])[..],
        &[dimension],
    ]
    .concat();
    let count = arrays.len();
    let arrays = each(arrays, |x| x.transpose(&order));
    let sorted = if let Some((key, descending)) = key_of(&arrays, comparator) {
        network(&[&[key], &arrays[..]].concat(), size, &by_key(descending)).split_off(1)
    } else {
        let less = |a: &[V<'a>], b: &[V<'a>]| {
            graph.run(comparator, &interleaved(&a[..count], b), Some(a[0].dims()))[0]
        };
        // XLA leaves the order of ties open unless asked; positions that go with the keys should
        // still be repeatable.
        match stable || count > 1 {
            true => network(&arrays, size, &|a, b| {
                less(a, b) | (!less(b, a) & a[count].lt(b[count]))
            }),
            false => network(&arrays, size, &less),
        }
    };
    each(&sorted[..count], |x| x.transpose(&inverse(&order)))
}

fn interleaved<'a>(a: &[V<'a>], b: &[V<'a>]) -> Vec<V<'a>> {
    a.iter().zip(b).flat_map(|(&a, &b)| [a, b]).collect()
}

/// If the comparator is `f(a) < f(b)` or `f(a) > f(b)` in a total order: f of the arrays, once, and
/// which of the two.
fn key_of<'a>(arrays: &[V<'a>], comparator: ComputationId) -> Option<(V<'a>, bool)> {
    let graph = arrays[0].graph;
    let computation = &graph.context.source[comparator];
    let root = &computation[computation.root];
    let Op::Compare {
        direction: direction @ (Direction::Lt | Direction::Gt),
        total_order,
    } = root.op
    else {
        return None;
    };
    // For each instruction: bit 0 if it depends on the first element, and bit 1 if on the second.
    let mut sides = Vec::new();
    for instruction in &computation.instructions {
        sides.push(match instruction.op {
            Op::Parameter(number) => 1 << (number % 2),
            _ => instruction
                .operands
                .iter()
                .fold(0, |union, id| union | sides[id.index()]),
        });
    }
    if root.operands.iter().map(|id| sides[id.index()]).ne([1, 2]) {
        return None;
    }
    // Given the same arrays on both sides, the same function gives the same node.
    let values = graph.run_all(
        comparator,
        &interleaved(arrays, arrays),
        Some(arrays[0].dims()),
    );
    let [left, right] = [0, 1].map(|n| values[root.operands[n].index()][0]);
    let usable =
        left == right && left.element().bytes() <= 4 && (total_order || !left.element().is_float());
    usable.then(|| (left.order_key(), direction == Direction::Gt))
}
