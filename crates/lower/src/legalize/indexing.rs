//! Gather, scatter and dynamic slices. The core copies runs of one length to or from offsets in a
//! flat array.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::along::{Counting, prefers_lookup, select_along, take_along, take_from_copies};
use super::dynamic;
use super::reduce::{Combiner, each};
use super::repeats::Updates;
use super::value::V;

/// A scatter whose runs may be dropped copies its target to give it a spare run, if that is at most
/// so many bytes for each run. A transfer that can skip takes as much longer.
const SPARED_BYTES: usize = 1024;
/// A run lies in one partition, where so many f32 take 8 KiB and leave room for other tiles.
const LONGEST_RUN: usize = 2048;

/// Windows of one size, at run-time places in an array.
struct Windows<'a> {
    whole: &'a ArrayShape,
    sizes: Vec<usize>,
    /// For each dimension that has them, one start for each window.
    starts: Vec<Option<V<'a>>>,
    /// Zeros, one for each window.
    zeros: V<'a>,
}

impl<'a> Windows<'a> {
    fn indexed(x: V<'a>, indices: V<'a>, d: &IndexDims, sizes: Vec<usize>) -> Self {
        let vectors = if d.index_vector_dim < indices.rank() {
            indices
        } else {
            indices.reshape(&[indices.dims(), &[1]].concat())
        };
        let batch = pick(
            vectors.dims(),
            &other_dims(vectors.rank(), &[&[d.index_vector_dim]]),
        );
        let count = [batch.iter().product()];
        let mut starts = vec![None; x.rank()];
        for (part, &dim) in d.index_map.iter().enumerate() {
            starts[dim] = Some(vectors.index(d.index_vector_dim, part).reshape(&count));
        }
        for (&dim, &paired) in d.operand_batching_dims.iter().zip(&d.indices_batching_dims) {
            starts[dim] = Some(
                x.graph
                    .iota(
                        S32,
                        &batch,
                        paired - usize::from(paired > d.index_vector_dim),
                    )
                    .reshape(&count),
            );
        }
        Self {
            whole: x.shape(),
            sizes,
            starts,
            zeros: x.graph.splat(&ArrayShape::new(S32, count), 0),
        }
    }

