//! Boxes of a nest, and the parts of buffers that they reach.

use opentrn_backend::ir::{Chip, Dim, Dtype, bytes_of};
use opentrn_hlo::ElementType;

use crate::nest::{Access, Affine, NestBufferId, PerAxis};

pub const PARTITIONS: usize = Chip::PARTITIONS;

/// `count` steps along an axis, each `scale` indices long.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub axis: usize,
    pub count: usize,
    pub scale: usize,
}

/// The part of a nest that one tile covers.
#[derive(Clone, Debug)]
pub struct Patch {
    pub origin: PerAxis<usize>,
    /// What the partitions hold. `None` is one partition.
    pub rows: Option<Span>,
    /// What each partition holds, outermost first.
    pub free: PerAxis<Span>,
}

/// Elements of a buffer, in the shape of a tile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub buffer: NestBufferId,
    pub dtype: Dtype,
    pub offset: i64,
    pub rows: Dim,
    pub free: Vec<Dim>,
}

impl Span {
    pub fn new(axis: usize, count: usize) -> Span {
        Span {
            axis,
            count,
            scale: 1,
        }
    }

    pub fn dim(&self, at: &Affine) -> Dim {
        dim(self.count, at.strides[self.axis] * self.scale as i64)
    }
}

/// A loop that runs once has step 0, so that equal windows compare equal.
pub fn dim(count: usize, step: i64) -> Dim {
    Dim::new(count as u32, if count == 1 { 0 } else { step as i32 })
}

impl Patch {
    pub fn partitions(&self) -> usize {
        self.rows.map_or(1, |rows| rows.count)
    }

    /// In each partition.
    pub fn elements(&self) -> usize {
        self.free.iter().map(|span| span.count).product()
    }

    pub fn offset(&self, at: &Affine) -> i64 {
        at.offset
            + self
                .origin
                .iter()
                .zip(&at.strides)
                .map(|(&index, stride)| index as i64 * stride)
                .sum::<i64>()
    }

    pub fn window(&self, access: &Access) -> Window {
        Window {
            buffer: access.buffer,
            dtype: dtype(access.element),
            offset: self.offset(&access.at),
            rows: self.rows.map_or(dim(1, 0), |rows| rows.dim(&access.at)),
            free: self.free.iter().map(|span| span.dim(&access.at)).collect(),
        }
    }
}

impl Window {
    pub fn width(&self) -> i64 {
        bytes_of(self.dtype) as i64
    }

    /// How many different elements each partition holds, if none overlap.
    pub fn elements(&self) -> usize {
        self.free
            .iter()
            .filter(|dim| dim.step != 0)
            .map(|dim| dim.count as usize)
            .product()
    }

    /// The rows, and then the free loops.
    pub fn shape(&self) -> Vec<Dim> {
        [&[self.rows], &self.free[..]].concat()
    }

    /// With one more loop, the last, which runs once.
    pub fn with_spare_loop(&self) -> Window {
        let mut window = self.clone();
        window.free.push(dim(1, 0));
        window
    }

    /// The same bytes as fewer and wider elements, if one loop walks the parts of each and all
    /// others step from one to the next. With it comes that loop's place.
    pub fn widened(&self) -> Option<(Window, usize)> {
        let is_parts =
            |one: &Dim| one.step == 1 && matches!(i64::from(one.count) * self.width(), 2 | 4);
        let place = self.free.iter().position(is_parts)?;
        let parts = self.free[place].count as i32;
        let mut wide = self.clone();
        wide.free[place] = dim(1, 0);
        wide.dtype = unsigned(parts as u64 * self.width() as u64);
        wide.offset /= i64::from(parts);
        for one in wide.free.iter_mut().chain([&mut wide.rows]) {
            (one.step % parts == 0).then(|| one.step /= parts)?;
        }
        (self.offset % i64::from(parts) == 0).then_some((wide, place))
    }

    /// With the rows and `count` steps of one free loop, from `first`, in each other's place.
    pub fn swapped(&self, place: usize, first: usize, count: usize) -> Window {
        let mut swapped = self.clone();
        let step = i64::from(self.free[place].step);
        swapped.offset += first as i64 * step;
        swapped.rows = dim(count, step);
        swapped.free[place] = self.rows;
        swapped
    }
}

pub fn dtype(element: ElementType) -> Dtype {
    match element {
        ElementType::S8 => Dtype::I8,
        ElementType::S16 => Dtype::I16,
        ElementType::S32 => Dtype::I32,
        ElementType::Bf16 => Dtype::Bf16,
        ElementType::F16 => Dtype::F16,
        ElementType::F32 => Dtype::F32,
        other => unsigned(other.bytes() as u64),
    }
}

pub fn unsigned(bytes: u64) -> Dtype {
    match bytes {
        1 => Dtype::U8,
        2 => Dtype::U16,
        _ => Dtype::U32,
    }
}

/// (first, count) for each piece of `0..size`.
pub fn pieces(size: usize, most: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..size)
        .step_by(most)
        .map(move |first| (first, most.min(size - first)))
}

/// A (first, count) for each dimension of a box.
pub type Chunk = PerAxis<(usize, usize)>;

/// Cuts a box into chunks of at most `most`, in row-major order.
pub fn chunks(sizes: &[usize], most: &[usize]) -> Vec<Chunk> {
    sizes
        .iter()
        .zip(most)
        .fold(vec![Chunk::new()], |outer, (&size, &most)| {
            let extended = |chunk: &Chunk, piece| chunk.iter().copied().chain([piece]).collect();
            outer
                .iter()
                .flat_map(|chunk| pieces(size, most).map(move |piece| extended(chunk, piece)))
                .collect()
        })
}

/// Every index of a box, as chunks of one element.
pub fn points(sizes: &[usize]) -> Vec<Chunk> {
    chunks(sizes, &PerAxis::from_elem(1, sizes.len()))
}

/// The largest chunk that `fits`: whole in the inner dimensions, and cut evenly in one.
pub fn largest_chunk(sizes: &[usize], fits: impl Fn(&[usize]) -> bool) -> PerAxis<usize> {
    let mut chunk = PerAxis::from_elem(1, sizes.len());
    for (place, &size) in sizes.iter().enumerate().rev() {
        chunk[place] = size;
        if fits(&chunk) {
            continue;
        }
        let mut good = 1;
        let mut bad = size;
        while bad - good > 1 {
            chunk[place] = good.midpoint(bad);
            *(if fits(&chunk) { &mut good } else { &mut bad }) = chunk[place];
        }
        chunk[place] = size.div_ceil(size.div_ceil(good));
        break;
    }
    chunk
}
