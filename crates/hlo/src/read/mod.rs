//! From a file's bytes to a verified module.

pub(crate) mod attributes;
mod composite;
mod frames;
mod groups;
pub(crate) mod messages;
mod module;
pub(crate) mod op;
mod textproto;
pub(crate) mod value;

use prost::Message;

pub(crate) use self::module::TextNote;
pub use self::textproto::is_textproto;
use crate::{Error, Module, Result, limits, text, verify};

/// Reads an `HloModuleProto` (bare, or inside an `HloProto` or `HloSnapshot`) or HLO text, and
/// verifies it.
pub fn read(bytes: &[u8]) -> Result<Module> {
    if bytes.len() > limits::FILE_BYTES {
        return Err(Error::unsupported(
            "an HLO file of more than 2 GiB; pass large constants as parameters",
        ));
    }
    if bytes.starts_with(b"ML\xefR") {
        return Err(text::mlir_error());
    }
    // A proto starts with a control character, though never with the escape of a terminal's colour
    // code. Text may have a stray one, whose line its own parser can name.
    let opening = opentrn_tensors::text::opening(bytes);
    let starts_as_text = opening.starts_with(|first| matches!(first, '!'..='~' | '\x1b'));
    if starts_as_text || is_text(opening.as_bytes()) {
        parse(&opentrn_tensors::text::decode(bytes))
    } else {
        decode(unwrapped(unwrapped(bytes)))
    }
}

fn decode(binary: &[u8]) -> Result<Module> {
    let proto = messages::ModuleProto::decode(binary).map_err(|error| {
        Error::malformed(format!(
            "neither HLO text nor a whole HloModuleProto ({error})"
        ))
    })?;
    verified(module::build(proto, &[])?)
}

/// Reads HLO text or a textproto, and verifies it.
pub fn parse(text: &str) -> Result<Module> {
    if is_textproto(text) {
        return decode(&textproto::to_binary(text)?);
    }
    let (proto, notes) = text::parse(text)?;
    verified(module::build(proto, &notes)?)
}

fn verified(module: Module) -> Result<Module> {
    verify(&module).map(|()| module)
}

/// A proto's tags and lengths are control characters, which text lacks.
fn is_text(bytes: &[u8]) -> bool {
    bytes
        .iter()
        .take(4096)
        .all(|byte| *byte >= b' ' || byte.is_ascii_whitespace())
}

/// Field 1 is a name in a module, but the wrapped message in both wrappers.
fn unwrapped(bytes: &[u8]) -> &[u8] {
    let [0x0a, rest @ ..] = bytes else {
        return bytes;
    };
    let mut rest = rest;
    let first = prost::decode_length_delimiter(&mut rest)
        .ok()
        .and_then(|length| rest.get(..length));
    first.filter(|field| !is_text(field)).unwrap_or(bytes)
}