    fn single(x: V<'a>, starts: &[V<'a>], sizes: &[usize]) -> Self {
        let starts = starts
            .iter()
            .map(|start| Some(start.reshape(&[1])))
            .collect();
        Self {
            whole: x.shape(),
            sizes: sizes.to_vec(),
            starts,
            zeros: x.graph.splat(&ArrayShape::new(S32, [1]), 0),
        }
    }

    /// The starts in a dimension, and the last at which a window fits.
    fn start(&self, dim: usize) -> (V<'a>, i128) {
        let start = self.starts[dim].unwrap_or(self.zeros);
        (
            start,
            start
                .element()
                .integer_range()
                .1
                .min((self.whole.dims[dim] - self.sizes[dim]) as i128),
        )
    }

    /// 64-bit starts as f32, where that is short work and loses nothing in range.
    fn rough_start(&self, dim: usize) -> Option<V<'a>> {
        let (start, last) = self.start(dim);
        (start.element().bytes() == 8 && !start.facts().fits(S32) && last < 1 << 23)
            .then(|| start.roughly())
    }

    fn fits(&self, dim: usize) -> V<'a> {
        let (start, last) = self.start(dim);
        match self.rough_start(dim) {
            Some(start) => start.gt(-1) & start.lt(last + 1),
            None => start.ge(0) & start.le(last),
        }
    }

    fn clamped(&self, dim: usize) -> V<'a> {
        let (start, last) = self.start(dim);
        if let Some(start) = self.rough_start(dim) {
            return start
                .max(0)
                .min(last)
                .floor_of_small()
                .exactly(S32)
                .bounded(0, last);
        }
        // Rounding to f32 keeps the order, and every start that fits is exact.
        if start.element().bytes() == 4 && last < 1 << 24 && start.facts().magnitude() > last {
            return start.f32().max(0).min(last).exactly(S32).bounded(0, last);
        }
        start.max(0).min(last).convert(S32)
    }

    /// The clamped starts as scalars, if there is one window and a transfer can be moved to it.
    fn only(&self) -> Option<Vec<V<'a>>> {
        (self.zeros.count() == 1).then_some(())?;
        let starts = (0..self.sizes.len()).map(|dim| self.clamped_scalar(dim));
        Some(Vec::from_iter(starts)).filter(|starts| dynamic::is_displaceable(self.whole, starts))
    }

    /// A start that is known to be in range is taken before its reshape, which would hide how it is
    /// computed.
    fn clamped_scalar(&self, dim: usize) -> V<'a> {
        let mut start = self.clamped(dim);
        while start.rank() > 0 && matches!(start.op(), Op::Reshape | Op::Broadcast { .. }) {
            start = start.operand(0);
        }
        start.reshape(&[])
    }

    /// The offset of each run of each window, and their length. With `aligned`, runs are whole rows
    /// of the array, so any two are the same or apart.
    fn runs(&self, aligned: bool) -> (V<'a>, usize) {
        let graph = self.zeros.graph;
        let strides = self.whole.strides();
        let partial = (0..strides.len()).rfind(|&dim| self.sizes[dim] != self.whole.dims[dim]);
        let outer = &self.sizes[..partial.map_or(0, |dim| dim + usize::from(aligned))];
        let dims = [self.zeros.dims(), outer].concat();
        // The end of a run that is dropped lies past the array's.
        let furthest = self.whole.count() + self.sizes.iter().product::<usize>();
        let element = if furthest > i32::MAX as usize {
            S64
        } else {
            S32
        };
        let first = (0..strides.len()).fold(self.zeros.convert(element), |sum, dim| {
            sum + self.clamped(dim).convert(element) * strides[dim]
        });
        let offsets = (0..outer.len()).fold(first.broadcast(&dims, &[0]), |sum, dim| {
            sum + graph.iota(element, &dims, dim + 1) * strides[dim]
        });
        (
            offsets.reshape(&[offsets.count()]),
            self.sizes[outer.len()..].iter().product(),
        )
    }

    /// If the windows are single elements, and each row of the array has as many in turn: their
    /// columns, as a matrix with a row for each.
    fn columns(&self) -> Option<V<'a>> {
        let (_, outer) = self.whole.dims.split_last()?;
        let rows: usize = outer.iter().product();
        let count = self.zeros.count();
        let dims = [outer, &[count / rows]].concat();
        let counts_rows = |dim: usize| {
            let counting = || self.starts[dim].and_then(V::counting);
            outer[dim] == 1 || counting() == Some(Counting::along(&dims, dim))
        };
        let is_by_rows = rows > 1
            && count.is_multiple_of(rows)
            && self.sizes.iter().all(|&size| size == 1)
            && (0..outer.len()).all(counts_rows);
        is_by_rows.then(|| self.clamped(outer.len()).reshape(&[rows, count / rows]))
    }

    /// The windows' elements, in order, in some shape.
    fn read(&self, x: V<'a>) -> V<'a> {
        if let Some(columns) = self.columns()
            && let &[rows, count] = columns.dims()
            && prefers_lookup(rows, x.count() / rows, count)
        {
            return take_along(x.reshape(&[rows, x.count() / rows]), columns);
        }
        if let Some(starts) = self.only() {
            return dynamic::read(x, &starts, &self.sizes);
        }
        let (offsets, length) = self.runs(false);
        read_runs(x, offsets, length)
    }

    /// There is one window, and `update` has its shape.
    fn write(&self, x: V<'a>, update: V<'a>) -> V<'a> {
        if let Some(starts) = self.only() {
            return dynamic::write(x, update, &starts);
        }
        let (offsets, length) = self.runs(false);
        write_runs(x, offsets, update.reshape(&[offsets.count(), length]))
    }
}

/// Offsets of 64 bits reach the core as they are, which nothing else of that width does.
fn core_offsets<'a>(x: V<'a>, offsets: V<'a>) -> V<'a> {
    let graph = x.graph;
    match (offsets.element(), x.element()) {
        (S64, S64) => graph.refuse("indexing 2^31 or more s64 elements", offsets.shape()),
        (S64, _) => graph.push(
            Op::BitcastConvert,
            offsets.shape().clone(),
            &[offsets.as_stored()],
        ),
        _ => offsets,
    }
}

