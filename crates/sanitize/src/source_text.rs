//! The Python lines that debug info points to.
//!
//! A NEFF names files and lines, and holds no text. A file is read as it is now, when a finding
//! needs it. The NEFF may be a stranger's, so only regular files that end in `.py` are opened.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

/// Far above any file that people write. `docs/limits.md` states it.
const MOST_FILE_BYTES: u64 = 16 << 20;
/// Twice the width that formatters keep to.
const MOST_LETTERS: usize = 240;

type Lines = Arc<[String]>;

static KEPT: Mutex<BTreeMap<String, Lines>> = Mutex::new(BTreeMap::new());

/// Gives this process the text of code that is in no file, such as a notebook's cell.
pub fn keep_source(file: &str, text: &str) {
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.insert(file.into(), lines_of(text.as_bytes()));
}

fn lines_of(file: &[u8]) -> Lines {
    let text = opentrn_tensors::text::decode(file);
    text.lines().map(|line| line.trim().to_owned()).collect()
}

fn read(file: &str) -> Option<Lines> {
    let kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(lines) = kept.get(file) {
        return Some(lines.clone());
    }
    drop(kept);
    let facts = file.ends_with(".py").then(|| std::fs::metadata(file))?;
    facts
        .ok()
        .filter(|facts| facts.is_file() && facts.len() <= MOST_FILE_BYTES)?;
    let bytes = std::fs::read(file).ok()?;
    Some(lines_of(&bytes))
}

/// Text that a terminal takes as nothing else.
pub(crate) fn printable(text: &str) -> String {
    let spaced = text.replace('\t', " ");
    spaced.replace(char::is_control, "\u{fffd}")
}

/// Reads each file once.
#[derive(Default)]
pub(crate) struct SourceText(Mutex<BTreeMap<String, Option<Lines>>>);

impl SourceText {
    /// Without its indentation.
    pub fn line(&self, file: &str, line: u32) -> Option<String> {
        let mut files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let lines = files.entry(file.into()).or_insert_with(|| read(file));
        let text = lines.as_ref()?.get((line as usize).checked_sub(1)?)?;
        let mut shown = printable(&String::from_iter(text.chars().take(MOST_LETTERS)));
        if text.chars().nth(MOST_LETTERS).is_some() {
            shown.push_str(" ...");
        }
        (!shown.is_empty()).then_some(shown)
    }
}

/// The one variable or attribute that a line of Python assigns to.
pub(crate) fn assigned_variable(line: &str) -> Option<&str> {
    let (target, value) = line.split_once('=')?;
    let (name, annotation) = target.split_once(':').unwrap_or((target, ""));
    let name = name.trim();
    let is_word = |text: &str| {
        text.chars()
            .all(|letter| letter.is_alphanumeric() || "_.".contains(letter))
    };
    let is_keyword = matches!(name, "" | "else" | "try" | "except" | "finally" | "lambda");
    if is_keyword || !is_word(name) || !is_word(annotation.trim()) || value.starts_with('=') {
        return None;
    }
    // A keyword argument on a line of its own is followed by a comma, or by its call's bracket.
    let mut depth = 0u32;
    for letter in value.chars().take_while(|&letter| letter != '#') {
        match letter {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.checked_sub(1)?,
            ',' | ';' if depth == 0 => return None,
            _ => {}
        }
    }
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::assigned_variable;

    #[test]
    fn only_an_assignment_to_one_name_names_a_tile() {
        let cases = [
            ("a = nl.load(x[0, :], dtype=t)  # b, c", Some("a")),
            ("self.sum: nl.NkiTensor = nl.zeros(", Some("self.sum")),
            ("größe=nl.add(a,", Some("größe")),
            ("a, b = nl.load(x), nl.load(y)", None),
            ("pair = nl.load(x), nl.load(y)", None),
            ("a[...] = nl.exp(b)", None),
            ("a += nl.exp(b)", None),
            ("a == nl.exp(b)", None),
            ("else: a = nl.exp(b)", None),
            ("data1=nl.load(x),", None),
            ("data2=nl.load(x))", None),
            ("nl.store(y, value=nl.exp(a))", None),
        ];
        for (line, name) in cases {
            assert_eq!(assigned_variable(line), name, "{line}");
        }
    }
}
