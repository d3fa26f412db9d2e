//! Positions along a row: arrays that only count them, and gathers and scatters by them.

use opentrn_backend::cost::Nanoseconds;
use opentrn_backend::ir::Chip;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;
use opentrn_isa::rules::GATHER_TABLE_ENTRIES;

use super::indexing::read_runs;
use super::reduce::{Combiner, each};
use super::value::V;
use crate::ranking::{LONGEST_ROW, TRIP_THROUGH_HBM, sweep, tiles};

/// The GpSimd Engine's time to start an indirect transfer, which serves one index in each
/// partition: two triggers in the cost table.
const INDIRECT_TRANSFER: Nanoseconds = 190;

/// An array whose element `n`, in row-major order, is `n / repeat % period`, or that counts down
/// in the same way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Counting {
    pub repeat: usize,
    pub period: usize,
    pub descends: bool,
}

impl Counting {
    /// What `iota` gives.
    pub fn along(dims: &[usize], dim: usize) -> Counting {
        Counting {
            repeat: dims[dim + 1..].iter().product(),
            period: dims[dim],
            descends: false,
        }
    }

    /// The dimension along which it counts, if that is a whole one.
    pub fn dim(self, dims: &[usize]) -> Option<usize> {
        let ascending = Counting {
            descends: false,
            ..self
        };
        (0..dims.len()).find(|&dim| Counting::along(dims, dim) == ascending)
    }

    fn of_literal(literal: &Literal) -> Option<Counting> {
        let values = || (0..literal.shape().count()).map(|at| literal.integer_at(at));
        let counting = Counting {
            repeat: values().position(|value| value != 0)?.max(1),
            period: usize::try_from(values().max()?).ok()? + 1,
            descends: false,
        };
        let expected = (0..).map(|n: usize| (n / counting.repeat % counting.period) as i128);
        let holds = values().zip(expected).all(|(value, own)| value == own);
        holds.then_some(counting)
    }
}

impl V<'_> {
    /// How this array counts, if it is plain to see that it does.
    pub fn counting(self) -> Option<Counting> {
        if !self.element().is_integer() {
            return None;
        }
        let moved = |place: &dyn Fn(usize) -> usize| {
            let inner = self.operand(0).counting()?;
            let dim = place(inner.dim(self.operand(0).dims())?);
            Some(Counting {
                descends: inner.descends,
                ..Counting::along(self.dims(), dim)
            })
        };
        let counting = match self.op() {
            Op::Iota { dimension } => Counting::along(self.dims(), *dimension),
            Op::Constant(literal) => Counting::of_literal(literal)?,
            Op::Reshape | Op::Convert => self.operand(0).counting()?,
            Op::BitcastConvert if self.operand(0).dims() == self.dims() => {
                self.operand(0).counting()?
            }
            Op::Tuple if self.element().bytes() == 8 && self.operand(1).splat() == Some(0) => {
                self.operand(0).counting()?
            }
            Op::Broadcast { dimensions } => moved(&|dim| dimensions[dim])?,
            Op::Transpose { permutation } => moved(&|dim| inverse(permutation)[dim])?,
            Op::Reverse { dimensions } => {
                let inner = self.operand(0).counting()?;
                Counting {
                    descends: inner.descends ^ dimensions.contains(&inner.dim(self.dims())?),
                    ..inner
                }
            }
            _ => return None,
        };
        (counting.period as i128 - 1 <= self.element().integer_range().1).then_some(counting)
    }
}

/// Whether it is quicker to load each row's table into its partition, and look `count` elements up
/// there, than to fetch each from HBM.
pub fn prefers_lookup(rows: usize, entries: usize, count: usize) -> bool {
    let part = GATHER_TABLE_ENTRIES as usize;
    let each = sweep(entries.min(part)) + sweep(count);
    let lookup = tiles(rows) * (sweep(entries) + entries.div_ceil(part) as Nanoseconds * each);
    let transfers = tiles(rows * count) * INDIRECT_TRANSFER + TRIP_THROUGH_HBM / 2;
    entries <= LONGEST_ROW && lookup <= transfers
}

