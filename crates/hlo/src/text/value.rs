//! Shapes and literals in text.

use super::scanner::{BRACES, BRACKETS, PARENTHESES, Scanner};
use crate::read::messages::{LiteralProto, ShapeProto, TUPLE, TYPE_NAMES};
use crate::read::value::too_deep;
use crate::{ElementType, Result, limits};

pub fn shape(s: &mut Scanner) -> Result<ShapeProto> {
    shape_at_depth(s, 0)
}

fn shape_at_depth(s: &mut Scanner, depth: usize) -> Result<ShapeProto> {
    let mut shape = ShapeProto::default();
    if s.sees("(") {
        if depth == limits::TUPLE_DEPTH {
            return Err(s.blame(too_deep()));
        }
        shape.element_type = TUPLE;
        shape.tuple_shapes = s.list(PARENTHESES, |s| shape_at_depth(s, depth + 1))?;
        return Ok(shape);
    }
    let number = |word: &str| {
        TYPE_NAMES
            .iter()
            .position(|name| !word.is_empty() && name.eq_ignore_ascii_case(word))
    };
    shape.element_type = s.read("a shape such as `f32[2,3]`", number)? as u32;
    shape.dimensions = s.list(BRACKETS, |s| {
        let unbounded = s.eat("?");
        shape.is_dynamic.push(unbounded || s.eat("<="));
        if unbounded { Ok(-1) } else { s.number() }
    })?;
    // A brace after a signature's result opens the body instead.
    let mut ahead = s.clone();
    if ahead.eat("{")
        && ahead
            .rest()
            .starts_with(|next: char| next.is_ascii_digit() || next == ':' || next == '}')
    {
        *s = ahead;
        while !s.sees("}") && !s.sees(":") {
            shape.layout.minor_to_major.push(s.number()?);
            s.eat(",");
        }
        // Tiling and memory space concern other devices.
        while !s.eat("}") {
            s.skip_value()?;
        }
    }
    Ok(shape)
}

/// The text lists elements in row-major order, whatever the layout.
pub fn literal(s: &mut Scanner, shape: &ShapeProto) -> Result<LiteralProto> {
    let mut literal = LiteralProto {
        shape: ShapeProto {
            layout: Default::default(),
            ..shape.clone()
        },
        ..Default::default()
    };
    if shape.element_type == TUPLE {
        let mut parts = shape.tuple_shapes.iter();
        literal.tuple_literals = s.list(PARENTHESES, |s| match parts.next() {
            Some(part) => self::literal(s, part),
            None => s.fail(format!("too many values for {shape}")),
        })?;
    } else {
        let array = shape.to_array().map_err(|error| s.blame(error))?;
        elements(s, array.element, &array.dims, &mut literal.u8s)?;
    }
    Ok(literal)
}

fn elements(
    s: &mut Scanner,
    element: ElementType,
    dims: &[usize],
    bytes: &mut Vec<u8>,
) -> Result<()> {
    let Some((&size, inner)) = dims.split_first() else {
        if element.is_complex() {
            for before in ["(", ","] {
                s.expect(before)?;
                elements(s, element.part(), &[], bytes)?;
            }
            return s.expect(")");
        }
        let bits = scalar(s, element)? & element.mask();
        bytes.extend_from_slice(&bits.to_le_bytes()[..element.bytes()]);
        return Ok(());
    };
    let start = s.clone();
    let count = s.list(BRACES, |s| match s.sees("...") {
        true => s.fail(
            "this constant's values were left out; print the module with `print_large_constants`",
        ),
        false => elements(s, element, inner, bytes),
    })?;
    if count.len() == size {
        Ok(())
    } else {
        start.fail(format!(
            "{} values are listed for a dimension of {size}",
            count.len()
        ))
    }
}

fn scalar(s: &mut Scanner, element: ElementType) -> Result<u64> {
    let start = s.clone();
    let word = s.word();
    let bits = match word {
        "true" | "false" if element == ElementType::Pred => Some(u64::from(word == "true")),
        "nan" | "-nan" if element.has_signed_zeros() => {
            let sign = u64::from(word == "-nan") << (element.bits() - 1);
            let mut bits = Some(element.encode(f64::NAN));
            if s.eat("(") {
                let mask = (1 << element.mantissa_bits()) - 1;
                let payload = s
                    .word()
                    .strip_prefix("0x")
                    .and_then(|digits| u64::from_str_radix(digits, 16).ok());
                bits = bits
                    .zip(payload.filter(|payload| (1..=mask).contains(payload)))
                    .map(|(nan, low)| nan & !mask | low);
                s.expect(")")?;
            }
            bits.map(|bits| bits | sign)
        }
        _ if element == ElementType::F32 => {
            word.parse::<f32>().ok().map(|value| value.to_bits().into())
        }
        _ if element.is_float() => word.parse().ok().map(|value| element.encode(value)),
        _ => {
            let (least, greatest) = element.integer_range();
            word.parse::<i128>()
                .ok()
                .filter(|value| (least..=greatest).contains(value))
                .map(|value| value as u64)
        }
    };
    bits.map_or_else(|| start.expected(&format!("a value of type {element}")), Ok)
}
