//! The `key=value` attributes that follow an instruction's operands.

use super::scanner::{BRACES, BRACKETS, PARENTHESES, Scanner};
use crate::Result;
use crate::read::attributes::{self, Source};
use crate::read::messages::*;

/// Attributes that do not change what one device computes.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    "algorithm", "api_version", "async_execution_thread", "async_group_id", "constrain_layout", "control-predecessors",
    "convolution_kind", "cross_program_prefetch_index", "custom_call_schedule", "delta", "domain",
    "indices_are_sorted", "is_composite", "kind", "literal", "operand_layout_constraints", "operand_precision",
    "origin", "output_to_operand_aliasing", "parameter_replication", "result_accuracy", "schedule", "sharding",
    "statistics",
];

/// Reads one attribute's value into `p`. Returns false, having skipped the value, if the key is
/// unknown.
pub fn read(s: &mut Scanner, key: &str, p: &mut InstructionProto) -> Result<bool> {
    match key {
        "metadata" => p.metadata = Some(metadata(s)?),
        "frontend_attributes" => p.frontend_attributes = Some(frontend_attributes(s)?),
        "slice" => p.slice = s.list(BRACES, slice)?,
        "padding" => {
            p.padding.dimensions = by_dimension(s, "padding such as `0_1x2_2_1`", padding)?
        }
        "window" => p.window.dimensions = window(s)?,
        "dim_labels" => p.convolution = Some(Box::new(dim_labels(s)?)),
        "replica_groups" if s.sees("[") => p.iota_groups = Some(Box::new(iota_groups(s)?)),
        "replica_groups" if s.eat_word("mesh") => p.mesh_groups = Some(Box::new(mesh_groups(s)?)),
        "replica_groups" | "source_target_pairs" => {
            p.replica_groups = s.list(BRACES, |s| Ok(ReplicaGroup { ids: s.numbers()? }))?;
        }
        _ if attributes::set(s, key, p)? => {}
        _ => return s.skip_value().map(|_| IGNORED.contains(&key)),
    }
    Ok(true)
}

impl Source for Scanner<'_> {
    fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T> {
        self.read("a number in range", |word| {
            T::try_from(word.parse::<u64>().ok()?).ok()
        })
    }

    fn unsigned_list(&mut self) -> Result<Vec<u64>> {
        self.numbers()
    }

    fn real(&mut self) -> Result<f32> {
        self.number()
    }

    fn flag(&mut self) -> Result<bool> {
        self.read("`true` or `false`", |word| word.parse().ok())
    }

    fn text(&mut self) -> Result<Vec<u8>> {
        self.string_or_json()
    }

    fn named<T>(&mut self, what: &str, find: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.read(what, find)
    }
}

fn metadata(s: &mut Scanner) -> Result<MetadataProto> {
    let mut metadata = MetadataProto::default();
    s.fields(|s, key| {
        match key {
            "op_type" => metadata.op_type = s.string()?,
            "op_name" => metadata.op_name = s.string()?,
            "source_file" => metadata.source_file = s.string()?,
            "source_line" => metadata.source_line = s.number::<i64>()?.try_into().unwrap_or(0),
            "stack_frame_id" => metadata.stack_frame_id = s.number()?,
            _ => _ = s.skip_value()?,
        }
        Ok(())
    })?;
    Ok(metadata)
}

pub fn frontend_attributes(s: &mut Scanner) -> Result<Attributes> {
    let entries = s.list(BRACES, |s| {
        let key = if s.sees("\"") {
            s.string()?
        } else {
            s.name()?.to_owned()
        };
        s.expect("=")?;
        Ok(Attribute {
            key,
            value: String::from_utf8_lossy(&s.string_or_json()?).into_owned(),
        })
    })?;
    Ok(Attributes { entries })
}

fn slice(s: &mut Scanner) -> Result<SliceProto> {
    s.expect("[")?;
    let start = s.number()?;
    s.expect(":")?;
    let limit = s.number()?;
    let stride = if s.eat(":") { s.number()? } else { 1 };
    s.expect("]").map(|()| SliceProto {
        start,
        limit,
        stride,
    })
}

