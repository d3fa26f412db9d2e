//! Which shared bytes a call touched, and where its cores raced.
//!
//! Nothing orders the cores within a call. So two of them race exactly if they touch one byte and
//! one of them writes it, in whatever order they ran here.

use rustc_hash::FxHashMap;

/// A guess.
const PAGE_BYTES: usize = 256;
/// Further races of one call are seldom news. The number is a guess.
const MAX_RACES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    pub core: u8,
    pub pc: u32,
    pub write: bool,
}

/// Bytes of one of the caller's memories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub memory: usize,
    pub start: usize,
    pub bytes: usize,
}

/// The first conflict between two instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Race {
    pub extent: Extent,
    pub touches: [Touch; 2],
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// What was read before the call had written it.
    pub reads: Vec<Extent>,
    pub writes: Vec<Extent>,
    pub races: Vec<Race>,
}

/// A core's number plus one, or 0 for none, and its instruction's address.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed)]
struct Mark(u8, u32);

#[derive(Clone, Copy, Default)]
struct Byte {
    writer: Mark,
    /// Two cores are enough: one of them differs from any writer.
    readers: [Mark; 2],
    read_first: bool,
}

#[derive(Default)]
pub(crate) struct Shadow {
    pages: FxHashMap<(usize, usize), Box<[Byte; PAGE_BYTES]>>,
    races: Vec<Race>,
}

impl Shadow {
    pub fn note(&mut self, memory: usize, start: usize, bytes: usize, touch: Touch) {
        let mark = Mark(touch.core + 1, touch.pc);
        let mut conflict = None;
        let other = |Mark(core, pc), write| {
            (core != 0 && core != mark.0).then(|| Touch {
                core: core - 1,
                pc,
                write,
            })
        };
        let mut position = start;
        while position < start + bytes {
            let page = self.pages.entry((memory, position / PAGE_BYTES));
            let page = page.or_insert_with(|| Box::new([Byte::default(); PAGE_BYTES]));
            for byte in page[position % PAGE_BYTES..]
                .iter_mut()
                .take(start + bytes - position)
            {
                conflict = conflict.or(other(byte.writer, true));
                if touch.write {
                    conflict =
                        conflict.or(byte.readers.iter().find_map(|&reader| other(reader, false)));
                    byte.writer = mark;
                } else {
                    byte.read_first |= byte.writer.0 == 0;
                    byte.readers[usize::from(other(byte.readers[0], false).is_some())] = mark;
                }
                position += 1;
            }
        }
        if let Some(earlier) = conflict.filter(|_| self.races.len() < MAX_RACES) {
            let known = |race: &Race| {
                let [first, second] = race.touches.map(|touch| touch.pc);
                [(first, second), (second, first)].contains(&(earlier.pc, touch.pc))
            };
            if !self.races.iter().any(known) {
                self.races.push(Race {
                    extent: Extent {
                        memory,
                        start,
                        bytes,
                    },
                    touches: [earlier, touch],
                });
            }
        }
    }

    pub fn finish(self) -> Trace {
        let mut pages: Vec<_> = self.pages.into_iter().collect();
        pages.sort_unstable_by_key(|(key, _)| *key);
        let extents = |chosen: fn(&Byte) -> bool| {
            let mut extents: Vec<Extent> = Vec::new();
            for &((memory, page), ref bytes) in &pages {
                for start in (0..PAGE_BYTES)
                    .filter(|&n| chosen(&bytes[n]))
                    .map(|n| page * PAGE_BYTES + n)
                {
                    match extents.last_mut() {
                        Some(last) if (last.memory, last.start + last.bytes) == (memory, start) => {
                            last.bytes += 1
                        }
                        _ => extents.push(Extent {
                            memory,
                            start,
                            bytes: 1,
                        }),
                    }
                }
            }
            extents
        };
        Trace {
            reads: extents(|byte| byte.read_first),
            writes: extents(|byte| byte.writer.0 != 0),
            races: self.races,
        }
    }
}
