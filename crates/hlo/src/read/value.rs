//! Shapes, layouts and literals from their messages.

use std::fmt;

use super::messages::{LiteralProto, ShapeProto, TOKEN, TUPLE, TYPE_NAMES};
use crate::eval::layout;
use crate::shape::Joined;
use crate::{ArrayShape, ElementType, Error, Layout, Literal, Result, Shape, limits};

pub fn sizes(numbers: Vec<u64>) -> Vec<usize> {
    numbers.into_iter().map(|number| number as usize).collect()
}

impl ShapeProto {
    fn type_name(&self) -> &'static str {
        TYPE_NAMES
            .get(self.element_type as usize)
            .filter(|name| !name.is_empty())
            .unwrap_or(&"?")
    }

    pub fn to_shape(&self) -> Result<Shape> {
        self.at_depth(0)
    }

    fn at_depth(&self, depth: usize) -> Result<Shape> {
        match self.element_type {
            TUPLE if depth == limits::TUPLE_DEPTH => Err(too_deep()),
            TUPLE => self
                .tuple_shapes
                .iter()
                .map(|part| part.at_depth(depth + 1))
                .collect::<Result<_>>()
                .map(Shape::Tuple),
            TOKEN => Ok(Shape::Token),
            _ => self.to_array().map(Shape::Array),
        }
    }

    pub fn to_array(&self) -> Result<ArrayShape> {
        let element =
            ElementType::from_name(self.type_name()).ok_or_else(|| match self.type_name() {
                "?" | "tuple" | "token" => Error::malformed("a shape has no valid element type"),
                name => Error::unsupported(format!("the element type {name}")),
            })?;
        if self.is_dynamic.contains(&true) {
            return Err(Error::unsupported("dynamic shapes; pad to a fixed size"));
        }
        if self.dimensions.iter().any(|&size| size < 0) {
            return Err(Error::malformed("a dimension has a negative size"));
        }
        let count = self.dimensions.iter().fold(1usize, |count, &size| {
            count.saturating_mul(size.max(1) as usize)
        });
        if self.dimensions.len() > limits::RANK || count > limits::ELEMENTS {
            return Err(Error::unsupported(format!(
                "arrays of more than {} dimensions or 2^40 elements",
                limits::RANK
            )));
        }
        Ok(ArrayShape {
            element,
            dims: self.dimensions.iter().map(|&size| size as usize).collect(),
        })
    }

    /// An array's layout: row-major if it has none.
    pub fn to_layout(&self) -> Result<Layout> {
        let order = sizes(self.layout.minor_to_major.clone());
        let rank = self.dimensions.len();
        if order.is_empty() {
            Ok(Layout::row_major(rank))
        } else if order.len() == rank && (0..rank).all(|dim| order.contains(&dim)) {
            Ok(Layout {
                minor_to_major: order,
            })
        } else {
            Err(Error::malformed(format!(
                "the layout {order:?} does not name each dimension of {self} once"
            )))
        }
    }

    pub fn leaf_layouts(&self, layouts: &mut Vec<Layout>) -> Result<()> {
        match self.element_type {
            TUPLE => self
                .tuple_shapes
                .iter()
                .try_for_each(|part| part.leaf_layouts(layouts)),
            TOKEN => Ok(()),
            _ => self.to_layout().map(|layout| layouts.push(layout)),
        }
    }

    /// Equality, apart from layouts.
    pub fn matches(&self, other: &Self) -> bool {
        (self.element_type, &self.dimensions, self.tuple_shapes.len())
            == (
                other.element_type,
                &other.dimensions,
                other.tuple_shapes.len(),
            )
            && self
                .tuple_shapes
                .iter()
                .zip(&other.tuple_shapes)
                .all(|(a, b)| a.matches(b))
    }
}

pub fn too_deep() -> Error {
    Error::unsupported(format!(
        "tuples nested more than {} deep",
        limits::TUPLE_DEPTH
    ))
}

impl fmt::Display for ShapeProto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.element_type == TUPLE {
            return write!(f, "({})", Joined(&self.tuple_shapes, ", "));
        }
        let dims =
            self.dimensions
                .iter()
                .enumerate()
                .map(|(dim, &size)| match self.is_dynamic.get(dim) {
                    Some(true) if size < 0 => "?".to_owned(),
                    Some(true) => format!("<={size}"),
                    _ => size.to_string(),
                });
        write!(f, "{}[{}]", self.type_name(), Joined(dims, ","))
    }
}

impl LiteralProto {
    pub fn to_literal(&self) -> Result<Literal> {
        use bytemuck::cast_slice as raw;
        let shape = self.shape.to_array()?;
        // Only the field for the literal's type is set; the text parser puts every type in `u8s`.
        #[rustfmt::skip]
        let fields: [&[u8]; 26] = [
            &self.u8s, raw(&self.preds), raw(&self.s32s), raw(&self.s64s), raw(&self.u32s), raw(&self.u64s),
            raw(&self.f32s), raw(&self.f64s), &self.f16s, &self.bf16s, &self.s8s, &self.u16s, &self.s16s,
            &self.f8e5m2s, &self.f8e4m3fns, &self.f8e4m3s, &self.f8e3m4s,
            raw(&self.c64s), raw(&self.c128s), &self.s4s, &self.u4s, &self.f4e2m1fns, &self.f8e8m0fnus,
            &self.f8e4m3fnuzs, &self.f8e4m3b11fnuzs, &self.f8e5m2fnuzs,
        ];
        let data = fields
            .into_iter()
            .find(|field| !field.is_empty())
            .unwrap_or_default();
        if data.len() != shape.bytes() {
            let held = data.len() / shape.element.bytes();
            return Err(Error::malformed(format!(
                "a constant of shape {shape} holds {held} elements"
            )));
        }
        Ok(layout::from_memory(
            &Literal::from_slice(shape, data),
            &self.shape.to_layout()?,
        ))
    }
}
