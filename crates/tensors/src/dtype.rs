//! Element types as files name them.

use std::fmt;

/// How one element type is spelled in each format.
struct Row {
    dtype: DType,
    size: usize,
    /// The name that we write, then others that mean the same.
    names: &'static [&'static str],
    safetensors: Option<&'static str>,
    /// NumPy's kind letter; `V` (raw bytes) for the types that NumPy lacks.
    numpy: char,
}

macro_rules! dtypes {
    ($($(#[$doc:meta])* $dtype:ident: $size:literal, $names:expr, $safetensors:expr, $numpy:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType { $($(#[$doc])* $dtype),* }

        const ROWS: &[Row] =
            &[$(Row { dtype: DType::$dtype, size: $size, names: &$names, safetensors: $safetensors, numpy: $numpy }),*];
    };
}

dtypes! {
    Bool: 1, ["bool"], Some("BOOL"), 'b';
    U8: 1, ["uint8"], Some("U8"), 'u';
    I8: 1, ["int8"], Some("I8"), 'i';
    U16: 2, ["uint16"], Some("U16"), 'u';
    I16: 2, ["int16"], Some("I16"), 'i';
    U32: 4, ["uint32"], Some("U32"), 'u';
    I32: 4, ["int32"], Some("I32"), 'i';
    U64: 8, ["uint64"], Some("U64"), 'u';
    I64: 8, ["int64"], Some("I64"), 'i';
    F16: 2, ["float16"], Some("F16"), 'f';
    Bf16: 2, ["bfloat16"], Some("BF16"), 'V';
    F32: 4, ["float32"], Some("F32"), 'f';
    /// Stored as `F32`; the tensor engine reads fewer of its mantissa bits.
    F32r: 4, ["float32r"], Some("F32"), 'f';
    F64: 8, ["float64"], Some("F64"), 'f';
    F8E3M4: 1, ["float8_e3m4", "float8e3"], None, 'V';
    /// Has infinities, and its largest value is 240.
    F8E4M3: 1, ["float8_e4m3", "float8e4"], None, 'V';
    /// Has no infinities, and its largest value is 448.
    F8E4M3Fn: 1, ["float8_e4m3fn"], Some("F8_E4M3"), 'V';
    F8E5M2: 1, ["float8_e5m2", "float8e5"], Some("F8_E5M2"), 'V';
    /// Four values packed in one element.
    F8E4M3FnX4: 4, ["float8_e4m3fn_x4"], None, 'V';
    /// Four values packed in one element.
    F8E5M2X4: 4, ["float8_e5m2_x4"], None, 'V';
    /// Four values packed in one element.
    F4E2M1FnX4: 2, ["float4_e2m1fn_x4"], None, 'V';
}

impl DType {
    fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }

    pub fn all() -> impl Iterator<Item = DType> {
        ROWS.iter().map(|row| row.dtype)
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.row().size
    }

    /// The name that NumPy, ml_dtypes and NEFF manifests use.
    pub fn name(self) -> &'static str {
        self.row().names[0]
    }

    pub fn from_name(name: &str) -> Option<DType> {
        ROWS.iter()
            .find(|row| row.names.contains(&name))
            .map(|row| row.dtype)
    }

    pub fn is_float(self) -> bool {
        matches!(self.row().numpy, 'f' | 'V')
    }

    /// Bytes in a tensor of this type, or `None` on overflow.
    pub fn bytes(self, shape: &[usize]) -> Option<usize> {
        shape
            .iter()
            .try_fold(self.size(), |bytes, &n| bytes.checked_mul(n))
    }

    pub(crate) fn safetensors_code(self) -> Option<&'static str> {
        self.row().safetensors
    }

    pub(crate) fn numpy_kind(self) -> char {
        self.row().numpy
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
