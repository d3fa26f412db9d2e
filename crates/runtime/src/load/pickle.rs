//! Python's pickle format, read as data. Nothing is imported or called: a call is only recorded as
//! one.
//!
//! These are the opcodes that PyTorch's own C++ pickler writes. A library would not do, since that
//! pickler puts binary data such as a NEFF into strings that should be UTF-8.

use std::collections::HashMap;

/// A module with 100,000 parameters takes about two million.
const MAX_STEPS: usize = 1 << 23;

/// A position in [`Pickle::values`]. Values may be shared, and may contain themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(usize);

impl ValueId {
    pub fn index(self) -> usize {
        self.0
    }
}

pub enum Value<'a> {
    Text(&'a [u8]),
    Integer(i64),
    /// A list or a tuple.
    Sequence(Vec<ValueId>),
    /// Keys and values in turn.
    Dictionary(Vec<ValueId>),
    /// The name of a class or function, without its module.
    Global(&'a [u8]),
    /// What calling `callee` would give, and the state that would then be set on it.
    Object {
        callee: ValueId,
        arguments: ValueId,
        state: Option<ValueId>,
    },
    /// A reference to data outside the pickle.
    Persistent(ValueId),
    /// A float, a boolean, `None` or a huge integer.
    Other,
}

pub struct Pickle<'a> {
    pub values: Vec<Value<'a>>,
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<ValueId>,
    marks: Vec<usize>,
    memo: HashMap<u64, ValueId>,
}

impl<'a> Pickle<'a> {
    /// Also gives the value that was pickled. The error is the cause alone.
    pub fn parse(file: &'a [u8]) -> Result<(Pickle<'a>, ValueId), String> {
        let mut reader = Reader {
            rest: file,
            ..Reader::default()
        };
        for _ in 0..MAX_STEPS {
            let at = file.len() - reader.rest.len();
            match reader.take(1).ok_or("its pickle is truncated")?[0] {
                b'.' => {
                    return Ok((
                        Pickle {
                            values: reader.values,
                        },
                        reader.stack.pop().ok_or("its pickle is empty")?,
                    ));
                }
                opcode => reader
                    .step(opcode)
                    .ok_or_else(|| format!("its pickle cannot be read at byte {at}"))?,
            }
        }
        Err(format!(
            "its pickle has more opcodes than the limit of {MAX_STEPS}"
        ))
    }

    pub fn text(&self, id: ValueId) -> Option<&'a [u8]> {
        if let Value::Text(text) = self.values[id.index()] {
            Some(text)
        } else {
            None
        }
    }

    pub fn count(&self, id: ValueId) -> Option<usize> {
        if let Value::Integer(number) = self.values[id.index()] {
            number.try_into().ok()
        } else {
            None
        }
    }

    pub fn sequence(&self, id: ValueId) -> Option<&[ValueId]> {
        if let Value::Sequence(items) = &self.values[id.index()] {
            Some(items)
        } else {
            None
        }
    }

    /// The attributes of an object, in order.
    pub fn attributes(&self, id: ValueId) -> impl Iterator<Item = (&'a [u8], ValueId)> {
        let items = match self.values[id.index()] {
            Value::Object {
                state: Some(state), ..
            } => match &self.values[state.index()] {
                Value::Dictionary(items) => &items[..],
                _ => &[],
            },
            _ => &[],
        };
        items
            .as_chunks()
            .0
            .iter()
            .filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<u64> {
        Some(
            self.take(bytes)?
                .iter()
                .rev()
                .fold(0, |number, &byte| number << 8 | u64::from(byte)),
        )
    }

    /// Data that follows its length.
    fn counted(&mut self, length_bytes: usize) -> Option<&'a [u8]> {
        let length = self.number(length_bytes)?;
        self.take(length.try_into().ok()?)
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        self.take(memchr::memchr(b'\n', self.rest)? + 1)?
            .strip_suffix(b"\n")
    }

    fn last(&mut self, count: usize) -> Option<Vec<ValueId>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn since_mark(&mut self) -> Option<Vec<ValueId>> {
        let mark = self.marks.pop()?;
        self.last(self.stack.len().checked_sub(mark)?)
    }

    fn top(&mut self) -> Option<&mut Value<'a>> {
        Some(&mut self.values[self.stack.last()?.index()])
    }

    fn extend_top(&mut self, more: Vec<ValueId>) -> Option<()> {
        if let Value::Sequence(items) | Value::Dictionary(items) = self.top()? {
            items.extend(more);
        }
        Some(())
    }

    fn remember(&mut self, key_bytes: usize) -> Option<()> {
        let key = self.number(key_bytes)?;
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, key_bytes: usize) -> Option<()> {
        let key = self.number(key_bytes)?;
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    /// `None` for an unknown opcode, or one whose operands are missing. The comments give Python's
    /// names.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let value = match opcode {
            // PROTO
            0x80 => return self.take(1).map(drop),
            // MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // BINPUT, LONG_BINPUT, BINGET, LONG_BINGET
            b'q' => return self.remember(1),
            b'r' => return self.remember(4),
            b'h' => return self.recall(1),
            b'j' => return self.recall(4),
            // APPEND, SETITEM, APPENDS and SETITEMS
            b'a' => return self.last(1).and_then(|items| self.extend_top(items)),
            b's' => return self.last(2).and_then(|items| self.extend_top(items)),
            b'e' | b'u' => return self.since_mark().and_then(|items| self.extend_top(items)),
            // BUILD
            b'b' => {
                let given = self.stack.pop()?;
                if let Value::Object { state, .. } = self.top()? {
                    *state = Some(given);
                }
                return Some(());
            }
            // BINUNICODE, BINUNICODE8
            b'X' => Value::Text(self.counted(4)?),
            0x8d => Value::Text(self.counted(8)?),
            // BININT1, BININT2, BININT, LONG1
            b'K' => Value::Integer(self.number(1)? as i64),
            b'M' => Value::Integer(self.number(2)? as i64),
            b'J' => Value::Integer((self.number(4)? as i32).into()),
            0x8a => self.counted(1)?.try_into().map_or(Value::Other, |bytes| {
                Value::Integer(i64::from_le_bytes(bytes))
            }),
            // NONE, NEWTRUE, NEWFALSE, BINFLOAT
            b'N' | 0x88 | 0x89 => Value::Other,
            b'G' => self.take(8).map(|_| Value::Other)?,
            // EMPTY_TUPLE and EMPTY_LIST, TUPLE1 to TUPLE3, TUPLE and LIST, EMPTY_DICT
            b')' | b']' => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.last(usize::from(opcode - 0x84))?),
            b't' | b'l' => Value::Sequence(self.since_mark()?),
            b'}' => Value::Dictionary(Vec::new()),
            // GLOBAL
            b'c' => Value::Global(self.line().and_then(|_module| self.line())?),
            // REDUCE, NEWOBJ
            b'R' | 0x81 => Value::Object {
                arguments: self.stack.pop()?,
                callee: self.stack.pop()?,
                state: None,
            },
            // BINPERSID
            b'Q' => Value::Persistent(self.stack.pop()?),
            _ => return None,
        };
        self.stack.push(ValueId(self.values.len()));
        self.values.push(value);
        Some(())
    }
}