fn run_dims() -> IndexDims {
    IndexDims {
        window_dims: vec![1],
        index_map: vec![0],
        index_vector_dim: 1,
        ..IndexDims::default()
    }
}

/// A run goes through one partition, so a few long ones are cut into many. Gives the new offsets
/// and length.
fn shortened(offsets: V, length: usize) -> Option<(V, usize)> {
    (offsets.count() < 64 && length > LONGEST_RUN).then_some(())?;
    let piece = (64..=(length * offsets.count() / 128).clamp(128, LONGEST_RUN))
        .rev()
        .find(|&n| length.is_multiple_of(n))?;
    let dims = [offsets.count(), length / piece];
    let offsets =
        offsets.broadcast(&dims, &[0]) + offsets.graph.iota(offsets.element(), &dims, 1) * piece;
    Some((offsets.reshape(&[offsets.count()]), piece))
}

pub fn read_runs<'a>(x: V<'a>, offsets: V<'a>, length: usize) -> V<'a> {
    if let Some((starts, piece)) = shortened(offsets, length) {
        return read_runs(x, starts, piece).reshape(&[offsets.count(), length]);
    }
    if let Some(elements) = (length == 1)
        .then(|| take_from_copies(x, offsets))
        .flatten()
    {
        return elements;
    }
    let op = Op::Gather(Box::new(Gather {
        dims: run_dims(),
        slice_sizes: vec![length],
    }));
    x.graph.emit(
        op,
        ArrayShape::new(x.element(), [offsets.count(), length]),
        &[x.reshape(&[x.count()]), core_offsets(x, offsets)],
    )
}

fn write_runs<'a>(x: V<'a>, offsets: V<'a>, runs: V<'a>) -> V<'a> {
    if let Some((starts, piece)) = shortened(offsets, runs.dims()[1]) {
        return write_runs(x, starts, runs.reshape(&[starts.count(), piece]));
    }
    let combiner = x.graph.context.reducer(None, x.element());
    let flat = x.reshape(&[x.count()]);
    let op = Op::Scatter(Box::new(Scatter {
        dims: run_dims(),
        combiner,
        unique_indices: false,
    }));
    x.graph
        .emit(
            op,
            flat.shape().clone(),
            &[flat, core_offsets(x, offsets), runs],
        )
        .reshape(x.dims())
}

/// The order that puts a result's or an update's batch dimensions first, and its window's last.
fn windows_last(d: &IndexDims, rank: usize) -> Vec<usize> {
    [&other_dims(rank, &[&d.window_dims])[..], &d.window_dims].concat()
}

pub fn gather<'a>(x: V<'a>, indices: V<'a>, gather: &Gather, shape: &ArrayShape) -> V<'a> {
    if gather.slice_sizes.contains(&0) {
        return x.graph.splat(shape, 0);
    }
    let order = windows_last(&gather.dims, shape.rank());
    let windows = Windows::indexed(x, indices, &gather.dims, gather.slice_sizes.clone());
    let places = || (0..x.rank()).map(|dim| windows.clamped(dim)).collect();
    (gather.slice_sizes.iter().all(|&size| size == 1))
        .then(|| super::gathered::elements(x, shape.count(), places))
        .flatten()
        .unwrap_or_else(|| windows.read(x))
        .reshape(&pick(&shape.dims, &order))
        .transpose(&inverse(&order))
}

pub fn dynamic_slice<'a>(x: V<'a>, starts: &[V<'a>], sizes: &[usize]) -> V<'a> {
    Windows::single(x, starts, sizes).read(x).reshape(sizes)
}

pub fn dynamic_update_slice<'a>(x: V<'a>, update: V<'a>, starts: &[V<'a>]) -> V<'a> {
    if update.count() == 0 {
        return x;
    }
    Windows::single(x, starts, update.dims()).write(x, update)
}

