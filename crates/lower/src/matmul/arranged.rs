//! A nest with a product, as an [`Arrangement`] leaves it: the role of each axis, and the patches
//! and windows that its boxes reach.

use std::cmp::Reverse;

use opentrn_backend::ir::{Chip, Dim, bytes_of};

use super::schedule::{Across, Arrangement, Extents, Multiplicand};
use crate::nest::{Access, AxisKind, Nest, NodeId, NodeOp, PerAxis, Product};
use crate::tile::narrow::multiplied_as;
use crate::tile::patch::{Chunk, PARTITIONS, Patch, Span, Window, dim, pieces};

pub struct Arranged {
    pub nest: Nest,
    pub node: NodeId,
    /// The axes in the partitions: of the operands, and of the result.
    pub depth: Option<usize>,
    pub rows: Option<usize>,
    /// Both operands depend on these. Like the lists that follow, it starts with the outermost.
    pub batch: PerAxis<usize>,
    /// Those that only the stationary operand depends on, and only the moving one: the columns.
    pub own: [PerAxis<usize>; 2],
    /// The depth counts here in pieces of 128. The others are taps.
    pub reduced: PerAxis<usize>,
    /// The batch and the stationary operand's own axes, whose products a bank holds side by side.
    /// The rows count here in pieces of 128.
    pub stacked: PerAxis<usize>,
}

/// The part of an operand that one cell takes.
pub struct Cell {
    pub window: Window,
    /// The axis of each of its free loops. A slide's loop walks the input.
    pub axes: PerAxis<usize>,
    /// For each slide, the first element of input.
    pub starts: PerAxis<usize>,
}

/// The operand that alone depends on an axis, whatever the nest calls it.
pub fn owner(nest: &Nest, product: &Product, axis: usize) -> Option<Multiplicand> {
    let steps = [&product.stationary, &product.moving].map(|it| it.at.strides[axis] != 0);
    match (nest.axes[axis].kind, steps) {
        (AxisKind::Row, _) | (AxisKind::Plain, [true, false]) => Some(Multiplicand::Stationary),
        (AxisKind::Column, _) | (AxisKind::Plain, [false, true]) => Some(Multiplicand::Moving),
        _ => None,
    }
}

impl Arranged {
    pub fn new(source: &Nest, arrangement: Arrangement) -> Arranged {
        let (node, product) = source.product().expect("the nest has a product");
        let mut nest = source.clone();
        for axis in 0..nest.axes.len() {
            let side = owner(source, product, axis);
            match side.map(|it| {
                if arrangement.is_swapped {
                    it.other()
                } else {
                    it
                }
            }) {
                Some(Multiplicand::Stationary) => nest.axes[axis].kind = AxisKind::Row,
                Some(Multiplicand::Moving) => nest.axes[axis].kind = AxisKind::Column,
                None => {}
            }
        }
        if let (true, NodeOp::Product(it)) = (arrangement.is_swapped, &mut nest.nodes[node].op) {
            std::mem::swap(&mut it.stationary, &mut it.moving);
        }
        let [depth, rows] = [arrangement.depth, arrangement.rows].map(|across| {
            across.map(|Across { axis, lanes }| match lanes {
                1 => axis,
                _ => nest.split(axis, lanes),
            })
        });

        let (_, product) = nest.product().expect("the nest has a product");
        let of_kinds = |kinds: &[AxisKind], access: &Access, pieced: Option<usize>| {
            let axes = 0..nest.axes.len();
            let mut axes: PerAxis<_> = axes
                .filter(|&it| kinds.contains(&nest.axes[it].kind))
                .collect();
            axes.sort_by_key(|&axis| {
                let slide = nest.axes[axis]
                    .slide
                    .map(|n| product.slides[usize::from(n)]);
                let stride = slide.map_or(access.at.strides[axis], |it| it.stride).abs();
                let scale = if Some(axis) == pieced { PARTITIONS } else { 1 };
                let is_tap = slide.is_some() && nest.axes[axis].is_reduced();
                (is_tap, Reverse(stride * scale as i64))
            });
            axes
        };
        let Product {
            stationary, moving, ..
        } = product;
        let larger = match nest.reach(&stationary.at) > nest.reach(&moving.at) {
            true => stationary,
            false => moving,
        };
        let result = nest.stores.first().map_or(stationary, |store| &store.to);
        Arranged {
            batch: of_kinds(&[AxisKind::Plain], larger, None),
            own: [
                of_kinds(&[AxisKind::Row], stationary, None),
                of_kinds(&[AxisKind::Column], moving, None),
            ],
            reduced: of_kinds(&[AxisKind::Reduced], larger, depth),
            stacked: of_kinds(&[AxisKind::Plain, AxisKind::Row], result, rows),
            nest,
            node,
            depth,
            rows,
        }
    }

