//! NumPy's `.npy` format, versions 1 to 3.

use std::io::{self, Write};

use bytes::Bytes;

use crate::dtype::numpy_kind;
use crate::strided::Transpose;
use crate::{DType, View};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
pub const MAX_DIMENSIONS: usize = 64;

/// What precedes the data of an `.npy` file.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    /// `None` for raw bytes, which is how NumPy saves bfloat16 and the fp8 types.
    pub dtype: Option<DType>,
    pub element_size: usize,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    pub fortran_order: bool,
    /// Where the data starts.
    pub length: usize,
    pub data_length: usize,
}

impl Header {
    /// Parses the start of a file. The error is the cause alone.
    pub fn parse(file: &[u8]) -> Result<Header, String> {
        let truncated = || "it is truncated inside its header".to_owned();
        let rest = file
            .strip_prefix(MAGIC)
            .ok_or("it does not start as an .npy file does")?;
        let (start, text_length) = match *rest {
            [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
            [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
            [version @ (0 | 4..), ..] => return Err(format!(".npy version {version} is unknown")),
            _ => return Err(truncated()),
        };
        let text =
            String::from_utf8_lossy(file.get(start..start + text_length).ok_or_else(truncated)?);
        let field = |key: &str| {
            let value = text
                .split_once(key)
                .and_then(|(_, rest)| rest.split_once(':'));
            value
                .map(|(_, rest)| rest.trim_start())
                .ok_or_else(|| format!("its header has no `{key}`"))
        };
        let descr = field("descr")?
            .strip_prefix(['\'', '"'])
            .and_then(|rest| rest.split(['\'', '"']).next());
        let descr = descr.ok_or("it holds records; save a plain array of numbers")?;
        let (dtype, element_size) = element_type(descr).ok_or_else(|| {
            format!(
                "its type {descr:?} is not an integer or a float; save a plain array of numbers"
            )
        })?;
        let shape = parse_shape(field("shape")?).ok_or("its header has a bad shape")?;
        let data_length = shape
            .iter()
            .try_fold(element_size, |bytes, &n| bytes.checked_mul(n));
        Ok(Header {
            dtype,
            element_size,
            data_length: data_length
                .ok_or_else(|| format!("its shape {shape:?} is absurdly large"))?,
            shape,
            big_endian: descr.starts_with('>'),
            fortran_order: field("fortran_order")?.starts_with("True"),
            length: start + text_length,
        })
    }

    /// The data of `file` in C order and little-endian; not copied if it is stored so.
    pub fn data(&self, file: &Bytes) -> Result<Bytes, String> {
        let needed = self.data_length;
        let present = file.len() - self.length;
        if present < needed {
            return Err(format!(
                "it is truncated: its shape needs {needed} bytes, and {present} are there"
            ));
        }
        let mut data = file.slice(self.length..self.length + needed);
        if self.fortran_order && self.shape.len() > 1 && !data.is_empty() {
            let shape = self.shape.iter().rev().copied().collect();
            data = Transpose {
                shape,
                permutation: (0..self.shape.len()).rev().collect(),
            }
            .apply(&data)
            .into();
        }
        if self.big_endian && self.element_size > 1 {
            let mut swapped = Vec::from(data);
            swapped
                .chunks_exact_mut(self.element_size)
                .for_each(<[u8]>::reverse);
            data = swapped.into();
        }
        Ok(data)
    }
}

fn element_type(descr: &str) -> Option<(Option<DType>, usize)> {
    let mut letters = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    let kind = letters.next()?;
    let size = letters.as_str().parse().ok()?;
    match (kind, size) {
        ('V', 1 | 2 | 4) => Some((None, size)),
        // How ml_dtypes describes float8_e5m2.
        ('f', 1) => Some((Some(DType::F8E5M2), 1)),
        _ => DType::all()
            .find(|&d| numpy_kind(d) == kind && d.size() == size)
            .map(|d| (Some(d), size)),
    }
}

fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let counts = text
        .strip_prefix('(')?
        .split_once(')')?
        .0
        .split(',')
        .map(str::trim)
        .filter(|n| !n.is_empty());
    let shape: Vec<usize> = counts
        .map(|n| n.trim_end_matches('L').parse().ok())
        .collect::<Option<_>>()?;
    (shape.len() <= MAX_DIMENSIONS).then_some(shape)
}

/// The bytes to write before little-endian data in C order.
pub fn header(dtype: DType, shape: &[usize]) -> Vec<u8> {
    let order = if dtype.size() == 1 || numpy_kind(dtype) == 'V' {
        '|'
    } else {
        '<'
    };
    let counts: String = shape.iter().map(|n| format!("{n},")).collect();
    let descr = format!("{order}{}{}", numpy_kind(dtype), dtype.size());
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({counts}), }}");
    let width = (10 + text.len() + 1).next_multiple_of(64) - 11;
    [
        MAGIC,
        &[1, 0],
        &(width as u16 + 1).to_le_bytes(),
        format!("{text:width$}\n").as_bytes(),
    ]
    .concat()
}

pub(crate) fn write(sink: &mut impl Write, tensor: &View) -> io::Result<()> {
    sink.write_all(&header(tensor.dtype, tensor.shape))?;
    sink.write_all(tensor.data)
}
