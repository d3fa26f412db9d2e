//! Shapes and layouts.

use std::fmt;

use crate::ElementType;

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

    /// The real array with the same bytes: a complex one gains a last dimension of 2.
    pub fn interleaved(&self) -> Self {
        let mut shape = self.with_element(self.element.part());
        shape.dims.extend(self.element.is_complex().then_some(2));
        shape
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

    pub fn has_complex(&self) -> bool {
        match self {
            Shape::Array(array) => array.element.is_complex(),
            Shape::Tuple(parts) => parts.iter().any(Shape::has_complex),
            Shape::Token => false,
        }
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
