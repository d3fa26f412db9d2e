//! Random inputs, fast enough for tensors of several GiB.

use std::sync::Mutex;

use half::{bf16, f16};
use opentrn_num::fp8::Fp8;
use opentrn_num::split_mix;

use crate::DType;

/// Each piece has its own generator, so the data does not depend on the number of threads. The
/// number is a guess.
const PIECE: usize = 2 << 20;
/// Values from which a narrow float is drawn. The number is a guess.
const TABLE: usize = 1 << 12;

/// Fills the tensor at `position` of a list.
pub fn fill(data: &mut [u8], dtype: DType, mut seed: u64, position: u64) {
    let seed = split_mix(&mut (split_mix(&mut seed) ^ position));
    let fp8 = |data: &mut [u8], format: Fp8| {
        let table = table(
            |value| format.encode(value).into(),
            |bits| format.decode(bits as u8),
        );
        words(data, seed, |random| {
            (0..8).fold(0, |word, n| {
                word << 8 | u64::from(table[((random >> (8 * n)) as u8 as usize) << 4])
            })
        });
    };
    let two_bytes = |data: &mut [u8], table: [u16; TABLE]| {
        words(data, seed, |random| {
            (0..4).fold(0, |word, n| {
                word << 16 | u64::from(table[(random >> (16 * n)) as usize % TABLE])
            })
        });
    };
    // An odd multiple of 2^-24 is exact, and is neither 0 nor 1.
    let fraction = |random: u64| ((random as u32 >> 8) | 1) as f32 / (1 << 24) as f32;
    match dtype {
        DType::F32 | DType::F32r => {
            words(data, seed, |random| {
                u64::from(fraction(random).to_bits()) << 32
                    | u64::from(fraction(random >> 32).to_bits())
            });
        }
        DType::F64 => words(data, seed, |random| f64::from(fraction(random)).to_bits()),
        DType::F16 => two_bytes(
            data,
            table(
                |value| f16::from_f32(value).to_bits(),
                |bits| f16::from_bits(bits).into(),
            ),
        ),
        DType::Bf16 => two_bytes(
            data,
            table(
                |value| bf16::from_f32(value).to_bits(),
                |bits| bf16::from_bits(bits).into(),
            ),
        ),
        DType::F8E3M4 => fp8(data, Fp8::E3M4),
        DType::F8E4M3 => fp8(data, Fp8::E4M3),
        DType::F8E4M3Fn | DType::F8E4M3FnX4 => fp8(data, Fp8::E4M3Fn),
        DType::F8E5M2 | DType::F8E5M2X4 => fp8(data, Fp8::E5M2),
        // 0.5 is this format's only value in (0, 1).
        DType::F4E2M1FnX4 => data.fill(0x11),
        _ => {
            let lowest_bits = (0..64)
                .step_by(8 * dtype.size())
                .fold(0, |mask, bit| mask | 1 << bit);
            words(data, seed, |random| random & lowest_bits);
        }
    }
}

/// The bits of evenly spread values in (0, 1), for a type that has few of them.
fn table(encode: impl Fn(f32) -> u16, decode: impl Fn(u16) -> f32) -> [u16; TABLE] {
    std::array::from_fn(|n| {
        let bits = encode((n as f32 + 0.5) / TABLE as f32).max(1);
        bits - u16::from(decode(bits) == 1.0)
    })
}

/// Fills eight bytes at a time with what `word` makes of a random number.
fn words(data: &mut [u8], seed: u64, word: impl Fn(u64) -> u64 + Sync) {
    let helpers = match data.len() / (2 * PIECE) {
        0 => 0,
        most => std::thread::available_parallelism().map_or(0, |cpus| most.min(cpus.get() - 1)),
    };
    let pieces = Mutex::new(data.chunks_mut(PIECE).zip(0u64..));
    let take = || pieces.lock().ok()?.next();
    let work = || {
        while let Some((piece, number)) = take() {
            let mut state = split_mix(&mut (seed ^ number));
            let (whole, rest) = piece.as_chunks_mut();
            whole
                .iter_mut()
                .for_each(|bytes| *bytes = word(split_mix(&mut state)).to_le_bytes());
            rest.copy_from_slice(&word(split_mix(&mut state)).to_le_bytes()[..rest.len()]);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..helpers {
            // If a thread cannot start, the others do its share.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
