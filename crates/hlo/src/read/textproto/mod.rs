//! An `HloModuleProto` in protobuf's text format, turned into its binary form.
//!
//! Fields that we do not read are skipped, as they are in the binary form, unless they look like a
//! misspelling.

mod schema;
mod tokens;

use prost::encoding::{WireType, encode_key, encode_varint};

use self::schema::{Field, Kind, MODULE};
use self::tokens::Tokens;
use crate::{Error, Result};

/// That of protobuf's own parsers.
const MAX_DEPTH: usize = 100;
/// XLA has shorter names that differ by one letter, such as `s4s` and `s8s`.
const SHORTEST_MISSPELLING: usize = 8;

/// Whether `text`, which may be only the start of a file, is in protobuf's text format and not
/// HLO's own.
pub fn is_textproto(text: &str) -> bool {
    let mut tokens = Tokens::new(text);
    loop {
        if tokens.word().is_empty() {
            return false;
        }
        if tokens.eat(b':') {
            return true;
        }
        if !(tokens.eat(b'{') || tokens.eat(b'<')) {
            return false;
        }
    }
}

pub fn to_binary(text: &str) -> Result<Vec<u8>> {
    let mut tokens = Tokens::new(text);
    let mut binary = Vec::new();
    match fields(&mut tokens, &MODULE, None, 0, &mut binary) {
        Ok(()) => Ok(binary),
        Err(cause) => Err(Error::malformed(format!(
            "line {} of the textproto: {cause}",
            tokens.line()
        ))),
    }
}

/// The error is the cause alone.
type Outcome<T> = std::result::Result<T, String>;

/// Reads up to the bracket `closing`, or else to the end of the text.
fn fields(
    tokens: &mut Tokens,
    known: &[Field],
    closing: Option<u8>,
    depth: usize,
    out: &mut Vec<u8>,
) -> Outcome<()> {
    if depth > MAX_DEPTH {
        return Err(format!(
            "messages nest deeper than the limit of {MAX_DEPTH}"
        ));
    }
    while !closing.map_or(tokens.peek().is_none(), |closing| tokens.eat(closing)) {
        let name = tokens.field_name()?;
        let field = known.iter().find(|field| field.0 == name);
        if field.is_none() && name.len() >= SHORTEST_MISSPELLING {
            let is_near = |known: &&Field| {
                known.0.len().abs_diff(name.len()) <= 1 && strsim::osa_distance(known.0, name) == 1
            };
            if let Some((meant, ..)) = known.iter().find(is_near) {
                return Err(format!(
                    "there is no field `{name}`; did you mean `{meant}`?"
                ));
            }
        }
        tokens.eat(b':');
        if !tokens.eat(b'[') {
            value(tokens, field, depth, out)?;
        } else if !tokens.eat(b']') {
            value(tokens, field, depth, out)?;
            while !tokens.eat(b']') {
                if !tokens.eat(b',') {
                    return Err(tokens.expected("`,` or `]`"));
                }
                value(tokens, field, depth, out)?;
            }
        }
        let _separated = tokens.eat(b',') || tokens.eat(b';');
    }
    Ok(())
}

/// Without a `field`, the value is skipped.
fn value(
    tokens: &mut Tokens,
    field: Option<&Field>,
    depth: usize,
    out: &mut Vec<u8>,
) -> Outcome<()> {
    let closing = [(b'{', b'}'), (b'<', b'>')]
        .into_iter()
        .find(|&(opening, _)| tokens.eat(opening))
        .map(|pair| pair.1);
    let Some((name, tag, kind)) = field else {
        return match closing {
            Some(_) => fields(tokens, &[], closing, depth + 1, out),
            None if tokens.is_at_string() => tokens.string().map(drop),
            None => tokens.scalar().map(drop),
        };
    };
    let mut delimited = |bytes: Vec<u8>| prost::encoding::bytes::encode(*tag, &bytes, out);
    match (kind, closing) {
        (Kind::Wrapper, Some(_)) => fields(tokens, &MODULE, closing, depth + 1, out),
        (Kind::Message(known), Some(_)) => {
            let mut inner = Vec::new();
            fields(tokens, known, closing, depth + 1, &mut inner).map(|()| delimited(inner))
        }
        (Kind::Wrapper | Kind::Message(_), None) => {
            Err(tokens.expected(&format!("`{{` after `{name}`")))
        }
        (_, Some(_)) => Err(format!("`{name}` takes a value, not a message")),
        (Kind::Text, None) => tokens.string().map(delimited),
        (_, None) => {
            let word = tokens.scalar()?;
            scalar(&word, *tag, kind, out).ok_or_else(|| format!("`{name}` cannot be {word:.40}"))
        }
    }
}

fn scalar(word: &str, tag: u32, kind: &Kind, out: &mut Vec<u8>) -> Option<()> {
    // `1.5f` is allowed, and `inf` must keep its last letter.
    let float = word
        .strip_suffix(['f', 'F'])
        .filter(|rest| !rest.ends_with(['n', 'N']))
        .unwrap_or(word);
    let number = match (kind, word) {
        (Kind::Float, _) => {
            return float
                .parse()
                .ok()
                .map(|value| prost::encoding::float::encode(tag, &value, out));
        }
        (Kind::Double, _) => {
            return float
                .parse()
                .ok()
                .map(|value| prost::encoding::double::encode(tag, &value, out));
        }
        (Kind::Boolean, "true" | "True" | "t" | "1") => 1,
        (Kind::Boolean, "false" | "False" | "f" | "0") => 0,
        (Kind::Integer, _) => integer(word)?,
        (Kind::Enumeration(names), _) => names
            .iter()
            .position(|name| name.eq_ignore_ascii_case(word))
            .map(|at| at as u64)
            .or_else(|| integer(word))?,
        _ => return None,
    };
    encode_key(tag, WireType::Varint, out);
    encode_varint(number, out);
    Some(())
}

/// Decimal, hexadecimal or octal. A negative one is given in two's complement.
fn integer(word: &str) -> Option<u64> {
    let digits = word.trim_start_matches('-');
    let magnitude = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
        [b'0', _, ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    match word.len() - digits.len() {
        0 => magnitude.ok(),
        1 => 0i64
            .checked_sub_unsigned(magnitude.ok()?)
            .map(i64::cast_unsigned),
        _ => None,
    }
}
