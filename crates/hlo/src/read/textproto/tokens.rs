//! The words, strings and punctuation of protobuf's text format.

use std::borrow::Cow;

use super::Outcome;

pub struct Tokens<'a> {
    text: &'a str,
    /// Always at the start of a token, or at the end.
    at: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Tokens { text, at: 0 };
        tokens.advance(0);
        tokens
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn count_while(&self, holds: impl Fn(u8) -> bool) -> usize {
        self.rest().iter().take_while(|&&byte| holds(byte)).count()
    }

    /// Moves past `count` bytes, and then past space and comments.
    fn advance(&mut self, count: usize) {
        self.at += count;
        loop {
            self.at += self.count_while(|byte| byte.is_ascii_whitespace());
            if self.peek() != Some(b'#') {
                return;
            }
            self.at += self.count_while(|byte| byte != b'\n');
        }
    }

    /// Counted from 1.
    pub fn line(&self) -> usize {
        let before = &self.text[..self.text.floor_char_boundary(self.at)];
        1 + before.matches('\n').count()
    }

    pub fn peek(&self) -> Option<u8> {
        self.rest().first().copied()
    }

    pub fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        if is_next {
            self.advance(1);
        }
        is_next
    }

    pub fn expected(&self, what: &str) -> String {
        match self.text[self.at..].chars().next() {
            Some(found) => format!("expected {what}, not {found:?}"),
            None => format!("expected {what}, but the file ends; it is truncated"),
        }
    }

    /// A name or a number. Empty if something else is next.
    pub fn word(&mut self) -> &'a str {
        let length =
            self.count_while(|byte| byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte));
        let word = &self.text[self.at..self.at + length];
        self.advance(length);
        word
    }

    /// An extension or the type in an `Any` is named in brackets.
    pub fn field_name(&mut self) -> Outcome<&'a str> {
        if self.peek() == Some(b'[') {
            let start = self.at;
            self.at += self.count_while(|byte| byte != b']');
            let name = &self.text[start..self.at];
            return if self.eat(b']') {
                Ok(name)
            } else {
                Err(self.expected("`]`"))
            };
        }
        Some(self.word())
            .filter(|word| !word.is_empty())
            .ok_or_else(|| self.expected("the name of a field"))
    }

    /// A number, or the name of a value. Its sign may stand apart.
    pub fn scalar(&mut self) -> Outcome<Cow<'a, str>> {
        match self.word() {
            "" => Err(self.expected("a value")),
            "-" => Ok(format!("-{}", self.word()).into()),
            word => Ok(word.into()),
        }
    }

    pub fn is_at_string(&self) -> bool {
        matches!(self.peek(), Some(b'"' | b'\''))
    }

    /// Strings that follow one another are one.
    pub fn string(&mut self) -> Outcome<Vec<u8>> {
        if !self.is_at_string() {
            return Err(self.expected("a string in quotes"));
        }
        let mut bytes = Vec::new();
        while self.is_at_string() {
            let quote = self.rest()[0];
            self.at += 1;
            loop {
                let plain = self.count_while(|byte| ![quote, b'\\', b'\n'].contains(&byte));
                bytes.extend_from_slice(&self.rest()[..plain]);
                self.at += plain;
                match self.peek() {
                    Some(b'\\') => self.escape(&mut bytes).ok_or("a string has a bad escape")?,
                    _ if self.eat(quote) => break,
                    _ => return Err(self.expected("the end of a string")),
                }
            }
        }
        Ok(bytes)
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        let letter = *self.rest().get(1)?;
        self.at += if letter.is_ascii_digit() { 1 } else { 2 };
        let byte = match letter {
            b'0'..=b'7' => self.digits(8, 3)?.try_into().ok()?,
            b'x' | b'X' => self.digits(16, 2)? as u8,
            b'u' | b'U' => {
                let letter = char::from_u32(self.digits(16, if letter == b'u' { 4 } else { 8 })?)?;
                bytes.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
                return Some(());
            }
            _ => {
                b"\x07\x08\x0c\n\r\t\x0b\\'\"?"
                    [b"abfnrtv\\'\"?".iter().position(|&known| known == letter)?]
            }
        };
        bytes.push(byte);
        Some(())
    }

    fn digits(&mut self, radix: u32, most: usize) -> Option<u32> {
        let count = self
            .rest()
            .iter()
            .take(most)
            .take_while(|&&byte| char::from(byte).is_digit(radix))
            .count();
        self.at += count;
        u32::from_str_radix(&self.text[self.at - count..self.at], radix).ok()
    }
}
