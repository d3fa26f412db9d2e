//! Strided views of buffers.

use std::ops::Deref;

use super::{BufferId, Dtype, Word};

#[inline]
pub const fn bytes_of(dtype: Dtype) -> u64 {
    dtype.bytes() as u64
}

/// One loop. The step counts elements, and may be zero or negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dim {
    pub count: u32,
    pub step: i32,
}

impl Dim {
    #[inline]
    pub const fn new(count: u32, step: i32) -> Dim {
        Dim { count, step }
    }

    /// One loop that does the work of this one around `inner`, if there is one.
    #[inline]
    fn around(self, inner: Dim) -> Option<Dim> {
        let continues = i64::from(self.step) == i64::from(inner.count) * i64::from(inner.step);
        Some(Dim::new(
            self.count.checked_mul(inner.count).filter(|_| continues)?,
            inner.step,
        ))
    }
}

/// Up to four loops, outermost first: the most that an engine walks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dims([Dim; Dims::MAX]);

impl Dims {
    pub const MAX: usize = 4;
    /// Fills the places after the last loop. A length would make each view a sixth larger.
    const UNUSED: Dim = Dim::new(0, i32::MIN);

    /// `None` if there are too many.
    #[inline]
    pub fn new(dims: &[Dim]) -> Option<Dims> {
        let mut all = Dims::default();
        for (place, &dim) in all.0.get_mut(..dims.len())?.iter_mut().zip(dims) {
            // The step of a loop with no rounds means nothing.
            *place = if dim.count == 0 { Dim::new(0, 1) } else { dim };
        }
        Some(all)
    }

    /// The same walk in the fewest loops that an engine can count.
    #[inline]
    pub fn merged(&self) -> Dims {
        let mut merged = Dims::default();
        let mut length = 0usize;
        for &dim in self.iter().filter(|dim| dim.count != 1) {
            let outer = length.checked_sub(1).map(|last| merged.0[last]);
            match outer.and_then(|outer| outer.around(dim)) {
                Some(both) if both.count <= 0xffff => merged.0[length - 1] = both,
                _ => {
                    merged.0[length] = dim;
                    length += 1;
                }
            }
        }
        merged
    }
}

impl Default for Dims {
    #[inline]
    fn default() -> Dims {
        Dims([Dims::UNUSED; Dims::MAX])
    }
}

impl Deref for Dims {
    type Target = [Dim];

    #[inline]
    fn deref(&self) -> &[Dim] {
        let length = self.0.iter().filter(|&&dim| dim != Dims::UNUSED).count();
        &self.0[..length]
    }
}

impl<const N: usize> From<[Dim; N]> for Dims {
    fn from(dims: [Dim; N]) -> Dims {
        const { assert!(N <= Dims::MAX) };
        Dims::new(&dims).unwrap_or_default()
    }
}

/// The same elements in each of a run of partitions. As a stream, the partition is the outermost
/// loop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct View<D = Dims> {
    pub buffer: BufferId,
    pub dtype: Dtype,
    pub first_partition: u8,
    /// 1 in HBM.
    pub partitions: u8,
    /// Of the first element, in bytes.
    pub offset: u64,
    /// Outermost first. None at all is one element.
    pub dims: D,
}

/// A view of any rank, for DMA.
pub type Region = View<Vec<Dim>>;
pub type ViewRef<'a> = View<&'a [Dim]>;

impl View {
    /// The first half of the elements and the step to the second, if the outermost loop can be cut
    /// in two.
    pub fn planes(&self) -> Option<(View, i64)> {
        let mut dims = self.dims.merged();
        let outer = dims
            .0
            .first_mut()
            .filter(|outer| outer.count > 1 && outer.count.is_multiple_of(2))?;
        outer.count /= 2;
        let step = i64::from(outer.step) * i64::from(outer.count);
        Some((self.with_dims(dims.merged()), step))
    }
}

impl<D> View<D> {
    /// The same first element, with other loops.
    #[inline]
    pub fn with_dims<E>(&self, dims: E) -> View<E> {
        let View {
            buffer,
            dtype,
            first_partition,
            partitions,
            offset,
            ..
        } = *self;
        View {
            buffer,
            dtype,
            first_partition,
            partitions,
            offset,
            dims,
        }
    }

    /// Other loops, from `start` elements further on.
    pub fn strided(&self, start: u64, dims: impl Into<Dims>) -> View {
        self.with_dims(dims.into()).advanced(start as i64)
    }

    /// As [`View::strided`], with any number of loops.
    pub fn region(&self, start: u64, dims: impl Into<Vec<Dim>>) -> Region {
        self.with_dims(dims.into()).advanced(start as i64)
    }

    /// `count` consecutive elements, from `start` elements further on.
    pub fn run(&self, start: u64, count: u32) -> View {
        self.strided(start, [Dim::new(count, 1)])
    }

    /// One element in each partition, `start` elements further on.
    pub fn column(&self, start: u64) -> Column {
        self.with_dims(()).advanced(start as i64)
    }

    pub fn advanced(self, elements: i64) -> Self {
        View {
            offset: self
                .offset
                .wrapping_add_signed(elements * bytes_of(self.dtype) as i64),
            ..self
        }
    }

    /// `count` partitions, from `first` partitions further on.
    pub fn rows(self, first: u32, count: u32) -> Self {
        let narrow = |value: u32| u8::try_from(value).unwrap_or(u8::MAX);
        View {
            first_partition: self.first_partition.saturating_add(narrow(first)),
            partitions: narrow(count),
            ..self
        }
    }

    /// The same first byte, counts and steps, in elements of another type.
    pub fn typed(self, dtype: Dtype) -> Self {
        View { dtype, ..self }
    }
}

impl<D: Deref<Target = [Dim]>> View<D> {
    /// In each partition.
    #[inline]
    pub fn elements(&self) -> u64 {
        self.dims
            .iter()
            .fold(1, |elements, dim| elements.saturating_mul(dim.count.into()))
    }

    #[inline]
    pub fn borrowed(&self) -> ViewRef<'_> {
        self.with_dims(&*self.dims)
    }

    /// The lowest byte that it touches in a partition, and one past the highest.
    #[inline]
    pub fn span(&self) -> (i64, i64) {
        let size = bytes_of(self.dtype) as i64;
        let start = self.offset as i64;
        self.dims
            .iter()
            .fold((start, start.saturating_add(size)), |(low, high), dim| {
                let reach = (i64::from(dim.count.saturating_sub(1)) * i64::from(dim.step))
                    .saturating_mul(size);
                (
                    low.saturating_add(reach.min(0)),
                    high.saturating_add(reach.max(0)),
                )
            })
    }
}

impl From<View> for Region {
    fn from(view: View) -> Region {
        view.with_dims(view.dims.to_vec())
    }
}

/// One element in each partition.
pub type Column = View<()>;

/// A value for each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    /// fp32 bits, except that bitwise and integer operations take an integer.
    Immediate(Word),
    Column(Column),
}

impl Default for Scalar {
    #[inline]
    fn default() -> Scalar {
        Scalar::bits(0)
    }
}

impl Scalar {
    pub const fn bits(bits: u32) -> Scalar {
        Scalar::Immediate(Word(bits))
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Scalar {
        Scalar::Immediate(value.into())
    }
}

impl From<Column> for Scalar {
    fn from(column: Column) -> Scalar {
        Scalar::Column(column)
    }
}
