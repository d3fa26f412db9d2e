//! Which field of an instruction's message each of XLA's attribute names stands for. The text
//! parser and the builder share this, and differ only in where a value comes from.

use super::messages::*;
use crate::{Error, FftKind, Result, RngAlgorithm, RngDistribution};

/// Gives an attribute's value, in the form that its key calls for.
pub trait Source {
    fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T>;
    fn unsigned_list(&mut self) -> Result<Vec<u64>>;
    fn real(&mut self) -> Result<f32>;
    fn flag(&mut self) -> Result<bool>;
    fn text(&mut self) -> Result<Vec<u8>>;
    /// A word, as `find` understands it. An error says that `what` was expected.
    fn named<T>(&mut self, what: &str, find: impl FnOnce(&str) -> Option<T>) -> Result<T>;
}

/// The keys of the computation that a message lists first, and of the one that it lists second.
pub const FIRST_CALLEES: [&str; 5] = ["to_apply", "calls", "body", "select", "true_computation"];
pub const SECOND_CALLEES: [&str; 3] = ["condition", "scatter", "false_computation"];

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
        "fft" => &["fft_type", "fft_length"],
        "topk" => &["k"],
        "while" => &["condition", "body"],
        "select-and-scatter" => &["select", "scatter"],
        "batch-norm-training" | "batch-norm-inference" | "batch-norm-grad" => {
            &["epsilon", "feature_index"]
        }
        _ => &[],
    }
}

