//! Element types, shapes and layouts.

use std::fmt;

use opentrn_num::fp8::Fp8;

crate::spelled! {
    /// The type of an array's elements. `Pred` takes one byte, 0 or 1.
    ElementType {
        Pred = "pred", S8 = "s8", S16 = "s16", S32 = "s32", S64 = "s64", U8 = "u8", U16 = "u16", U32 = "u32",
        U64 = "u64", F8E3M4 = "f8e3m4", F8E4M3 = "f8e4m3", F8E4M3Fn = "f8e4m3fn", F8E5M2 = "f8e5m2", Bf16 = "bf16",
        F16 = "f16", F32 = "f32", F64 = "f64",
    }
}

impl ElementType {
    pub fn bytes(self) -> usize {
        use ElementType::*;
        match self {
            Pred | S8 | U8 | F8E3M4 | F8E4M3 | F8E4M3Fn | F8E5M2 => 1,
            S16 | U16 | Bf16 | F16 => 2,
            S32 | U32 | F32 => 4,
            S64 | U64 | F64 => 8,
        }
    }

    pub fn bits(self) -> u32 {
        8 * self.bytes() as u32
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// False for `Pred`.
    pub fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub fn is_float(self) -> bool {
        self != Self::Pred && !self.is_integer()
    }

    pub fn fp8(self) -> Option<Fp8> {
        match self {
            Self::F8E3M4 => Some(Fp8::E3M4),
            Self::F8E4M3 => Some(Fp8::E4M3),
            Self::F8E4M3Fn => Some(Fp8::E4M3Fn),
            Self::F8E5M2 => Some(Fp8::E5M2),
            _ => None,
        }
    }

    /// A float's stored mantissa bits; 0 for other types.
    pub fn mantissa_bits(self) -> u32 {
        match self {
            Self::F8E5M2 => 2,
            Self::F8E4M3 | Self::F8E4M3Fn => 3,
            Self::F8E3M4 => 4,
            Self::Bf16 => 7,
            Self::F16 => 10,
            Self::F32 => 23,
            Self::F64 => 52,
            _ => 0,
        }
    }

    /// The unsigned integer type of the same width.
    pub fn unsigned(self) -> Self {
        [Self::U8, Self::U16, Self::U32, Self::U64][self.bytes().ilog2() as usize]
    }

    /// The signed integer type of the same width.
    pub fn signed(self) -> Self {
        [Self::S8, Self::S16, Self::S32, Self::S64][self.bytes().ilog2() as usize]
    }
}

/// An array's type. Values are always row-major; a [`Layout`] only describes memory at a module's
/// boundary.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArrayShape {
    pub element: ElementType,
    pub dims: Vec<usize>,
}

impl ArrayShape {
    pub fn new(element: ElementType, dims: impl Into<Vec<usize>>) -> Self {
        Self {
            element,
            dims: dims.into(),
        }
    }

    pub fn scalar(element: ElementType) -> Self {
        Self {
            element,
            dims: Vec::new(),
        }
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.element.bytes()
    }

    pub fn with_element(&self, element: ElementType) -> Self {
        Self {
            element,
            dims: self.dims.clone(),
        }
    }

    /// Row-major strides, in elements.
    pub fn strides(&self) -> Vec<usize> {
        let mut strides = vec![1; self.rank()];
        for axis in (1..self.rank()).rev() {
            strides[axis - 1] = strides[axis] * self.dims[axis];
        }
        strides
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Array(ArrayShape),
    Tuple(Vec<Shape>),
    Token,
}

impl Shape {
    pub fn array(element: ElementType, dims: impl Into<Vec<usize>>) -> Self {
        Shape::Array(ArrayShape::new(element, dims))
    }

    pub fn as_array(&self) -> Option<&ArrayShape> {
        match self {
            Shape::Array(array) => Some(array),
            _ => None,
        }
    }

    /// The arrays inside, depth first.
    pub fn leaves(&self) -> Vec<&ArrayShape> {
        match self {
            Shape::Array(array) => vec![array],
            Shape::Tuple(parts) => parts.iter().flat_map(Shape::leaves).collect(),
            Shape::Token => Vec::new(),
        }
    }

    /// The part that a path of tuple indices leads to.
    pub fn at(&self, path: &[usize]) -> Option<&Shape> {
        path.iter().try_fold(self, |shape, &index| {
            if let Shape::Tuple(parts) = shape {
                parts.get(index)
            } else {
                None
            }
        })
    }

    pub fn leaf_count(&self) -> usize {
        match self {
            Shape::Array(_) => 1,
            Shape::Tuple(parts) => parts.iter().map(Shape::leaf_count).sum(),
            Shape::Token => 0,
        }
    }
}

impl From<ArrayShape> for Shape {
    fn from(array: ArrayShape) -> Self {
        Shape::Array(array)
    }
}

/// The order of an array's dimensions in memory, fastest first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub minor_to_major: Vec<usize>,
}

impl Layout {
    pub fn row_major(rank: usize) -> Self {
        Self {
            minor_to_major: (0..rank).rev().collect(),
        }
    }

    pub fn is_row_major(&self) -> bool {
        self.minor_to_major.is_sorted_by(|a, b| a > b)
    }

    /// The transposition after which row-major order is this layout's order.
    pub fn major_to_minor(&self) -> Vec<usize> {
        self.minor_to_major.iter().rev().copied().collect()
    }
}

/// Shows items with a separator between them.
pub(crate) struct Joined<I>(pub I, pub &'static str);

impl<I: IntoIterator<Item: fmt::Display> + Clone> fmt::Display for Joined<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (n, item) in self.0.clone().into_iter().enumerate() {
            write!(f, "{}{item}", if n == 0 { "" } else { self.1 })?;
        }
        Ok(())
    }
}

impl fmt::Display for ArrayShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.element, Joined(&self.dims, ","))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Shape::Array(array) => array.fmt(f),
            Shape::Tuple(parts) => write!(f, "({})", Joined(parts, ", ")),
            Shape::Token => f.write_str("token[]"),
        }
    }
}
