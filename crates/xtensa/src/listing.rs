//! Disassembly of an ELF file.
//!
//! Instructions have four lengths and zeros pad between them, so a plain sweep loses its footing.
//! Symbols say where code is. In a stripped file, function prologues and branch targets do, and
//! padding ends where what follows decodes.

use std::collections::BTreeSet;
use std::fmt;

use crate::Image;
use crate::bundle::Bundle;
use crate::image::Segment;
use crate::instruction::{Instruction, Op};

/// How many instructions must follow a guess at the end of padding. The number is a guess.
const LOOK_AHEAD: usize = 6;

#[derive(Clone, Copy)]
enum Content {
    Instruction(Instruction),
    Padding,
    /// What lies between the functions of a file that has symbols: mostly literals.
    Data,
}

struct Line<'a> {
    address: u32,
    bytes: &'a [u8],
    content: Content,
}

impl Line<'_> {
    fn bundle(&self) -> Option<Bundle> {
        Bundle::decode(self.bytes, self.address)
    }
}

/// The bytes of code of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    pub scalar: usize,
    pub bundles: usize,
    /// With the bundles that are known only by length.
    pub unknown: usize,
    pub padding_and_data: usize,
}

pub struct Listing<'a> {
    image: &'a Image<'a>,
    lines: Vec<Line<'a>>,
}

impl<'a> Listing<'a> {
    pub fn new(image: &'a Image<'a>) -> Listing<'a> {
        let mut lines = Vec::new();
        for part in &image.code {
            let functions = &image.functions.0;
            let first = functions.partition_point(|function| function.address < part.address);
            let mut done = 0;
            for function in functions[first..]
                .iter()
                .take_while(|each| part.range().contains(&each.address.into()))
            {
                let start = (function.address - part.address) as usize;
                if function.bytes > 0 && (done..part.data.len()).contains(&start) {
                    data(slice(part, done, start), &mut lines);
                    done = (start + function.bytes as usize).min(part.data.len());
                    sweep(slice(part, start, done), &mut lines);
                }
            }
            let rest = slice(part, done, part.data.len());
            if done == 0 {
                sweep(rest, &mut lines)
            } else {
                data(rest, &mut lines)
            }
        }
        Listing { image, lines }
    }

    pub fn share(&self) -> Share {
        let mut share = Share::default();
        for line in &self.lines {
            *match line.content {
                Content::Instruction(instruction) => match instruction.op {
                    Op::Bundle if line.bundle().is_some() => &mut share.bundles,
                    Op::Bundle | Op::Unknown => &mut share.unknown,
                    _ => &mut share.scalar,
                },
                Content::Padding | Content::Data => &mut share.padding_and_data,
            } += line.bytes.len();
        }
        share
    }
}

fn slice<'a>(part: &Segment<'a>, start: usize, end: usize) -> Segment<'a> {
    Segment {
        address: part.address.wrapping_add(start as u32),
        data: &part.data[start..end],
        bytes: (end - start) as u32,
    }
}

fn data<'a>(part: Segment<'a>, lines: &mut Vec<Line<'a>>) {
    let (head, words) = part
        .data
        .split_at((part.address.wrapping_neg() as usize % 4).min(part.data.len()));
    let mut address = part.address;
    for bytes in head.chunks(4).chain(words.chunks(4)) {
        lines.push(Line {
            address,
            bytes,
            content: if bytes.len() == 4 {
                Content::Data
            } else {
                Content::Padding
            },
        });
        address = address.wrapping_add(bytes.len() as u32);
    }
}

