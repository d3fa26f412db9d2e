//! Sorting by any comparator, and of rows or keys that are too long for the core.
//!
//! It is a bitonic network of element-wise operations, whose exchanges all point the same way. Each
//! element carries its position, which breaks ties and marks the padding up to a power of two; the
//! padding then never moves.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::facts::EXACT;
use super::reduce::each;
use super::value::V;

/// Whether the first element goes before the second. Each is given as all its arrays, with its
/// position last.
type Order<'a, 'b> = &'b dyn Fn(&[V<'a>], &[V<'a>]) -> V<'a>;

/// Orders by the first array, in the total order, and then by position.
fn by_first<'a>(descends: bool) -> impl Fn(&[V<'a>], &[V<'a>]) -> V<'a> {
    move |a, b| {
        let [x, y] = [a[0], b[0]].map(V::order_key);
        let wins = if descends { x.gt(y) } else { x.lt(y) };
        wins.replace(x.equals(y), a[a.len() - 1].lt(b[b.len() - 1]))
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

/// The `keep` largest or least elements of each row, and their positions as s32.
pub fn first(rows: V, keep: usize, is_largest: bool) -> Vec<V> {
    let sorted = network(&[rows], keep, &by_first(is_largest));
    let last = rows.dims()[1] as i128 - 1;
    vec![sorted[0], sorted[1].exactly(S32).bounded(0, last)]
}

/// Sorts each row of some matrices: by descending `keys` if there are any, or else by `comparator`.
pub fn sort<'a>(
    arrays: &[V<'a>],
    keys: Option<V<'a>>,
    stable: bool,
    comparator: ComputationId,
) -> Vec<V<'a>> {
    let count = arrays.len();
    let size = arrays[0].dims()[1];
    if let Some(keys) = keys {
        return network(&[&[keys], arrays].concat(), size, &by_first(true))[1..=count].to_vec();
    }
    let less = |a: &[V<'a>], b: &[V<'a>]| {
        let graph = a[0].graph;
        graph.run(comparator, &interleaved(&a[..count], b), Some(a[0].dims()))[0]
    };
    // XLA leaves the order of ties open unless asked; positions that go with the keys should still
    // be repeatable.
    let sorted = match stable || count > 1 {
        true => network(arrays, size, &|a, b| {
            less(a, b) | (!less(b, a) & a[count].lt(b[count]))
        }),
        false => network(arrays, size, &less),
    };
    sorted[..count].to_vec()
}

pub fn interleaved<'a>(a: &[V<'a>], b: &[V<'a>]) -> Vec<V<'a>> {
    a.iter().zip(b).flat_map(|(&a, &b)| [a, b]).collect()
}
