//! The safetensors format: a length, a JSON index, then the data.

use std::io::{self, Write};

use bytes::Bytes;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::dtype::{of_safetensors_code, safetensors_code};
use crate::{DType, Stored, View};

const METADATA: &str = "__metadata__";
/// The format's own limit.
const MAX_INDEX_BYTES: u64 = 100_000_000;

#[derive(Deserialize, Serialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

/// Reads the index as a list, because a map would hide a repeated name.
struct Index;

impl<'de> Visitor<'de> for Index {
    type Value = Vec<(String, Entry)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                map.next_value::<IgnoredAny>()?;
            } else {
                entries.push((name, map.next_value()?));
            }
        }
        Ok(entries)
    }
}

pub fn open(file: &Bytes) -> Result<Vec<Stored>, String> {
    let truncated = || "the file is truncated inside its safetensors header; save or copy it again";
    let length = u64::from_le_bytes(*file.first_chunk().ok_or_else(truncated)?);
    if length > MAX_INDEX_BYTES {
        return Err(format!(
            "its safetensors header of {length} bytes is past the limit of {MAX_INDEX_BYTES}"
        ));
    }
    let start = 8 + length as usize;
    let index = serde_json::Deserializer::from_slice(file.get(8..start).ok_or_else(truncated)?)
        .deserialize_map(Index);
    let index = index.map_err(|error| format!("its safetensors header cannot be read: {error}"))?;
    let data = file.slice(start..);
    let tensors = index.into_iter().map(
        |(
            name,
            Entry {
                dtype,
                shape,
                data_offsets: [start, end],
            },
        )| {
            let Some(dtype) = of_safetensors_code(&dtype) else {
                return Ok(Stored::refused(
                    name,
                    format!("it has the type {dtype:?}, which no program takes"),
                ));
            };
            if dtype
                .bytes(&shape)
                .is_none_or(|bytes| end.checked_sub(start) != Some(bytes))
            {
                return Err(format!(
                    "tensor {name:?} is {dtype}{shape:?}, which does not fit bytes {start} to {end}"
                ));
            }
            if end > data.len() {
                return Err(format!(
                    "the file is truncated before the end of tensor {name:?}; save or copy it again"
                ));
            }
            Ok(Stored::plain(name, dtype, shape, data.slice(start..end)))
        },
    );
    tensors.collect()
}

/// The code of a tensor's type, if the format can hold the tensor.
pub fn code(name: &str, dtype: DType) -> Result<&'static str, String> {
    let code = safetensors_code(dtype).filter(|_| name != METADATA);
    code.ok_or_else(|| {
        format!("safetensors cannot hold the {dtype} tensor {name:?}; use .npz or a folder")
    })
}

pub fn write(sink: &mut impl Write, tensors: &[View]) -> io::Result<()> {
    // Widest first, so that every tensor is aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.size()));
    let mut index = std::collections::BTreeMap::new();
    let mut start = 0;
    for View {
        name,
        dtype,
        shape,
        data,
    } in &tensors
    {
        let dtype = code(name, *dtype).map_err(io::Error::other)?.to_owned();
        index.insert(
            name,
            Entry {
                dtype,
                shape: shape.to_vec(),
                data_offsets: [start, start + data.len()],
            },
        );
        start += data.len();
    }
    let mut index = serde_json::to_vec(&index)?;
    index.resize(index.len().next_multiple_of(8), b' ');
    sink.write_all(&(index.len() as u64).to_le_bytes())?;
    sink.write_all(&index)?;
    tensors
        .iter()
        .try_for_each(|tensor| sink.write_all(tensor.data))
}
