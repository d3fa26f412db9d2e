//! Mutations that keep an input's structure, so that it gets past the first checks.

use std::ops::Range;

use fastrand::Rng;
use opentrn_isa::{Instruction, SLOT_BYTES, Slot};
use opentrn_neff::Member;
use prost::encoding::{decode_varint, encode_varint};

use crate::members;

/// For `fuzz_mutator!`: applies `change` a few times.
pub fn with(
    change: fn(&mut Vec<u8>, &mut Rng),
    data: &mut [u8],
    size: usize,
    max_size: usize,
    seed: u32,
) -> usize {
    let mut input = data[..size].to_vec();
    let mut rng = Rng::with_seed(seed.into());
    change(&mut input, &mut rng);
    while rng.u8(..3) == 0 {
        change(&mut input, &mut rng);
    }
    input.truncate(max_size);
    data[..input.len()].copy_from_slice(&input);
    input.len()
}

/// libFuzzer's own mutations.
pub fn bytes(input: &mut Vec<u8>, _: &mut Rng) {
    let size = input.len();
    let room = input.len() + 64;
    input.resize(room, 0);
    let size = libfuzzer_sys::fuzzer_mutate(input, size, room);
    input.truncate(size);
}

/// One near `old`, a small one, or one at the edge of some width.
fn number(old: u64, rng: &mut Rng) -> u64 {
    let near = |value: u64, rng: &mut Rng| value.wrapping_add_signed(rng.i64(-1..=1));
    match rng.u8(..6) {
        0 => near(old, rng),
        1 => old.rotate_left(rng.u32(..3)) >> rng.u32(..3),
        2 => rng.u64(..9),
        3 => near(1 << rng.u32(..64), rng),
        _ => near(
            [
                0,
                1 << 7,
                1 << 8,
                1 << 15,
                1 << 16,
                1 << 31,
                1 << 32,
                1 << 63,
            ][rng.usize(..8)],
            rng,
        ),
    }
}

/// A run of bytes that all belong.
fn run(input: &[u8], rng: &mut Rng, belongs: fn(&u8) -> bool) -> Range<usize> {
    let from = rng.usize(..=input.len());
    let inside = input[from..]
        .iter()
        .position(belongs)
        .map_or(input.len(), |at| from + at);
    inside
        - input[..inside]
            .iter()
            .rev()
            .take_while(|byte| belongs(byte))
            .count()
        ..inside
            + input[inside..]
                .iter()
                .take_while(|byte| belongs(byte))
                .count()
}

/// Changes a number, a word or a line.
pub fn text(input: &mut Vec<u8>, rng: &mut Rng) {
    let word: fn(&u8) -> bool = |byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    let line: fn(&u8) -> bool = |&byte| byte != b'\n';
    let (place, new) = match rng.u8(..10) {
        0..4 => {
            let place = run(input, rng, u8::is_ascii_digit);
            let new = number(
                String::from_utf8_lossy(&input[place.clone()])
                    .parse()
                    .unwrap_or(0),
                rng,
            );
            (
                place,
                if rng.bool() {
                    new.to_string()
                } else {
                    (new as i64).to_string()
                }
                .into_bytes(),
            )
        }
        4 | 5 => (run(input, rng, word), input[run(input, rng, word)].to_vec()),
        6 => {
            let place = run(input, rng, line);
            let new = [&input[run(input, rng, line)], b"\n", &input[place.clone()]].concat();
            (place, if rng.bool() { new } else { Vec::new() })
        }
        _ => return bytes(input, rng),
    };
    input.splice(place, new);
}

/// Each field of a protobuf message: where it starts, where its value starts, and where it ends.
fn fields(message: &[u8]) -> Option<Vec<[usize; 3]>> {
    let mut rest = message;
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let start = message.len() - rest.len();
        let key = decode_varint(&mut rest).ok()?;
        let value = message.len() - rest.len();
        let length = match key & 7 {
            0 => decode_varint(&mut rest).ok().map(|_| 0)?,
            1 => 8,
            2 => decode_varint(&mut rest).ok()?,
            5 => 4,
            _ => return None,
        };
        rest = rest.get(length as usize..)?;
        fields.push([start, value, message.len() - rest.len()]);
    }
    Some(fields)
}

/// Changes one field of a protobuf message, at any depth, and the lengths around it.
pub fn proto(message: &mut Vec<u8>, rng: &mut Rng) {
    let Some(fields) = fields(message).filter(|fields| !fields.is_empty() && rng.u8(..16) > 0)
    else {
        // It may be a packed list of numbers.
        if message.is_empty() || rng.bool() {
            return bytes(message, rng);
        }
        let at = rng.usize(..message.len());
        let mut new = Vec::new();
        encode_varint(number(message[at].into(), rng), &mut new);
        return drop(message.splice(at..=at, new));
    };
    // Half of the time, a longer field is the likelier.
    let chosen = if rng.bool() {
        rng.usize(..message.len())
    } else {
        fields[rng.usize(..fields.len())][0]
    };
    let [start, value, end] = fields[fields.partition_point(|field| field[2] <= chosen)];
    let mut new = message[start..value].to_vec();
    let mut rest = &message[value..end];
    match (rng.u8(..16), message[start] & 7, decode_varint(&mut rest)) {
        (0, ..) => new.clear(),
        (1, ..) => new = message[start..end].repeat(2),
        (_, 0, Ok(old)) => encode_varint(number(old, rng), &mut new),
        (_, 2, Ok(_)) => {
            let mut inner = rest.to_vec();
            proto(&mut inner, rng);
            encode_varint(inner.len() as u64, &mut new);
            new.extend(inner);
        }
        _ => new.extend((value..end).map(|_| rng.u8(..))),
    }
    message.splice(start..end, new);
}

