//! Data movement that may need a copy.

use opentrn_hlo::{ElementType, PadDim};

use super::Builder;
use super::array::{Array, Source, factors};

/// Above this an array may live in HBM, where short runs are slow to write. The number is a guess.
const LARGE_BYTES: usize = 1 << 20;
/// What counts as a short run there. A guess.
const SHORT_RUN_BYTES: usize = 64;

impl Builder<'_> {
    /// Applies a change of view, to a row-major copy if `x`'s own strides cannot express it.
    pub(super) fn view(&mut self, x: &Array, change: impl Fn(&Array) -> Option<Array>) -> Array {
        change(x).unwrap_or_else(|| {
            change(&self.pack_row_major(x)).expect("every view of a packed array has strides")
        })
    }

    pub(super) fn pack_row_major(&mut self, x: &Array) -> Array {
        self.pack(x, &(0..x.dims.len()).collect::<Vec<_>>())
    }

    pub(super) fn bitcast(&mut self, x: &Array, element: ElementType) -> Array {
        let from = x.element.bytes();
        let to = element.bytes();
        let ratio = (from.max(to) / from.min(to)) as i64;
        if from == to && x.source != Source::Iota {
            return Array {
                element,
                ..x.clone()
            };
        }
        let fits = match x.dims.split_last() {
            Some((last, outer)) if from < to => {
                let aligned = x.offset % ratio == 0
                    && outer
                        .iter()
                        .flatten()
                        .all(|factor| factor.stride % ratio == 0);
                aligned && !self.is_window(x) && *last == factors(ratio as usize, 1)
            }
            _ => true,
        };
        let mut x = if fits && matches!(x.source, Source::Buffer(_)) {
            x.clone()
        } else {
            self.pack_row_major(x)
        };
        if from < to {
            x.dims.pop();
        }
        for stride in x
            .dims
            .iter_mut()
            .flatten()
            .map(|factor| &mut factor.stride)
            .chain([&mut x.offset])
        {
            *stride = *stride * from as i64 / to as i64;
        }
        x.dims
            .extend((from > to).then(|| factors(ratio as usize, 1)));
        Array { element, ..x }
    }

    pub(super) fn concatenate(&mut self, parts: &[&Array], dim: usize) -> Array {
        let mut sizes = parts[0].sizes();
        sizes[dim] = parts.iter().map(|part| part.sizes()[dim]).sum();
        let parts: Vec<&Array> = parts
            .iter()
            .copied()
            .filter(|part| part.count() > 0)
            .collect();
        let lead = match parts[..] {
            [only] => return only.clone(),
            _ => parts
                .iter()
                .rev()
                .max_by_key(|part| part.footprint())
                .expect("the result is not empty"),
        };
        let mut order = order_when_grown(lead, &sizes);
        let width = lead.element.bytes();
        let place = order.iter().position(|&other| other == dim).unwrap_or(0);
        let run = order[place + 1..]
            .iter()
            .map(|&inner| sizes[inner])
            .product::<usize>()
            * lead.sizes()[dim];
        if run * width < SHORT_RUN_BYTES && sizes.iter().product::<usize>() * width > LARGE_BYTES {
            order[..=place].rotate_right(1);
        }
        let result = self.temporary(lead.element, &sizes, &order);
        let mut start = 0;
        for part in parts {
            let count = part.sizes()[dim];
            self.copy(&result.clone().part(dim, start, count, 1), part);
            start += count;
        }
        result
    }

    pub(super) fn pad(&mut self, x: &Array, fill: &Array, edges: &[PadDim]) -> Array {
        // For each dimension: the first element that survives, how many do, where it goes, and the
        // step between them.
        let mut sizes = Vec::new();
        let mut kept = Vec::new();
        for (
            size,
            &PadDim {
                low,
                high,
                interior,
            },
        ) in x.sizes().into_iter().zip(edges)
        {
            let step = interior + 1;
            let cut = |edge: i64| ((-edge).max(0) as usize).div_ceil(step);
            sizes
                .push((low + high + (size * step).saturating_sub(interior) as i64).max(0) as usize);
            let place = (low + (cut(low) * step) as i64) as usize;
            kept.push((
                cut(low),
                size.saturating_sub(cut(low) + cut(high)),
                place,
                step,
            ));
        }
        if kept.iter().any(|&(_, count, ..)| count == 0) {
            return fill.broadcast(&sizes, &[]);
        }
        let mut x = x.clone();
        for (dim, &(first, count, ..)) in kept.iter().enumerate() {
            if count != x.sizes()[dim] {
                x = self.unsplit(&x).part(dim, first, count, 1);
            }
        }
        let grown: Vec<usize> = (0..sizes.len())
            .filter(|&dim| sizes[dim] != kept[dim].1)
            .collect();
        match grown[..] {
            [] => x,
            [dim] if edges[dim].interior == 0 => {
                let (_, count, before, _) = kept[dim];
                let [before, after] = [before, sizes[dim] - before - count].map(|size| {
                    sizes[dim] = size;
                    fill.broadcast(&sizes, &[])
                });
                self.concatenate(&[&before, &x, &after], dim)
            }
            _ => {
                let result = self.pack(&fill.broadcast(&sizes, &[]), &order_when_grown(&x, &sizes));
                let inside = (kept.iter().enumerate())
                    .fold(result.clone(), |part, (dim, &(_, count, place, step))| {
                        part.part(dim, place, count, step)
                    });
                self.copy(&inside, &x);
                result
            }
        }
    }
}

/// `x`'s order in memory, unless it has none for a dimension that has grown from size 1.
fn order_when_grown(x: &Array, sizes: &[usize]) -> Vec<usize> {
    let unplaced = x
        .dims
        .iter()
        .zip(sizes)
        .any(|(dim, &size)| dim.is_empty() && size > 1);
    if unplaced {
        (0..sizes.len()).collect()
    } else {
        x.order()
    }
}
