//! A line for each tensor, for runs that save nothing.

use half::{bf16, f16};
use opentrn_num::fp8::Fp8;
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
    let value: f32 = match dtype {
        DType::F32 | DType::F32r => f32::from_bits(bits as u32),
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F8E3M4 => Fp8::E3M4.decode(bytes[0]),
        DType::F8E4M3 => Fp8::E4M3.decode(bytes[0]),
        DType::F8E4M3Fn => Fp8::E4M3Fn.decode(bytes[0]),
        DType::F8E5M2 => Fp8::E5M2.decode(bytes[0]),
        DType::F64 => return format!("{:?}", f64::from_bits(bits)),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            return ((bits << unused) as i64 >> unused).to_string();
        }
        _ if dtype.is_float() => return format!("{bits:#x}"),
        _ => return bits.to_string(),
    };
    format!("{value:?}")
}
