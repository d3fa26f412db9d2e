//! One instruction as one line: a mnemonic, then `field=value` for each field that is not zero.

use std::fmt;

use crate::codec::Header;
use crate::declare::Layout;
use crate::{Instruction, OPCODES, Op, SLOT_BYTES, Slot, decode_stream};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.op.opcode().name)?;
        self.op.print(f)?;
        self.header().print(f)
    }
}

/// A line for each whole slot. A slot that does not decode becomes `raw` and its bytes, so none is
/// lost.
pub fn disassemble(stream: &[u8]) -> impl Iterator<Item = String> {
    decode_stream(stream)
        .zip(stream.chunks_exact(SLOT_BYTES))
        .map(|(decoded, slot)| match decoded {
            Ok(instruction) => instruction.to_string(),
            Err(error) => format!("raw {} # {error}", hex::encode(slot)),
        })
}

/// Assembles one line, which may end in a `#` comment.
pub fn assemble_line(line: &str) -> Result<Slot, ParseError> {
    let mut words = words(line.split('#').next().unwrap_or_default());
    let mnemonic = words.next().unwrap_or_default().to_ascii_lowercase();
    if mnemonic == "raw" {
        return raw_slot(&words.collect::<String>()).ok_or_else(|| {
            ParseError(format!("`raw` takes {} hexadecimal digits", 2 * SLOT_BYTES))
        });
    }
    let Some(row) = OPCODES.iter().position(|opcode| opcode.name == mnemonic) else {
        let hint = nearest(&mnemonic, OPCODES.iter().map(|opcode| opcode.name));
        return Err(ParseError(format!(
            "unknown instruction `{}`{hint}",
            shown(&mnemonic)
        )));
    };
    let mut op = Op::DEFAULTS[row]();
    let mut header = Header::default();
    let mut seen = Vec::new();
    for word in words {
        let (field, value) = word
            .split_once('=')
            .ok_or_else(|| ParseError(format!("expected field=value, found `{}`", shown(word))))?;
        let field = field.to_ascii_lowercase();
        let outcome = op
            .set(&field, value)
            .or_else(|| header.set(&field, value).filter(|_| !op.is_extension()));
        let Some(outcome) = outcome else {
            let fields = [
                OPCODES[row].fields,
                if op.is_extension() {
                    &[]
                } else {
                    &["wait", "update"]
                },
            ]
            .concat();
            return Err(ParseError(format!(
                "`{mnemonic}` has no `{}`; it has {}",
                shown(&field),
                fields.join(", ")
            )));
        };
        outcome.map_err(|reason| ParseError(format!("`{}`: {reason}", shown(word))))?;
        if seen.contains(&field) {
            return Err(ParseError(format!("`{field}` is given twice")));
        }
        seen.push(field);
    }
    let instruction = Instruction {
        op,
        wait: header.wait,
        update: header.update,
        debug: header.debug,
    };
    let slot = instruction.encode();
    let previous = if matches!(op, Op::CollectiveExtension(_)) {
        0xd9
    } else {
        0
    };
    match Instruction::decode(&slot, previous) {
        Ok(again) if again == instruction => Ok(slot),
        Ok(again) if again.op == op => Err(ParseError(
            "`wait` and `update` share one value; move one of them to a `semaphores` instruction"
                .to_string(),
        )),
        Ok(again) => Err(ParseError(format!(
            "a value does not fit its field: this would encode `{again}`"
        ))),
        Err(error) => Err(ParseError(format!(
            "a value does not fit its field: {error}"
        ))),
    }
}

/// Splits at white space outside brackets.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0usize;
    let separates = move |c: char| {
        match c {
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && c.is_whitespace()
    };
    text.split(separates).filter(|word| !word.is_empty())
}

/// `[item,item,...]`, as each text form writes a list.
pub fn bracketed(items: impl IntoIterator<Item: ToString>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    format!("[{}]", items.join(","))
}

fn raw_slot(digits: &str) -> Option<Slot> {
    hex::decode(digits).ok()?.try_into().ok()
}

fn shown(text: &str) -> String {
    text.chars().take(80).flat_map(char::escape_debug).collect()
}

fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let word = shown(word);
    let best = known
        .map(|name| (strsim::damerau_levenshtein(&word, name), name))
        .min();
    best.filter(|(distance, _)| *distance <= 3)
        .map_or_else(String::new, |(_, name)| format!("; did you mean `{name}`?"))
}
