//! Arrays as strided views, through which data movement costs nothing.

use opentrn_hlo::{ElementType, SliceDim};
use smallvec::{SmallVec, smallvec};

use crate::nest::{Access, Affine, NestBufferId, NodeOp, PerAxis};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Buffer(NestBufferId),
    /// Every element has these bits.
    Splat(u32),
    /// Each element is its own address.
    Iota,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    pub size: usize,
    pub stride: i64,
}

/// A dimension, outermost factor first. Several factors let a reshape join dimensions that are
/// apart in memory. No factor has size 1.
pub type Factors = SmallVec<[Factor; 1]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Array {
    pub source: Source,
    pub element: ElementType,
    pub offset: i64,
    pub dims: Vec<Factors>,
}

pub fn factors(size: usize, stride: i64) -> Factors {
    if size == 1 {
        Factors::new()
    } else {
        smallvec![Factor { size, stride }]
    }
}

pub fn size_of(dim: &[Factor]) -> usize {
    dim.iter().map(|factor| factor.size).product()
}

/// Joins neighbours that walk memory as one.
pub fn joined(all: impl IntoIterator<Item = Factor>) -> Factors {
    let mut joined = Factors::new();
    for factor in all {
        match joined.last_mut() {
            Some(outer) if outer.stride == factor.stride * factor.size as i64 => {
                *outer = Factor {
                    size: outer.size * factor.size,
                    ..factor
                };
            }
            _ => joined.push(factor),
        }
    }
    joined
}

/// The coarsest sizes, outermost first, into which each of some equally large dimensions can be
/// split.
pub fn common_sizes<'a>(dims: impl IntoIterator<Item = &'a Factors>) -> Option<PerAxis<usize>> {
    let mut cuts: PerAxis<usize> = smallvec![1];
    for dim in dims {
        cuts.extend((0..dim.len()).map(|first| size_of(&dim[first..])));
    }
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2)
        .rev()
        .map(|pair| (pair[1] % pair[0] == 0).then(|| pair[1] / pair[0]))
        .collect()
}

/// A dimension's stride for each of `sizes`, which come from [`common_sizes`].
pub fn strides_for(dim: &[Factor], sizes: &[usize]) -> PerAxis<i64> {
    let mut strides = PerAxis::new();
    let mut rest = dim;
    let mut used = 1;
    for size in sizes.iter().rev() {
        let Some((factor, outer)) = rest.split_last() else {
            break;
        };
        strides.push(factor.stride * used as i64);
        used *= size;
        if used == factor.size {
            rest = outer;
            used = 1;
        }
    }
    strides.reverse();
    strides
}

impl Array {
    /// Packed, with the dimensions in memory in `order`, outermost first.
    pub fn packed(
        buffer: NestBufferId,
        element: ElementType,
        sizes: &[usize],
        order: &[usize],
    ) -> Array {
        let mut dims = vec![Factors::new(); sizes.len()];
        let mut stride = 1;
        for &dim in order.iter().rev() {
            dims[dim] = factors(sizes[dim], stride);
            stride *= sizes[dim] as i64;
        }
        Array {
            source: Source::Buffer(buffer),
            element,
            offset: 0,
            dims,
        }
    }

    pub fn splat(element: ElementType, bits: u32, sizes: &[usize]) -> Array {
        Array {
            source: Source::Splat(bits),
            element,
            offset: 0,
            dims: sizes.iter().map(|&n| factors(n, 0)).collect(),
        }
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.dims.iter().map(|dim| size_of(dim)).collect()
    }

    pub fn count(&self) -> usize {
        self.dims.iter().map(|dim| size_of(dim)).product()
    }

    /// How many different places it reads.
    pub fn footprint(&self) -> usize {
        self.dims
            .iter()
            .flatten()
            .filter(|factor| factor.stride != 0)
            .map(|factor| factor.size)
            .product()
    }

    /// The stride of a dimension's innermost factor.
    pub fn stride(&self, dim: usize) -> i64 {
        self.dims[dim].last().map_or(0, |factor| factor.stride)
    }

