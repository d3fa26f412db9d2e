//! Text as editors and shells save it: UTF-8, or UTF-16 with its byte order mark.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// The text without its mark. Bytes that are no text become U+FFFD, which does no harm in a comment
/// and which every parser refuses elsewhere.
pub fn decode(file: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(file).0
}

pub fn is_utf16(file: &[u8]) -> bool {
    Encoding::for_bom(file).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// For JSON, which is always UTF-8, but which some editors start with a mark.
pub fn without_mark(file: &[u8]) -> &[u8] {
    match Encoding::for_bom(file) {
        Some((encoding, length)) if encoding == UTF_8 => &file[length..],
        _ => file,
    }
}
