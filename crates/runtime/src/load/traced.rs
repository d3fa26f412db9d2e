//! The tensor in which our `torch_neuronx.trace` keeps a NEFF and its description.
//!
//! It has a line with the format's version, eight bytes of flags, the NEFF's length in eight more,
//! the NEFF, and the description as JSON. `python/opentrn/_torch/tracing/package.py` writes it.

use bytes::Bytes;
use serde_json::Value;

use super::compiled::{MetaNeff, MetaTensor};
use super::refusal;
use crate::{Error, Fault};

const NAME: &[u8] = b"opentrn-trace ";
const VERSION: &[u8] = b"1\n";
const FLAG_BYTES: usize = 8;

pub(super) fn read(package: &Bytes) -> Result<(Bytes, MetaNeff), Error> {
    let corrupted = || refusal("the module's attribute `model` is not what `trace` wrote");
    let rest = package.strip_prefix(NAME).ok_or_else(corrupted)?;
    let rest = rest.strip_prefix(VERSION).ok_or_else(|| {
        let message = "a module that a later opentrn traced is not supported; trace it again";
        Error::new(Fault::Unsupported, message)
    })?;
    let (neff, description) = parts(rest).ok_or_else(corrupted)?;
    Ok((package.slice_ref(neff), description))
}

fn parts(rest: &[u8]) -> Option<(&[u8], MetaNeff)> {
    let (length, rest) = rest.get(FLAG_BYTES..)?.split_first_chunk()?;
    let (neff, json) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let description: Value = serde_json::from_slice(json).ok()?;
    let input = |input: &Value| {
        Some(MetaTensor {
            name: input["name"].as_str()?.into(),
            checkpoint_key: input["key"].as_str()?.into(),
        })
    };
    let inputs = description["inputs"].as_array()?.iter().map(input);
    let inputs = inputs.collect::<Option<_>>()?;
    Some((neff, MetaNeff { inputs }))
}