/// Changes the text of an npy or safetensors header, and its length.
pub fn tensors(file: &mut Vec<u8>, rng: &mut Rng) {
    let (at, start, length) = match file[..] {
        [0x93, _, _, _, _, _, 1, _, low, high, ..] => (8, 10, u16::from_le_bytes([low, high])),
        [low, high, 0, 0, ..] => (0, 8, u16::from_le_bytes([low, high])),
        _ => return bytes(file, rng),
    };
    let place = start..start + usize::from(length);
    let Some(mut header) = file
        .get(place.clone())
        .filter(|_| rng.bool())
        .map(<[u8]>::to_vec)
    else {
        return bytes(file, rng);
    };
    text(&mut header, rng);
    file[at..at + 2].copy_from_slice(&(header.len() as u16).to_le_bytes());
    file.splice(place, header);
}

/// Changes a string of a pickle with its length, an integer, or any bytes.
fn pickle(file: &mut Vec<u8>, rng: &mut Rng) {
    let opcode = [b'X', b'K', 0][rng.usize(..3)];
    let places = (0..file.len()).filter(|&at| file[at] == opcode);
    let at = rng.choice(Vec::from_iter(places)).unwrap_or(file.len());
    match file[at..] {
        [b'X', low, high, 0, 0, ref rest @ ..] => {
            let length = usize::from(u16::from_le_bytes([low, high])).min(rest.len());
            let mut string = rest[..length].to_vec();
            proto(&mut string, rng);
            let counted = (string.len() as u32)
                .to_le_bytes()
                .into_iter()
                .chain(string);
            file.splice(at + 1..at + 5 + length, counted);
        }
        // BININT1 becomes LONG1.
        [b'K', old, ..] => {
            let new = number(old.into(), rng).to_le_bytes();
            file.splice(at..at + 2, [0x8a, 8].into_iter().chain(new));
        }
        _ => bytes(file, rng),
    }
}

/// Of the files in a folder or an archive, changes one as its name suggests, or renames, drops or
/// copies it.
pub fn files(input: &mut Vec<u8>, rng: &mut Rng) {
    let Some(mut files) = members::split(input) else {
        return bytes(input, rng);
    };
    let at = rng.usize(..files.len());
    let mut name = files[at].name.clone().into_bytes();
    let mut data = files[at].data.to_vec();
    match (rng.u8(..32), files[at].name.rsplit('.').next()) {
        (0, _) => text(&mut name, rng),
        (1, _) => files.push(files[at].clone()),
        (_, Some("pkl")) => pickle(&mut data, rng),
        (_, Some("safetensors" | "npy")) => tensors(&mut data, rng),
        _ => text(&mut data, rng),
    }
    files[at] = Member::new(String::from_utf8_lossy(&name), data);
    if rng.u8(..32) == 0 {
        files.remove(at);
    }
    *input = members::join(&files);
}

/// Changes, drops, copies or swaps an instruction. Most results still decode.
fn stream(stream: &mut Vec<u8>, rng: &mut Rng) {
    let mut slots: Vec<Slot> = stream.as_chunks().0.to_vec();
    if slots.is_empty() {
        return;
    }
    let at = rng.usize(..slots.len());
    let other = rng.usize(..slots.len());
    match rng.u8(..16) {
        0 => drop(slots.remove(at)),
        1 => slots.insert(at, slots[other]),
        2 => slots.swap(at, other),
        _ => {
            let old = slots[at];
            let previous = at.checked_sub(1).map_or(0, |before| slots[before][0]);
            for _ in 0..32 {
                let width = 1 << rng.u8(..4).saturating_sub(rng.u8(..2));
                let start = rng.usize(..SLOT_BYTES / width) * width;
                let mut value = [0; 8];
                value[..width].copy_from_slice(&old[start..start + width]);
                let new = if rng.u8(..4) == 0 {
                    rng.u64(..)
                } else {
                    number(u64::from_le_bytes(value), rng)
                };
                slots[at] = old;
                slots[at][start..start + width].copy_from_slice(&new.to_le_bytes()[..width]);
                if slots[at] != old && Instruction::decode(&slots[at], previous).is_ok() {
                    break;
                }
            }
        }
    }
    *stream = slots.concat();
}

fn member(input: &mut Vec<u8>, rng: &mut Rng, streams_in_eight: u8) {
    let Some(mut members) = members::split(input) else {
        return bytes(input, rng);
    };
    let is_stream = |name: &str| {
        opentrn_neff::Engine::ALL
            .iter()
            .any(|it| name.contains(it.file_stem()))
    };
    let is_stream = |name: &str| name.ends_with(".bin") && is_stream(name);
    let wants_stream = rng.u8(..8) < streams_in_eight;
    let candidates = members
        .iter_mut()
        .filter(|it| !it.data.is_empty() && is_stream(&it.name) == wants_stream);
    let Some(member) = rng.choice(candidates.collect::<Vec<_>>()) else {
        return bytes(input, rng);
    };
    let mut data = member.data.to_vec();
    match member.name.rsplit('.').next() {
        _ if wants_stream => stream(&mut data, rng),
        Some("json") => text(&mut data, rng),
        Some("dbg") => proto(&mut data, rng),
        _ => bytes(&mut data, rng),
    }
    member.data = data.into();
    *input = members::join(&members);
}

/// Of a NEFF's members, mostly changes those that describe the program.
pub fn manifests(input: &mut Vec<u8>, rng: &mut Rng) {
    member(input, rng, 1);
}

/// Of a NEFF's members, mostly changes the instructions.
pub fn instructions(input: &mut Vec<u8>, rng: &mut Rng) {
    member(input, rng, 6);
}