fn sweep<'a>(part: Segment<'a>, lines: &mut Vec<Line<'a>>) {
    let code = part.data;
    let address = |at: usize| part.address.wrapping_add(at as u32);
    let decode = |at: usize, end: usize| Instruction::decode(&code[at..end], address(at));
    // An aligned `entry a1` after padding or a `retw.n`.
    let is_prologue = |&at: &usize| {
        let after_end = code[at - 1] == 0 || code[..at].ends_with(&[0x1d, 0xf0]);
        address(at).is_multiple_of(4)
            && after_end
            && matches!(code[at..], [0x36, low, high, ..] if low & 15 == 1 && high < 16)
    };
    let mut ends = (1..code.len())
        .filter(is_prologue)
        .chain([code.len()])
        .peekable();
    let mut at = 0;
    let mut targets = BTreeSet::new();
    let mut may_be_padded = false;
    let mut unreached = false;
    while let Some(&end) = ends.peek() {
        if at == end {
            ends.next();
            continue;
        }
        let zeros = code[at..end].iter().take_while(|&&byte| byte == 0).count();
        let decodes = |mut at: usize| {
            for _ in 0..LOOK_AHEAD {
                let instruction = decode(at, end);
                match instruction.op {
                    _ if at == end => break,
                    Op::Unknown | Op::Ill => return false,
                    _ if (1..instruction.bytes()).any(|n| targets.contains(&address(at + n))) => {
                        return false;
                    }
                    op if ends_flow(op) => break,
                    _ => at += instruction.bytes(),
                }
            }
            true
        };
        // An instruction begins with at most two zeros.
        let mut guesses = (at + zeros.saturating_sub(2)..=at + zeros).rev();
        let resume = match guesses
            .clone()
            .find(|&guess| guess == end || targets.contains(&address(guess)))
        {
            _ if zeros == 0 || !may_be_padded && zeros < 3 => at,
            Some(known) => known,
            None => guesses.find(|&guess| decodes(guess)).unwrap_or(at + zeros),
        };
        let instruction = decode(at, end);
        let next = (at + instruction.bytes()).min(end);
        let (content, next) =
            match (at + 1..next).find(|&inside| targets.contains(&address(inside))) {
                _ if resume > at => (Content::Padding, resume),
                // Nothing runs on into what follows a jump, so a target there outranks it.
                Some(target) if unreached => (Content::Padding, target),
                _ => (Content::Instruction(instruction), next),
            };
        let is_instruction = matches!(content, Content::Instruction(_));
        let line = Line {
            address: address(at),
            bytes: &code[at..next],
            content,
        };
        let bundle = line.bundle();
        lines.push(line);
        let target = bundle.as_ref().map_or(instruction.target(), Bundle::target);
        targets.extend(target.filter(|_| is_instruction));
        let jumps = ends_flow(instruction.op) || bundle.is_some_and(|each| each.always_jumps());
        // A bundle that is not decoded may hold a jump.
        may_be_padded = is_instruction && (jumps || instruction.op == Op::Bundle);
        unreached = (unreached || is_instruction && jumps) && !targets.contains(&address(next));
        at = next;
    }
}

fn ends_flow(op: Op) -> bool {
    matches!(
        op,
        Op::J | Op::Jx | Op::Ret | Op::RetN | Op::Retw | Op::RetwN | Op::Ill | Op::IllN
    )
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total = self.scalar + self.bundles + self.unknown;
        let [scalar, bundles, unknown] = [self.scalar, self.bundles, self.unknown]
            .map(|bytes| 100.0 * bytes as f64 / total.max(1) as f64);
        write!(
            f,
            "{total} bytes of instructions: {scalar:.1}% scalar, {bundles:.1}% bundles, \
             {unknown:.1}% unknown"
        )
    }
}

impl fmt::Display for Listing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let functions = &self.image.functions;
        writeln!(
            f,
            "# Xtensa, entry point {:#x}\n# {}",
            self.image.entry,
            self.share()
        )?;
        for line in &self.lines {
            let Line {
                address,
                bytes,
                content,
            } = *line;
            let start = functions
                .0
                .binary_search_by_key(&address, |function| function.address);
            match (start, content) {
                (Ok(function), _) => writeln!(f, "\n{}:", functions.0[function].name)?,
                (_, Content::Instruction(Instruction { op: Op::Entry, .. })) => writeln!(f)?,
                _ => {}
            }
            let digits = hex::encode(&bytes[..bytes.len().min(16)]);
            write!(f, "{address:08x}  {digits:8}  ")?;
            match content {
                Content::Instruction(_) if let Some(bundle) = line.bundle() => {
                    writeln!(f, "{bundle}")
                }
                Content::Instruction(instruction) => {
                    match instruction.target().and_then(|to| functions.name(to)) {
                        Some(name) => writeln!(f, "{instruction} <{name}>"),
                        None => writeln!(f, "{instruction}"),
                    }
                }
                Content::Padding => writeln!(f, ".skip {}", bytes.len()),
                Content::Data => {
                    writeln!(
                        f,
                        ".word {:#x}",
                        bytes
                            .iter()
                            .rfold(0u32, |word, &byte| word << 8 | u32::from(byte))
                    )
                }
            }?;
        }
        Ok(())
    }
}