fn look_up<'a>(table: V<'a>, positions: V<'a>) -> V<'a> {
    let dims = IndexDims {
        collapsed_dims: vec![1],
        index_map: vec![1],
        operand_batching_dims: vec![0],
        indices_batching_dims: vec![0],
        index_vector_dim: 2,
        ..IndexDims::default()
    };
    let op = Op::Gather(Box::new(Gather {
        dims,
        slice_sizes: vec![1, 1],
    }));
    let shape = positions.shape().with_element(table.element());
    table.graph.emit(op, shape, &[table, positions])
}

/// From each row of a matrix, the elements at that row of `positions`, which are s32 and in range.
pub fn take_along<'a>(x: V<'a>, positions: V<'a>) -> V<'a> {
    let &[rows, length] = x.dims() else {
        unreachable!("the callers pass a matrix")
    };
    match x.counting() {
        Some(counting) if counting.dim(x.dims()) == Some(1) => match counting.descends {
            true => positions.fill(length - 1) - positions,
            false => positions,
        }
        .convert(x.element()),
        _ if prefers_lookup(rows, length, positions.dims()[1]) => look_up(x, positions),
        _ => runs_along(x, positions, 1),
    }
}

/// From each row of a matrix, the runs of `length` that start at that row of `starts`.
pub fn runs_along<'a>(x: V<'a>, starts: V<'a>, length: usize) -> V<'a> {
    let offsets = x.graph.iota(S32, starts.dims(), 0) * x.dims()[1] + starts;
    read_runs(x, offsets.reshape(&[offsets.count()]), length)
        .reshape(&[x.dims()[0], starts.dims()[1] * length])
}

/// A scatter of each row of `updates` to those `columns` of that row of `targets`, or at -1 nowhere.
/// It is a comparison with every column for each update in turn, so `None` unless both are few.
pub fn select_along<'a>(
    targets: &[V<'a>],
    columns: V<'a>,
    updates: &[V<'a>],
    combiner: Combiner,
) -> Option<Vec<V<'a>>> {
    let [rows, count] = [0, 1].map(|dim| columns.dims()[dim]);
    let dims = [rows, targets[0].count() / rows];
    // Each takes three sweeps, where writing takes a trip through HBM and a transfer for each.
    let selecting = 3 * count as Nanoseconds * tiles(rows) * sweep(dims[1]);
    let writing = 2 * TRIP_THROUGH_HBM + tiles(rows * count) * INDIRECT_TRANSFER;
    let is_cheap = selecting <= 2 * writing;
    let positions = columns.graph.iota(F32, &dims, 1);
    let update = |matrices: Vec<V<'a>>, n: usize| {
        let spread = |x: V<'a>| x.reshape(&[rows, count]).index(1, n).broadcast(&dims, &[0]);
        let hits = positions.equals(spread(columns.f32()));
        let combined = combiner.apply(&matrices, &each(updates, spread));
        let pairs = matrices.into_iter().zip(combined);
        pairs.map(|(old, new)| old.replace(hits, new)).collect()
    };
    is_cheap.then(|| {
        let results = (0..count).fold(each(targets, |x| x.reshape(&dims)), update);
        each(&results, |x| x.reshape(targets[0].dims()))
    })
}

/// Single elements of a small array, from a copy of it in each partition, if that is quicker.
pub fn take_from_copies<'a>(x: V<'a>, offsets: V<'a>) -> Option<V<'a>> {
    let count = offsets.count();
    let rows = (1..=Chip::PARTITIONS).rfind(|&rows| count.is_multiple_of(rows))?;
    prefers_lookup(rows, x.count(), count / rows).then(|| {
        let copies = x.reshape(&[x.count()]).broadcast(&[rows, x.count()], &[1]);
        look_up(copies, offsets.reshape(&[rows, count / rows])).reshape(&[count, 1])
    })
}