    /// The dimensions from outermost to innermost in memory; row-major if some are not in memory at
    /// all.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.dims.len()).collect();
        if matches!(self.source, Source::Buffer(_)) && self.footprint() == self.count() {
            let least = |dim: usize| {
                self.dims[dim]
                    .iter()
                    .map(|factor| factor.stride.abs())
                    .min()
            };
            order.sort_by_key(|&dim| std::cmp::Reverse(least(dim).unwrap_or(i64::MAX)));
        }
        order
    }

    /// The node that reads it, in a nest whose axes take these strides.
    pub fn read(&self, strides: PerAxis<i64>) -> NodeOp {
        match self.source {
            Source::Buffer(buffer) => NodeOp::Load(self.access(buffer, strides)),
            Source::Splat(bits) => NodeOp::Constant(bits),
            Source::Iota => NodeOp::Iota(Affine {
                offset: self.offset,
                strides,
            }),
        }
    }

    pub fn access(&self, buffer: NestBufferId, strides: PerAxis<i64>) -> Access {
        Access {
            buffer,
            element: self.element,
            at: Affine {
                offset: self.offset,
                strides,
            },
        }
    }

    pub fn with_dims(&self, dims: Vec<Factors>) -> Array {
        Array {
            source: self.source,
            element: self.element,
            offset: self.offset,
            dims,
        }
    }

    pub fn transpose(&self, permutation: &[usize]) -> Array {
        self.with_dims(
            permutation
                .iter()
                .map(|&dim| self.dims[dim].clone())
                .collect(),
        )
    }

    pub fn broadcast(&self, sizes: &[usize], places: &[usize]) -> Array {
        let mut dims: Vec<_> = sizes.iter().map(|&size| factors(size, 0)).collect();
        for (dim, &place) in self
            .dims
            .iter()
            .zip(places)
            .filter(|(dim, _)| !dim.is_empty())
        {
            dims[place].clone_from(dim);
        }
        self.with_dims(dims)
    }

    pub fn reverse(mut self, dims: &[usize]) -> Array {
        for &dim in dims {
            for factor in &mut self.dims[dim] {
                self.offset += (factor.size as i64 - 1) * factor.stride;
                factor.stride = -factor.stride;
            }
        }
        self
    }

    /// `None` where a new dimension would cut a factor unevenly.
    pub fn reshape(&self, sizes: &[usize]) -> Option<Array> {
        let mut rest = joined(self.dims.iter().flatten().copied());
        let mut dims = vec![Factors::new(); sizes.len()];
        for (dim, &size) in dims.iter_mut().zip(sizes).rev() {
            let mut missing = size;
            while missing > 1 {
                let factor = rest.pop()?;
                let size = factor.size.min(missing);
                if factor.size % size != 0 || missing % size != 0 {
                    return None;
                }
                rest.extend(factors(factor.size / size, factor.stride * size as i64));
                dim.insert(0, Factor { size, ..factor });
                missing /= size;
            }
        }
        Some(self.with_dims(dims))
    }

    /// `None` where a slice cuts across the factors of a dimension.
    pub fn slice(&self, slices: &[SliceDim]) -> Option<Array> {
        let mut sliced = self.clone();
        for (
            dim,
            &SliceDim {
                mut start,
                limit,
                stride,
            },
        ) in sliced.dims.iter_mut().zip(slices)
        {
            let count = (limit - start).div_ceil(stride);
            while let Some(&outer) = dim.first() {
                let inner = size_of(&dim[1..]);
                sliced.offset += (start / inner) as i64 * outer.stride;
                start %= inner;
                if start + (count - 1) * stride < inner {
                    dim.remove(0);
                    continue;
                }
                if inner == 1 {
                    dim[0] = Factor {
                        size: count,
                        stride: outer.stride * stride as i64,
                    };
                } else if stride == 1 && start == 0 && count % inner == 0 {
                    dim[0].size = count / inner;
                } else {
                    return None;
                }
                break;
            }
        }
        Some(sliced)
    }

    /// `count` elements of one dimension, which has at most one factor, from `start` and `step`
    /// apart.
    pub fn part(mut self, dim: usize, start: usize, count: usize, step: usize) -> Array {
        let stride = self.stride(dim);
        self.offset += start as i64 * stride;
        self.dims[dim] = factors(count, stride * step as i64);
        self
    }
}
