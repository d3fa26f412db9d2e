//! Text as editors and shells save it: UTF-8, or UTF-16 with its byte order mark.

use std::borrow::Cow;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::has_ending;

/// The text without its mark, and with LF for CRLF and CR. Bytes that are no text become U+FFFD,
/// which does no harm in a comment and which every parser refuses elsewhere.
pub fn decode(file: &[u8]) -> Cow<'_, str> {
    let text = UTF_8.decode(file).0;
    if !text.contains('\r') {
        return text;
    }
    text.replace("\r\n", "\n").replace('\r', "\n").into()
}

/// The start of a file, to tell its kind by. It reaches past a licence in comments. That of a
/// binary file ends with its first zero, since what is not text is slow to decode.
pub fn opening(file: &[u8]) -> Cow<'_, str> {
    let start = &file[..file.len().min(64 << 10)];
    match start.iter().position(|&byte| byte == 0) {
        Some(zero) if !is_utf16(file) => decode(&start[..=zero]),
        _ => decode(start),
    }
}

/// Whether a file is meant as a JSON object, so that JSON's parser should say what is wrong with it.
pub fn is_json(path: &Path, file: &[u8]) -> bool {
    let opening = opening(file);
    // The length that starts a safetensors file may read as a brace, but then zeros follow.
    (has_ending(path, ".json") || opening.trim_start().starts_with('{')) && !opening.contains('\0')
}

pub fn is_utf16(file: &[u8]) -> bool {
    Encoding::for_bom(file).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// For JSON inside a NEFF, which is always UTF-8, but which some editors start with a mark.
pub fn without_mark(file: &[u8]) -> &[u8] {
    match Encoding::for_bom(file) {
        Some((encoding, length)) if encoding == UTF_8 => &file[length..],
        _ => file,
    }
}