/// Sets an attribute that is one number, word or list of numbers. Returns false, having taken
/// nothing from `s`, for any other key.
pub fn set(s: &mut impl Source, key: &str, p: &mut InstructionProto) -> Result<bool> {
    let indexing = if p.opcode == "gather" {
        &mut p.gather
    } else {
        &mut p.scatter
    };
    match key {
        "dimensions" => p.dimensions = s.unsigned_list()?,
        "iota_dimension" => p.dimensions = vec![s.unsigned()?],
        "index" => p.tuple_index = s.unsigned()?,
        "direction" => {
            p.direction = s.named("a direction", |word| Some(word.to_ascii_uppercase()))?
        }
        "type" => {
            let known = |word: &str| {
                ["FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"]
                    .into_iter()
                    .find(|kind| kind.eq_ignore_ascii_case(word))
            };
            p.comparison_type = s.named("a comparison type", known)?.to_owned();
        }
        "exponent_bits" => p.exponent_bits = s.unsigned()?,
        "mantissa_bits" => p.mantissa_bits = s.unsigned()?,
        "dynamic_slice_sizes" => p.dynamic_slice_sizes = s.unsigned_list()?,
        "offset_dims" | "update_window_dims" => {
            indexing.get_or_insert_default().window_dims = s.unsigned_list()?
        }
        "collapsed_slice_dims" | "inserted_window_dims" => {
            indexing.get_or_insert_default().collapsed_dims = s.unsigned_list()?
        }
        "start_index_map" | "scatter_dims_to_operand_dims" => {
            indexing.get_or_insert_default().index_map = s.unsigned_list()?
        }
        "operand_batching_dims" | "input_batching_dims" => {
            indexing.get_or_insert_default().operand_batching_dims = s.unsigned_list()?
        }
        "start_indices_batching_dims" | "scatter_indices_batching_dims" => {
            indexing.get_or_insert_default().indices_batching_dims = s.unsigned_list()?;
        }
        "index_vector_dim" => indexing.get_or_insert_default().index_vector_dim = s.unsigned()?,
        "slice_sizes" => p.slice_sizes = s.unsigned_list()?,
        "channel_id" => p.channel = s.unsigned()?,
        "is_host_transfer" => p.is_host_transfer = s.flag()?,
        "use_global_device_ids" => p.global_ids = s.flag()?,
        "unique_indices" => p.unique_indices = s.flag()?,
        "lhs_batch_dims" => p.dot.get_or_insert_default().lhs_batch = s.unsigned_list()?,
        "rhs_batch_dims" => p.dot.get_or_insert_default().rhs_batch = s.unsigned_list()?,
        "lhs_contracting_dims" => {
            p.dot.get_or_insert_default().lhs_contracting = s.unsigned_list()?
        }
        "rhs_contracting_dims" => {
            p.dot.get_or_insert_default().rhs_contracting = s.unsigned_list()?
        }
        "feature_group_count" => p.feature_groups = Some(s.unsigned()?),
        "batch_group_count" => p.batch_groups = Some(s.unsigned()?),
        "fft_type" => p.fft_type = s.named("FFT, IFFT, RFFT or IRFFT", FftKind::from_name)? as u32,
        "fft_length" => p.fft_length = s.unsigned_list()?,
        "is_stable" => p.is_stable = s.flag()?,
        "k" => p.k = s.unsigned()?,
        "largest" => p.largest = s.flag()?,
        "epsilon" => p.epsilon = s.real()?,
        "feature_index" => p.feature_index = s.unsigned()?,
        "lower" => {
            p.cholesky.lower = s.flag()?;
            p.triangular_solve.lower = p.cholesky.lower;
        }
        "left_side" => p.triangular_solve.left_side = s.flag()?,
        "unit_diagonal" => p.triangular_solve.unit_diagonal = s.flag()?,
        "transpose_a" => {
            let number = |word: &str| {
                ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
                    .iter()
                    .position(|name| *name == word)
            };
            p.triangular_solve.transpose_a =
                s.named("NO_TRANSPOSE, TRANSPOSE or ADJOINT", number)? as u32 + 1;
        }
        "distribution" => {
            p.distribution = s.named("a distribution", RngDistribution::from_name)? as u32 + 1
        }
        "algorithm" if p.opcode == "rng-bit-generator" => {
            p.rng_algorithm = s.named("an algorithm", RngAlgorithm::from_name)? as u32
        }
        "custom_call_target" => {
            p.custom_call_target = String::from_utf8_lossy(&s.text()?).into_owned()
        }
        "custom_call_has_side_effect" => p.has_side_effect = s.flag()?,
        "backend_config" => p.backend_config = s.text()?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// `parts` has two numbers for each dimension, of which only `pad` uses the second.
pub fn set_window_field(
    window: &mut Vec<WindowProto>,
    key: &str,
    parts: &[[i64; 2]],
) -> Result<()> {
    if window.is_empty() {
        let plain = WindowProto {
            stride: 1,
            base_dilation: 1,
            window_dilation: 1,
            ..Default::default()
        };
        window.resize(parts.len(), plain);
    }
    if parts.len() != window.len() {
        return Err(Error::malformed(format!(
            "the window's `{key}` has {} dimensions, not {}",
            parts.len(),
            window.len()
        )));
    }
    for (dim, &[first, second]) in window.iter_mut().zip(parts) {
        match key {
            "size" => dim.size = first as u64,
            "stride" => dim.stride = first as u64,
            "pad" => [dim.pad_low, dim.pad_high] = [first, second],
            "lhs_dilate" => dim.base_dilation = first as u64,
            "rhs_dilate" => dim.window_dilation = first as u64,
            "rhs_reversal" => dim.reversed = first != 0,
            _ => return Err(Error::malformed(format!("a window has no `{key}`"))),
        }
    }
    Ok(())
}

/// What [`dim_labels`] takes.
pub const LABELS: &str = "labels such as `bf01_oi01->bf01`";

pub fn dim_labels(text: &str) -> Option<ConvolutionDims> {
    fn positions(labels: &str, [first, second]: [char; 2]) -> Option<(u64, u64, Vec<u64>)> {
        let find = |label| labels.find(label).map(|position| position as u64);
        let spatial = ('0'..='9').map_while(find).collect::<Vec<_>>();
        (spatial.len() + 2 == labels.len()).then_some((find(first)?, find(second)?, spatial))
    }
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
}
