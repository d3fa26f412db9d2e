//! Array values.

use std::sync::Arc;

use bytemuck::Pod;

use crate::{ArrayShape, ElementType};

/// An array's value: row-major, little-endian, cheap to clone. Equality compares bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    shape: ArrayShape,
    /// Words, so that the bytes are aligned for every element type. The padding is zero.
    words: Arc<Vec<u64>>,
}

impl Literal {
    pub fn zeros(shape: ArrayShape) -> Self {
        Self {
            words: Arc::new(vec![0; shape.bytes().div_ceil(8)]),
            shape,
        }
    }

    /// Panics unless `data` holds exactly the shape's bytes.
    pub fn from_slice<T: Pod>(shape: ArrayShape, data: &[T]) -> Self {
        let mut literal = Self::zeros(shape);
        literal
            .as_mut_slice::<u8>()
            .copy_from_slice(bytemuck::cast_slice(data));
        literal
    }

    /// Takes each element's bits from the low end of a word.
    pub fn from_bits(shape: ArrayShape, bits: impl IntoIterator<Item = u64>) -> Self {
        let bits = bits.into_iter();
        let mask = shape.element.mask();
        match shape.element.bytes() {
            1 => Self::from_iter(shape, bits.map(|bits| (bits & mask) as u8)),
            2 => Self::from_iter(shape, bits.map(|bits| bits as u16)),
            4 => Self::from_iter(shape, bits.map(|bits| bits as u32)),
            _ => Self::from_iter(shape, bits),
        }
    }

    /// Takes as many elements as the shape holds.
    pub fn from_iter<T: Pod>(shape: ArrayShape, elements: impl Iterator<Item = T>) -> Self {
        let mut literal = Self::zeros(shape);
        let slots = literal.as_mut_slice();
        elements
            .take(slots.len())
            .enumerate()
            .for_each(|(index, element)| slots[index] = element);
        literal
    }

    /// A scalar: `value` converted as HLO's `convert` does.
    pub fn scalar(element: ElementType, value: f64) -> Self {
        Self::complex_scalar(element, [value, 0.0])
    }

    /// A scalar from a real and an imaginary part. A real type drops the second.
    pub fn complex_scalar(element: ElementType, parts: [f64; 2]) -> Self {
        let shape = ArrayShape::scalar(element);
        let bits = parts.map(|part| element.part().encode(part));
        Self::from_bits(shape.interleaved(), bits).reinterpreted(shape)
    }

    /// The real and the imaginary parts of a complex array.
    pub fn complex_parts(&self) -> [Self; 2] {
        let pairs = self.reinterpreted(self.shape.interleaved());
        let shape = self.shape.with_element(self.shape.element.part());
        let part = |first: usize| (0..shape.count()).map(move |at| 2 * at + first);
        [0, 1].map(|first| Self::from_bits(shape.clone(), part(first).map(|at| pairs.bits_at(at))))
    }

    pub fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.shape.bytes()]
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        &bytemuck::cast_slice(&self.words)[..self.shape.bytes() / size_of::<T>()]
    }

    /// Copies the data first if it is shared.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        let words: &mut Vec<u64> = Arc::make_mut(&mut self.words);
        &mut bytemuck::cast_slice_mut(words)[..self.shape.bytes() / size_of::<T>()]
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.words) > 1
    }

    pub fn set_bits(&mut self, index: usize, bits: u64) {
        let width = self.shape.element.bytes();
        let words: &mut Vec<u64> = Arc::make_mut(&mut self.words);
        bytemuck::cast_slice_mut(words)[index * width..][..width]
            .copy_from_slice(&bits.to_le_bytes()[..width]);
    }

    /// The same bytes under another shape. Panics if the sizes differ.
    pub fn reinterpreted(&self, shape: ArrayShape) -> Self {
        assert_eq!(shape.bytes(), self.shape.bytes());
        Self {
            shape,
            words: self.words.clone(),
        }
    }

    /// An element's bits, zero-extended.
    #[inline]
    pub fn bits_at(&self, index: usize) -> u64 {
        match self.shape.element.bytes() {
            1 => u64::from(self.bytes()[index]) & self.shape.element.mask(),
            2 => bytemuck::cast_slice::<_, u16>(&self.words)[index].into(),
            4 => bytemuck::cast_slice::<_, u32>(&self.words)[index].into(),
            _ => self.words[index],
        }
    }

    /// An element of an integer or `pred` array.
    pub fn integer_at(&self, index: usize) -> i128 {
        self.shape.element.integer(self.bits_at(index))
    }

    /// Any element, rounded only if it is a 64-bit integer.
    #[inline]
    pub fn f64_at(&self, index: usize) -> f64 {
        match self.shape.element {
            ElementType::F32 => bytemuck::cast_slice::<_, f32>(&self.words)[index].into(),
            element => element.decode(self.bits_at(index)),
        }
    }

    /// The scalar that every element equals, if there is one.
    pub fn splat(&self) -> Option<Literal> {
        let bytes = self.bytes();
        let width = self.shape.element.bytes();
        let same = !bytes.is_empty() && bytes[width..] == bytes[..bytes.len() - width];
        same.then(|| Self::from_slice(ArrayShape::scalar(self.shape.element), &bytes[..width]))
    }
}
