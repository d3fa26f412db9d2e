//! The words of a declaration: names, numbers, lists and `key=value` fields.

use std::borrow::Cow;

/// The error is the cause alone; the parser adds the place.
pub type Outcome<T> = Result<T, String>;

/// The letters outside double quotes, with their positions.
pub fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut quoted = false;
    let mut escaped = false;
    text.char_indices().filter(move |&(_, letter)| {
        let is_quote = letter == '"' && !escaped;
        escaped = quoted && !escaped && letter == '\\';
        quoted ^= is_quote;
        !quoted && !is_quote
    })
}

/// Splits at the first `separator` outside quotes and brackets.
fn split_outside(text: &str, separator: impl Fn(char) -> bool) -> Option<(&str, &str)> {
    let mut depth = 0usize;
    let (at, letter) = unquoted(text).find(|&(_, letter)| {
        let found = depth == 0 && separator(letter);
        depth = (depth + usize::from("([".contains(letter)))
            .saturating_sub(usize::from(")]".contains(letter)));
        found
    })?;
    Some((
        text[..at].trim_end(),
        text[at + letter.len_utf8()..].trim_start(),
    ))
}

pub fn split_at(text: &str, separator: char) -> Option<(&str, &str)> {
    split_outside(text, |letter| letter == separator)
}

/// The first word, and the rest.
pub fn first_word(text: &str) -> (&str, &str) {
    split_outside(text, char::is_whitespace).unwrap_or((text, ""))
}

/// A user's text, cut short and made safe for a message.
pub fn shown(text: &str) -> String {
    let escaped = |letter: char| {
        if letter.is_control() {
            letter.escape_debug().to_string()
        } else {
            letter.to_string()
        }
    };
    format!(
        "`{}`",
        text.chars().take(80).map(escaped).collect::<String>()
    )
}

fn is_bare(name: &str) -> bool {
    !name.is_empty()
        && name
            .chars()
            .all(|letter| letter.is_alphanumeric() || "_.-+:/@${}".contains(letter))
}

/// A name as it is written: bare, or as a JSON string.
pub fn quote(name: &str) -> Cow<'_, str> {
    if is_bare(name) {
        return name.into();
    }
    // Spelled out, because in a file this letter marks bytes that were not UTF-8.
    serde_json::Value::from(name)
        .to_string()
        .replace(char::REPLACEMENT_CHARACTER, "\\ufffd")
        .into()
}

pub fn name(text: &str) -> Outcome<String> {
    if is_bare(text) {
        return Ok(text.to_owned());
    }
    serde_json::from_str(text).map_err(|_| {
        format!(
            "expected a name, found {}; put unusual ones in \"quotes\"",
            shown(text)
        )
    })
}

pub fn number<T: TryFrom<i128>>(text: &str) -> Outcome<T> {
    opentrn_isa::parse_integer(text)
        .ok_or_else(|| format!("expected a whole number, found {}", shown(text)))?
        .try_into()
        .map_err(|_| format!("{} is out of range", shown(text)))
}

pub fn float(text: &str) -> Outcome<f32> {
    text.parse()
        .map_err(|_| format!("expected a number, found {}", shown(text)))
}

pub fn json<T: serde::de::DeserializeOwned>(text: &str) -> Outcome<T> {
    serde_json::from_str(text).map_err(|error| format!("its JSON cannot be read: {error}"))
}

/// Items between commas.
pub fn items<T>(text: &str, item: impl Fn(&str) -> Outcome<T>) -> Outcome<Vec<T>> {
    let mut items = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let first;
        (first, rest) = split_at(rest, ',').unwrap_or((rest, ""));
        items.push(item(first)?);
    }
    Ok(items)
}

/// `[item,item,...]`.
pub fn list<T>(text: &str, item: impl Fn(&str) -> Outcome<T>) -> Outcome<Vec<T>> {
    let inner = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    items(
        inner.ok_or_else(|| format!("expected a list in [brackets], found {}", shown(text)))?,
        item,
    )
}

/// What follows a keyword: plain words in order, and `key=value` fields in any order.
pub struct Arguments<'a> {
    /// Last first.
    words: Vec<&'a str>,
    fields: Vec<(&'a str, &'a str)>,
    /// The keys that were asked for, to list when one is left over.
    known: Vec<&'static str>,
}

impl<'a> Arguments<'a> {
    pub fn new(mut rest: &'a str) -> Arguments<'a> {
        let mut words = Vec::new();
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let word;
            (word, rest) = first_word(rest);
            match split_at(word, '=') {
                Some(field) => fields.push(field),
                None => words.push(word),
            }
        }
        words.reverse();
        Arguments {
            words,
            fields,
            known: Vec::new(),
        }
    }

    pub fn word(&mut self, what: &str) -> Outcome<&'a str> {
        self.words.pop().ok_or_else(|| format!("{what} is missing"))
    }

    /// A field that may be repeated.
    pub fn all<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Outcome<T>,
    ) -> Outcome<Vec<T>> {
        self.known.push(key);
        let values = self
            .fields
            .extract_if(.., |(given, _)| given.eq_ignore_ascii_case(key));
        values
            .map(|(_, value)| parse(value).map_err(|cause| format!("`{key}`: {cause}")))
            .collect()
    }

    pub fn optional<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        let mut values = self.all(key, parse)?;
        if values.len() > 1 {
            Err(format!("`{key}` is given twice"))
        } else {
            Ok(values.pop())
        }
    }

    pub fn required<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Outcome<T>,
    ) -> Outcome<T> {
        self.optional(key, parse)?
            .ok_or_else(|| format!("`{key}=` is missing"))
    }

    /// Refuses whatever was not asked for.
    pub fn finish(self) -> Outcome<()> {
        match (self.words.last(), self.fields.first()) {
            (Some(word), _) => Err(format!("{} is not expected here", shown(word))),
            (_, Some((key, _))) if self.known.is_empty() => {
                Err(format!("{} is not expected here", shown(key)))
            }
            (_, Some((key, _))) => Err(format!(
                "there is no field {}; there are {}",
                shown(key),
                self.known.join(", ")
            )),
            (None, None) => Ok(()),
        }
    }
}

/// Rewrites the first argument of each `var(...)` in an instruction, where `rename` gives another.
pub fn rename_variables<'a>(
    line: &'a str,
    rename: impl Fn(&str) -> Outcome<Option<String>>,
) -> Outcome<Cow<'a, str>> {
    const START: &str = "=var(";
    if !line.contains(START) {
        return Ok(line.into());
    }
    let mut renamed = String::new();
    let mut rest = line;
    while let Some(at) = rest.find(START) {
        renamed += &rest[..at + START.len()];
        rest = &rest[at + START.len()..];
        let Some((variable, after)) = split_at(rest, ',') else {
            break;
        };
        renamed += rename(variable.trim())?.as_deref().unwrap_or(variable);
        renamed.push(',');
        rest = after;
    }
    Ok((renamed + rest).into())
}
