//! The `key=value` attributes that follow an instruction's operands.

use super::scanner::{BRACES, BRACKETS, PARENTHESES, Scanner};
use crate::read::messages::*;
use crate::{Result, RngAlgorithm, RngDistribution};

/// Attributes that do not change what one device computes.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    "algorithm", "api_version", "async_execution_thread", "async_group_id", "constrain_layout", "control-predecessors",
    "convolution_kind", "cross_program_prefetch_index", "custom_call_schedule", "delta", "domain",
    "indices_are_sorted", "is_composite", "kind", "literal", "operand_layout_constraints", "operand_precision",
    "origin", "output_to_operand_aliasing", "parameter_replication", "result_accuracy", "schedule", "sharding",
    "statistics",
];

/// The attributes whose absence would otherwise read as 0 or empty.
pub fn required(opcode: &str) -> &'static [&'static str] {
    match opcode {
        "get-tuple-element" => &["index"],
        "iota" => &["iota_dimension"],
        "broadcast" | "reduce" | "reverse" => &["dimensions"],
        "convolution" => &["dim_labels"],
        "custom-call" => &["custom_call_target"],
        "gather" | "scatter" => &["index_vector_dim"],
        "reduce-precision" => &["exponent_bits", "mantissa_bits"],
        "topk" => &["k"],
        "while" => &["condition", "body"],
        "select-and-scatter" => &["select", "scatter"],
        "batch-norm-training" | "batch-norm-inference" | "batch-norm-grad" => {
            &["epsilon", "feature_index"]
        }
        _ => &[],
    }
}