    pub fn product(&self) -> &Product {
        match &self.nest.nodes[self.node].op {
            NodeOp::Product(product) => product,
            _ => unreachable!("the node is the product"),
        }
    }

    pub fn operand(&self, side: Multiplicand) -> &Access {
        match side {
            Multiplicand::Stationary => &self.product().stationary,
            Multiplicand::Moving => &self.product().moving,
        }
    }

    /// Of each of an operand's elements, as the Tensor Engine takes it.
    pub fn fed_bytes(&self, side: Multiplicand, chip: &Chip) -> usize {
        bytes_of(multiplied_as(
            self.operand(side).element,
            self.product().element(),
            chip,
        )) as usize
    }

    pub fn own(&self, side: Multiplicand) -> &[usize] {
        &self.own[side as usize]
    }

    pub fn columns(&self) -> &[usize] {
        self.own(Multiplicand::Moving)
    }

    /// All the axes that an operand depends on.
    pub fn axes_of(&self, side: Multiplicand) -> impl Iterator<Item = usize> + Clone {
        let shared = self.batch.iter().chain(&self.reduced);
        shared.chain(self.own(side)).copied()
    }

    pub fn size(&self, axis: usize) -> usize {
        self.nest.axes[axis].size
    }

    pub fn sizes(&self) -> Extents {
        self.nest.axes.iter().map(|axis| axis.size).collect()
    }

    /// How many indices of an axis one matmul takes, unless they are columns.
    pub fn step(&self, axis: usize) -> usize {
        match [self.depth, self.rows].contains(&Some(axis)) {
            true => PARTITIONS.min(self.size(axis)),
            false => 1,
        }
    }

    pub fn steps(&self) -> Extents {
        (0..self.nest.axes.len())
            .map(|axis| self.step(axis))
            .collect()
    }

    /// How many boxes of extents `inner` make up one of `outer`, along some axes.
    pub fn count(outer: &[usize], inner: &[usize], axes: impl IntoIterator<Item = usize>) -> usize {
        let counts = axes
            .into_iter()
            .map(|axis| outer[axis].div_ceil(inner[axis]));
        counts.fold(1, usize::saturating_mul)
    }

    /// The box of these extents that starts at 0.
    pub fn first(extents: &[usize]) -> Chunk {
        extents.iter().map(|&count| (0, count)).collect()
    }

    /// Cuts a box along `axes`, in their row-major order. A piece of the axis that is `across` the
    /// partitions has at most 128 indices, or a multiple of that.
    pub fn cut(
        whole: &Chunk,
        extents: &[usize],
        axes: &[usize],
        across: Option<usize>,
    ) -> Vec<Chunk> {
        let mut parts = vec![whole.clone()];
        for &axis in axes {
            let (start, size) = whole[axis];
            let is_across = Some(axis) == across;
            if size <= extents[axis] && !is_across {
                continue;
            }
            let ranges = pieces(size, extents[axis])
                .flat_map(|(first, count)| in_partitions((start + first, count), is_across));
            let with = |part: &Chunk, range| {
                let mut part = part.clone();
                part[axis] = range;
                part
            };
            parts = (parts.iter())
                .flat_map(|part| ranges.clone().map(move |range| with(part, range)))
                .collect();
        }
        parts
    }

    /// The rows, if a bank stacks pieces of them. Those that are left over from 128 then take a
    /// bank, a block and cells of their own.
    pub fn stacked_rows(&self, bank: &[usize]) -> Option<usize> {
        self.rows.filter(|&axis| bank[axis] > PARTITIONS)
    }

    /// The range of the cell that holds an index.
    pub fn cell_range(
        &self,
        cell: &[usize],
        axis: usize,
        index: usize,
        across: bool,
    ) -> (usize, usize) {
        let first = index - index % cell[axis];
        let range = (first, cell[axis].min(self.size(axis) - first));
        let mut ranges = in_partitions(range, across);
        ranges
            .find(|(first, count)| index < first + count)
            .unwrap_or(range)
    }

