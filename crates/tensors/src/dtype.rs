//! The codes that files give to element types.

use opentrn_num::{DType, TypeKind};

/// The first type with a code is what that code means.
const SAFETENSORS: [(DType, &str); 16] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "U8"),
    (DType::I8, "I8"),
    (DType::U16, "U16"),
    (DType::I16, "I16"),
    (DType::U32, "U32"),
    (DType::I32, "I32"),
    (DType::U64, "U64"),
    (DType::I64, "I64"),
    (DType::F16, "F16"),
    (DType::Bf16, "BF16"),
    (DType::F32, "F32"),
    (DType::F32r, "F32"),
    (DType::F64, "F64"),
    (DType::F8E4M3Fn, "F8_E4M3"),
    (DType::F8E5M2, "F8_E5M2"),
];

pub fn safetensors_code(dtype: DType) -> Option<&'static str> {
    let row = SAFETENSORS.iter().find(|row| row.0 == dtype)?;
    Some(row.1)
}

pub fn of_safetensors_code(code: &str) -> Option<DType> {
    let row = SAFETENSORS.iter().find(|row| row.1 == code)?;
    Some(row.0)
}

/// NumPy's kind letter; `V` (raw bytes) for the types that NumPy lacks.
pub fn numpy_kind(dtype: DType) -> char {
    match (dtype.kind(), dtype) {
        (TypeKind::Bool, _) => 'b',
        (TypeKind::Signed, _) if dtype.bits() >= 8 => 'i',
        (TypeKind::Unsigned, _) if dtype.bits() >= 8 => 'u',
        (_, DType::F16 | DType::F32 | DType::F32r | DType::F64) => 'f',
        _ => 'V',
    }
}
