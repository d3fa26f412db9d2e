//! A line for each tensor, for runs that save nothing.

use opentrn_runtime::{DType, Tensors};

const SHOWN: usize = 6;

pub fn preview(tensors: &Tensors) -> String {
    let lines = tensors.iter().map(|(spec, data)| {
        let elements = data.chunks_exact(spec.dtype.size());
        let more = if elements.len() > SHOWN { ", ..." } else { "" };
        let values: Vec<_> = elements
            .take(SHOWN)
            .map(|bytes| element(spec.dtype, bytes))
            .collect();
        format!(
            "{} {}{:?} = {}{more}\n",
            spec.name,
            spec.dtype,
            spec.shape,
            values.join(", ")
        )
    });
    lines.collect()
}

fn element(dtype: DType, bytes: &[u8]) -> String {
    let bits = bytes
        .iter()
        .rev()
        .fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let unused = 64 - 8 * bytes.len();
    match dtype.decode(bits) {
        None => format!("{bits:#x}"),
        Some(value) if dtype == DType::F64 => format!("{value:?}"),
        Some(value) if dtype.is_float() => format!("{:?}", value as f32),
        Some(_) if dtype.is_signed_integer() => ((bits << unused) as i64 >> unused).to_string(),
        Some(_) => bits.to_string(),
    }
}