    fn patch(chunk: &Chunk, across: Option<usize>, axes: impl Iterator<Item = usize>) -> Patch {
        let span = |axis: usize| match Some(axis) == across {
            true => Span {
                axis,
                count: (chunk[axis].1 / PARTITIONS).max(1),
                scale: PARTITIONS,
            },
            false => Span::new(axis, chunk[axis].1),
        };
        Patch {
            origin: chunk.iter().map(|&(first, _)| first).collect(),
            rows: across.map(|axis| Span::new(axis, chunk[axis].1.min(PARTITIONS))),
            free: axes.map(span).collect(),
        }
    }

    /// Its free spans are the stacked axes, and then the columns.
    pub fn result_patch(&self, bank: &Chunk) -> Patch {
        let axes = self.stacked.iter().chain(self.columns()).copied();
        Arranged::patch(bank, self.rows, axes)
    }

    /// What the partitions of a resident result hold.
    pub fn result_rows(&self) -> Option<Span> {
        self.rows.map(|axis| Span::new(axis, self.size(axis)))
    }

    /// The column and the tap of a slide.
    pub fn slide_axes(&self, slide: usize) -> [usize; 2] {
        [self.columns(), &self.reduced[..]].map(|axes| {
            let mut axes = axes.iter().copied();
            axes.find(|&axis| self.nest.axes[axis].slide == Some(slide as u8))
                .expect("a slide has both its axes")
        })
    }

    /// `None` if it is all padding. Loops that run once are left out, so that the same elements
    /// make the same window in another nest.
    pub fn cell(&self, side: Multiplicand, chunk: &Chunk) -> Option<Cell> {
        let patch = Arranged::patch(chunk, self.depth, self.axes_of(side));
        let mut window = patch.window(self.operand(side));
        let mut starts = PerAxis::new();
        let slides = self.product().slides.iter().enumerate();
        for (n, slide) in slides.filter(|_| side == Multiplicand::Moving) {
            let [column, tap] = self.slide_axes(n);
            let (first, count) = slide.inputs(chunk[column], chunk[tap])?;
            let place = patch.free.iter().position(|span| span.axis == column)?;
            window.offset += first as i64 * slide.stride;
            window.free[place] = dim(count, slide.stride);
            starts.push(first);
        }
        let loops = patch
            .free
            .iter()
            .zip(&window.free)
            .filter(|(_, one)| one.step != 0);
        let (axes, free): (PerAxis<usize>, Vec<Dim>) =
            loops.map(|(span, one)| (span.axis, *one)).unzip();
        window.free = free;
        Some(Cell {
            window,
            axes,
            starts,
        })
    }

    /// The most elements of each partition that a cell of these extents takes.
    pub fn cell_elements(&self, side: Multiplicand, extents: &[usize]) -> usize {
        let along = |axis: usize| match self.nest.axes[axis].slide.map(usize::from) {
            Some(n) if side == Multiplicand::Moving => match self.slide_axes(n) {
                [column, tap] if column == axis => {
                    self.product().slides[n].reach(extents[column], extents[tap])
                }
                _ => 1,
            },
            _ if Some(axis) == self.depth => extents[axis].div_ceil(PARTITIONS),
            _ => extents[axis],
        };
        self.axes_of(side).map(along).fold(1, usize::saturating_mul)
    }

    /// Whether some position meets nothing but padding, so that no product would write it.
    pub fn has_gaps(&self) -> bool {
        self.product().slides.iter().enumerate().any(|(n, slide)| {
            let [positions, taps] = self.slide_axes(n).map(|axis| self.size(axis));
            (0..positions)
                .any(|position| (0..taps).all(|tap| slide.hits((position, 1), tap).is_none()))
        })
    }

    /// How many matmul instructions it takes with banks of these extents, at most.
    pub fn matmuls(&self, bank: &[usize]) -> usize {
        let sizes = self.sizes();
        let stepped = self.stacked.iter().chain(&self.reduced).copied();
        Arranged::count(&sizes, &self.steps(), stepped).saturating_mul(Arranged::count(
            &sizes,
            bank,
            self.columns().iter().copied(),
        ))
    }
}

/// A range, or if it goes `across` the partitions, the part of it that fills them and the rest.
pub fn in_partitions(
    (first, count): (usize, usize),
    across: bool,
) -> impl Iterator<Item = (usize, usize)> + Clone {
    let rest = if across { count % PARTITIONS } else { 0 };
    [(first, count - rest), (first + count - rest, rest)]
        .into_iter()
        .filter(|&(_, count)| count > 0)
}