/// Reads one attribute's value into `p`. Returns false, having skipped the value, if the key is
/// unknown.
pub fn read(s: &mut Scanner, key: &str, p: &mut InstructionProto) -> Result<bool> {
    let indexing = if p.opcode == "gather" {
        &mut p.gather
    } else {
        &mut p.scatter
    };
    match key {
        "metadata" => p.metadata = Some(metadata(s)?),
        "frontend_attributes" => p.frontend_attributes = Some(frontend_attributes(s)?),
        "dimensions" => p.dimensions = s.numbers()?,
        "iota_dimension" => p.dimensions = vec![s.number()?],
        "index" => p.tuple_index = s.number()?,
        "direction" => p.direction = s.word().to_ascii_uppercase(),
        "type" => {
            let known = |word: &str| {
                ["FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"]
                    .into_iter()
                    .find(|kind| kind.eq_ignore_ascii_case(word))
            };
            p.comparison_type = s.read("a comparison type", known)?.to_owned();
        }
        "exponent_bits" => p.exponent_bits = s.number()?,
        "mantissa_bits" => p.mantissa_bits = s.number()?,
        "slice" => p.slice = s.list(BRACES, slice)?,
        "padding" => {
            p.padding.dimensions = by_dimension(s, "padding such as `0_1x2_2_1`", padding)?
        }
        "dynamic_slice_sizes" => p.dynamic_slice_sizes = s.numbers()?,
        "offset_dims" | "update_window_dims" => {
            indexing.get_or_insert_default().window_dims = s.numbers()?
        }
        "collapsed_slice_dims" | "inserted_window_dims" => {
            indexing.get_or_insert_default().collapsed_dims = s.numbers()?
        }
        "start_index_map" | "scatter_dims_to_operand_dims" => {
            indexing.get_or_insert_default().index_map = s.numbers()?
        }
        "operand_batching_dims" | "input_batching_dims" => {
            indexing.get_or_insert_default().operand_batching_dims = s.numbers()?
        }
        "start_indices_batching_dims" | "scatter_indices_batching_dims" => {
            indexing.get_or_insert_default().indices_batching_dims = s.numbers()?;
        }
        "index_vector_dim" => indexing.get_or_insert_default().index_vector_dim = s.number()?,
        "slice_sizes" => p.slice_sizes = s.numbers()?,
        "channel_id" => p.channel = s.number()?,
        "is_host_transfer" => p.is_host_transfer = s.boolean()?,
        "use_global_device_ids" => p.global_ids = s.boolean()?,
        "unique_indices" => p.unique_indices = s.boolean()?,
        "lhs_batch_dims" => p.dot.get_or_insert_default().lhs_batch = s.numbers()?,
        "rhs_batch_dims" => p.dot.get_or_insert_default().rhs_batch = s.numbers()?,
        "lhs_contracting_dims" => p.dot.get_or_insert_default().lhs_contracting = s.numbers()?,
        "rhs_contracting_dims" => p.dot.get_or_insert_default().rhs_contracting = s.numbers()?,
        "window" => p.window.dimensions = window(s)?,
        "dim_labels" => p.convolution = Some(Box::new(dim_labels(s)?)),
        "feature_group_count" => p.feature_groups = Some(s.number()?),
        "batch_group_count" => p.batch_groups = Some(s.number()?),
        "is_stable" => p.is_stable = s.boolean()?,
        "k" => p.k = s.number()?,
        "largest" => p.largest = s.boolean()?,
        "epsilon" => p.epsilon = s.number()?,
        "feature_index" => p.feature_index = s.number()?,
        "lower" => {
            p.cholesky.lower = s.boolean()?;
            p.triangular_solve.lower = p.cholesky.lower;
        }
        "left_side" => p.triangular_solve.left_side = s.boolean()?,
        "unit_diagonal" => p.triangular_solve.unit_diagonal = s.boolean()?,
        "transpose_a" => {
            let number = |word| {
                ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
                    .iter()
                    .position(|name| *name == word)
            };
            p.triangular_solve.transpose_a =
                s.read("NO_TRANSPOSE, TRANSPOSE or ADJOINT", number)? as u32 + 1;
        }
        "distribution" => {
            p.distribution = s.read("a distribution", RngDistribution::from_name)? as u32 + 1
        }
        "algorithm" if p.opcode == "rng-bit-generator" => {
            p.rng_algorithm = s.read("an algorithm", RngAlgorithm::from_name)? as u32
        }
        "custom_call_target" => p.custom_call_target = s.string()?,
        "custom_call_has_side_effect" => p.has_side_effect = s.boolean()?,
        "backend_config" => p.backend_config = s.string_or_json()?,
        "replica_groups" if s.sees("[") => p.iota_groups = Some(Box::new(iota_groups(s)?)),
        "replica_groups" if s.eat_word("mesh") => p.mesh_groups = Some(Box::new(mesh_groups(s)?)),
        "replica_groups" | "source_target_pairs" => {
            p.replica_groups = s.list(BRACES, |s| Ok(ReplicaGroup { ids: s.numbers()? }))?;
        }
        _ => return s.skip_value().map(|_| IGNORED.contains(&key)),
    }
    Ok(true)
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
            "pad" => padding(part).map(|pad| (0, pad)),
            _ => part
                .parse()
                .ok()
                .map(|number| (number, PadProto::default())),
        })?;
        if window.is_empty() {
            window = vec![
                WindowProto {
                    stride: 1,
                    base_dilation: 1,
                    window_dilation: 1,
                    ..Default::default()
                };
                parts.len()
            ];
        }
        if parts.len() != window.len() {
            return s.fail(format!(
                "the window's `{key}` has {} dimensions, not {}",
                parts.len(),
                window.len()
            ));
        }
        for (dim, (number, pad)) in window.iter_mut().zip(parts) {
            match key {
                "size" => dim.size = number,
                "stride" => dim.stride = number,
                "pad" => (dim.pad_low, dim.pad_high) = (pad.low, pad.high),
                "lhs_dilate" => dim.base_dilation = number,
                "rhs_dilate" => dim.window_dilation = number,
                "rhs_reversal" => dim.reversed = number != 0,
                _ => return s.fail(format!("a window has no `{key}`")),
            }
        }
        Ok(())
    })?;
    Ok(window)
}

fn dim_labels(s: &mut Scanner) -> Result<ConvolutionDims> {
    fn positions(labels: &str, [first, second]: [char; 2]) -> Option<(u64, u64, Vec<u64>)> {
        let find = |label| labels.find(label).map(|position| position as u64);
        let spatial = ('0'..='9').map_while(find).collect::<Vec<_>>();
        (spatial.len() + 2 == labels.len()).then_some((find(first)?, find(second)?, spatial))
    }
    let start = s.clone();
    let text = s.run(|byte| byte.is_ascii_alphanumeric() || b"_->".contains(&byte));
    let read = || {
        let (operands, output) = text.split_once("->")?;
        let (input, kernel) = operands.split_once('_')?;
        let mut d = ConvolutionDims::default();
        (d.input_batch, d.input_feature, d.input_spatial) = positions(input, ['b', 'f'])?;
        (
            d.kernel_input_feature,
            d.kernel_output_feature,
            d.kernel_spatial,
        ) = positions(kernel, ['i', 'o'])?;
        (d.output_batch, d.output_feature, d.output_spatial) = positions(output, ['b', 'f'])?;
        Some(d)
    };
    read().map_or_else(|| start.expected("labels such as `bf01_oi01->bf01`"), Ok)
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