/// A word with an `x` between dimensions.
fn by_dimension<T>(
    s: &mut Scanner,
    what: &str,
    part: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>> {
    s.read(what, |word| word.split('x').map(part).collect())
}

fn padding(text: &str) -> Option<PadProto> {
    let mut parts = text.splitn(3, '_');
    let low = parts.next()?.parse().ok()?;
    let high = parts.next()?.parse().ok()?;
    Some(PadProto {
        low,
        high,
        interior: parts.next().unwrap_or("0").parse().ok()?,
    })
}

fn window(s: &mut Scanner) -> Result<Vec<WindowProto>> {
    let mut window = Vec::new();
    s.fields(|s, key| {
        let parts = by_dimension(s, "a value for each dimension", |part| match key {
            "pad" => padding(part).map(|pad| [pad.low, pad.high]),
            _ => part.parse().ok().map(|number: u64| [number as i64, 0]),
        })?;
        attributes::set_window_field(&mut window, key, &parts).map_err(|error| s.blame(error))
    })?;
    Ok(window)
}

fn dim_labels(s: &mut Scanner) -> Result<ConvolutionDims> {
    let start = s.clone();
    let text = s.run(|byte| byte.is_ascii_alphanumeric() || b"_->".contains(&byte));
    attributes::dim_labels(text).map_or_else(|| start.expected(attributes::LABELS), Ok)
}

/// As in `[2,4]<=[4,2]T(1,0)`.
fn iota_groups(s: &mut Scanner) -> Result<IotaGroups> {
    let [count, size] = s.list(BRACKETS, Scanner::number)?[..] else {
        return s.fail("replica groups have two dimensions");
    };
    s.expect("<=")?;
    let MeshIota { reshape, transpose } = counted(s)?;
    Ok(IotaGroups {
        count,
        size,
        reshape,
        transpose,
    })
}

/// As in `[4,2]T(1,0)`.
fn counted(s: &mut Scanner) -> Result<MeshIota> {
    let reshape = s.list(BRACKETS, Scanner::number)?;
    let transpose = if s.is_adjacent() && s.eat("T") {
        s.list(PARENTHESES, Scanner::number)?
    } else {
        Vec::new()
    };
    Ok(MeshIota { reshape, transpose })
}

/// What follows `mesh` in `mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'a','b':(2)2}`.
fn mesh_groups(s: &mut Scanner) -> Result<MeshGroups> {
    let axis_name = |s: &mut Scanner| {
        s.expect("'")?;
        let name = s.run(|byte| byte != b'\'').to_owned();
        s.expect("'").map(|()| name)
    };
    let axes = s.list(BRACKETS, |s| {
        let name = axis_name(s)?;
        s.expect("=")?;
        Ok(MeshAxis {
            name,
            size: s.number()?,
        })
    })?;
    let mut mesh = Mesh {
        axes,
        ..Mesh::default()
    };
    if s.eat(",") {
        s.expect("device_ids")?;
        s.expect("=")?;
        if s.sees("([") {
            s.expect("(")?;
            mesh.iota = Some(counted(s)?);
            s.expect(")")?;
        } else {
            mesh.device_ids = s.list(PARENTHESES, Scanner::number)?;
        }
    }
    let axes = s.list(BRACES, |s| {
        let name = axis_name(s)?;
        let Some(index) = mesh.axes.iter().position(|axis| axis.name == name) else {
            return s.fail(format!("the mesh has no axis '{name}'"));
        };
        let mut part = None;
        if s.eat(":") {
            s.expect("(")?;
            let before = s.number()?;
            s.expect(")")?;
            part = Some(SubAxis {
                before,
                size: s.number()?,
            });
        }
        Ok(AxisRef {
            index: index as u64,
            part,
        })
    })?;
    Ok(MeshGroups { mesh, axes })
}
