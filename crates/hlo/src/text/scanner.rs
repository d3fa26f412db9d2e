//! The words, numbers, strings and punctuation of HLO text.

use std::str::FromStr;

use crate::{Error, Result};

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a str,
    /// Always at a token or the end, on a character boundary.
    position: usize,
    /// Where the last token ended.
    previous_end: usize,
    /// A position, and the line that it is on.
    counted: (usize, u32),
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut scanner = Self {
            text,
            position: 0,
            previous_end: 0,
            counted: (0, 1),
        };
        scanner.advance(0);
        scanner
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    /// Moves past a token, then past spaces and comments.
    fn advance(&mut self, length: usize) -> &'a str {
        let token = &self.rest()[..length];
        self.position += length;
        self.previous_end = self.position;
        loop {
            self.position += match &self.text.as_bytes()[self.position..] {
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                [b'/', b'/', rest @ ..] => self.rest().find('\n').unwrap_or(rest.len() + 2),
                [b'/', b'*', rest @ ..] => self.rest()[2..]
                    .find("*/")
                    .map_or(rest.len() + 2, |end| end + 4),
                _ => return token,
            };
        }
    }

    /// Whether no space comes between the last token and the next.
    pub fn is_adjacent(&self) -> bool {
        self.previous_end == self.position
    }

    pub fn line(&mut self) -> u32 {
        let passed = self.text[self.counted.0..self.position]
            .bytes()
            .filter(|&byte| byte == b'\n')
            .count();
        self.counted = (self.position, self.counted.1 + passed as u32);
        self.counted.1
    }

    /// Shows the text around the next token.
    pub fn blame(&self, error: Error) -> Error {
        const REACH: usize = 100;
        let start = self.text[..self.position]
            .rfind('\n')
            .map_or(0, |end| end + 1);
        let start = self
            .text
            .ceil_char_boundary(start.max(self.position.saturating_sub(REACH)));
        let end = self.text.floor_char_boundary(self.position + REACH);
        let excerpt = self.text[start..end]
            .lines()
            .next()
            .unwrap_or_default()
            .trim();
        let excerpt = if excerpt.is_empty() {
            "the end of the text"
        } else {
            excerpt
        };
        error.at_text(
            excerpt.replace(char::is_control, " "),
            self.clone().line(),
            None,
        )
    }

    pub fn fail<T>(&self, message: impl Into<String>) -> Result<T> {
        Err(self.blame(Error::malformed(message)))
    }

    pub fn expected<T>(&self, what: &str) -> Result<T> {
        let word = self.clone().word();
        match self.rest().chars().next() {
            None => self.fail(format!("expected {what}, but the text ends")),
            Some(other) if word.is_empty() => {
                self.fail(format!("expected {what}, found {other:?}"))
            }
            Some(_) => self.fail(format!("expected {what}, found `{word:.40}`")),
        }
    }

    pub fn sees(&self, token: &str) -> bool {
        self.rest().starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.sees(token) && !self.advance(token.len()).is_empty()
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) {
            Ok(())
        } else {
            self.expected(&format!("`{token}`"))
        }
    }

    /// The longest run of ASCII bytes that `belongs` accepts; may be empty.
    pub fn run(&mut self, belongs: impl Fn(u8) -> bool) -> &'a str {
        self.advance(
            self.rest()
                .bytes()
                .take_while(|&byte| byte.is_ascii() && belongs(byte))
                .count(),
        )
    }

    /// A name, keyword or number; may be empty.
    pub fn word(&mut self) -> &'a str {
        self.run(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'-' | b'+'))
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        self.sees(word) && self.clone().word() == word && self.eat(word)
    }

    pub fn name(&mut self) -> Result<&'a str> {
        self.eat("%");
        match self.word() {
            "" => self.expected("a name"),
            name => Ok(name),
        }
    }

    /// The next word, as `read` understands it.
    pub fn read<T>(&mut self, what: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let before = self.clone();
        read(self.word()).map_or_else(|| before.expected(what), Ok)
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T> {
        self.read("a number in range", |word| word.parse().ok())
    }

    /// Items between brackets, with commas between them.
    pub fn list<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(",") {
                return self.expected(&format!("`,` or `{close}`"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn numbers(&mut self) -> Result<Vec<u64>> {
        self.list(BRACES, Self::number)
    }

    /// A quoted string, with C's escapes.
    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        let Some(mut rest) = self.rest().as_bytes().strip_prefix(b"\"") else {
            return self.expected("a string");
        };
        let mut value = Vec::new();
        let digits = |text: &[u8], radix, most| {
            let digits = text
                .iter()
                .take(most)
                .map_while(|&byte| char::from(byte).to_digit(radix));
            digits.fold((0, 0), |(value, count): (u8, usize), digit| {
                ((u32::from(value) * radix + digit) as u8, count + 1)
            })
        };
        loop {
            let (byte, length) = match rest {
                [] => return self.fail("this string has no closing quote"),
                [b'"', ..] => break,
                [b'\\', b'0'..=b'7', ..] => {
                    let (byte, count) = digits(&rest[1..], 8, 3);
                    (byte, count + 1)
                }
                [b'\\', b'x', ..] => {
                    let (byte, count) = digits(&rest[2..], 16, 2);
                    (byte, count + 2)
                }
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b'r', ..] => (b'\r', 2),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', other, ..] => (*other, 2),
                [other, ..] => (*other, 1),
            };
            value.push(byte);
            rest = &rest[length..];
        }
        self.advance(self.rest().len() - rest.len() + 1);
        Ok(value)
    }

    pub fn string(&mut self) -> Result<String> {
        self.bytes()
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Passes over a value of any form, and returns its text.
    pub fn skip_value(&mut self) -> Result<&'a str> {
        let start = self.clone();
        let mut depth = 0usize;
        loop {
            match self.rest().chars().next() {
                None if depth > 0 => return start.fail("this bracket is never closed"),
                Some('{' | '(' | '[') => depth += self.advance(1).len(),
                Some('}' | ')' | ']') if depth > 0 => depth -= self.advance(1).len(),
                Some(',') if depth > 0 => _ = self.advance(1),
                None | Some('}' | ')' | ']' | ',') => break,
                Some('"') => _ = self.bytes()?,
                Some(other) => _ = self.advance(other.len_utf8()),
            }
            if depth == 0 && !self.is_adjacent() {
                break;
            }
        }
        if self.position == start.position {
            self.expected("a value")
        } else {
            Ok(&self.text[start.position..self.previous_end])
        }
    }

    /// A string, or JSON without quotes around it.
    pub fn string_or_json(&mut self) -> Result<Vec<u8>> {
        if self.sees("\"") {
            self.bytes()
        } else {
            self.skip_value().map(Vec::from)
        }
    }

    /// `{key=value key=value}`, where `field` reads each value.
    pub fn fields(
        &mut self,
        mut field: impl FnMut(&mut Self, &'a str) -> Result<()>,
    ) -> Result<()> {
        self.expect("{")?;
        while !self.eat("}") {
            let key = self.name()?;
            self.expect("=")?;
            field(self, key)?;
            self.eat(",");
        }
        Ok(())
    }
}

pub const BRACES: [&str; 2] = ["{", "}"];
pub const BRACKETS: [&str; 2] = ["[", "]"];
pub const PARENTHESES: [&str; 2] = ["(", ")"];