/// `operands` is N arrays, the indices and N updates.
pub fn scatter<'a>(operands: &[V<'a>], scatter: &Scatter, combiner: Combiner) -> Vec<V<'a>> {
    let (targets, rest) = operands.split_at(operands.len() / 2);
    let d = &scatter.dims;
    let x = targets[0];
    let updates = &rest[1..];
    if updates[0].count() == 0 {
        return targets.to_vec();
    }
    let mut sizes = vec![1; x.rank()];
    d.spanned_dims(x.rank())
        .into_iter()
        .zip(&d.window_dims)
        .for_each(|(dim, &from)| sizes[dim] = updates[0].dims()[from]);
    let windows = Windows::indexed(x, rest[0], d, sizes);
    let fits = (0..x.rank()).fold(windows.zeros.equals(0), |fits, dim| {
        fits & windows.fits(dim)
    });
    if windows.only().is_some() {
        let old = each(targets, |x| windows.read(x));
        let new = combiner.apply(
            &old,
            &each(updates, |update| update.reshape(&windows.sizes)),
        );
        let fits = fits.reshape(&[]).broadcast(&windows.sizes, &[]);
        let written = |n: usize| windows.write(targets[n], old[n].replace(fits, new[n]));
        return (0..targets.len()).map(written).collect();
    }
    if let Some(columns) = windows.columns() {
        let columns = columns.replace(!fits.reshape(columns.dims()), -1);
        let updates = each(updates, |x| x.transpose(&windows_last(d, x.rank())));
        if let Some(results) = select_along(targets, columns, &updates, combiner) {
            return results;
        }
    }
    let is_unique = scatter.unique_indices || fits.count() == 1;
    let (offsets, length) = windows.runs(!is_unique);
    let count = offsets.count();
    let spare = x.count();
    // What must not be written goes to a spare run after the end.
    let offsets = offsets.replace(
        (!fits)
            .broadcast(&[fits.count(), count / fits.count()], &[0])
            .reshape(&[count]),
        spare,
    );
    // Updates of one place are combined with each other first, so a subtraction is made a sum.
    let (updates, combiner) = match combiner {
        Combiner::Binary(BinaryOp::Subtract) if !is_unique => {
            (vec![-updates[0]], Combiner::Binary(BinaryOp::Add))
        }
        _ => (updates.to_vec(), combiner),
    };
    let runs = each(&updates, |update| {
        update
            .transpose(&windows_last(d, update.rank()))
            .reshape(&[count, length])
    });

    let updates = Updates {
        offsets,
        runs,
        dropped: spare,
    };
    let mut batches = vec![updates];
    let has_repeats = !is_unique && !replaces(x.graph.context.source, combiner);
    let takes_turns = has_repeats && !combiner.is_associative();
    if takes_turns {
        batches = vec![batches.remove(0).sorted()];
    } else if has_repeats {
        if let Some(result) = batches[0].applied_densely(x, combiner) {
            return vec![result];
        }
        batches = batches.remove(0).without_repeats(combiner);
    }
    let drops = |batch: &Updates| batch.offsets.facts().greatest >= spare as i128;
    let may_drop = takes_turns || batches.iter().any(drops);
    let skips = may_drop && offsets.element() == S32 && x.shape().bytes() > SPARED_BYTES * count;
    let room = if may_drop && !skips { length } else { 0 };
    let mut padded = each(targets, |x| {
        x.reshape(&[spare]).pad_dim(0, 0, room as i64, 0)
    });
    for batch in batches {
        let read = match skips {
            true => batch.offsets.min(spare - length),
            false => batch.offsets,
        };
        let old = each(&padded, |x| read_runs(x, read, length));
        let (places, combined) = match takes_turns {
            true => (batch.last_offsets(), batch.applied_in_turn(&old, combiner)),
            false => (batch.offsets, combiner.apply(&old, &batch.runs)),
        };
        let written = if skips { places.bitcast(U32) } else { places };
        let pairs = padded.into_iter().zip(combined);
        padded = Vec::from_iter(pairs.map(|(flat, runs)| write_runs(flat, written, runs)));
    }
    each(&padded, |flat| flat.slice(0, 0..spare).reshape(x.dims()))
}

/// Whether the combiner only returns the update.
fn replaces(module: &Module, combiner: Combiner) -> bool {
    matches!(combiner, Combiner::Source(id) if module[id].parameters.len() == 2 && module[id].root == module[id].parameters[1])
}
