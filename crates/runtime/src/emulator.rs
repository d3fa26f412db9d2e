//! The place of `opentrn-sim`, which is not connected yet: every program is "not supported".
#![allow(dead_code)]

use opentrn_isa::Evidence;
use opentrn_neff::Neff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Portable,
    Neon,
    Avx2,
    Avx512,
}

impl Level {
    pub const ALL: [Level; 4] = [Level::Portable, Level::Neon, Level::Avx2, Level::Avx512];

    pub fn detect() -> Level {
        Level::Portable
    }

    pub fn is_available(self) -> bool {
        self == Level::Portable
    }

    pub fn name(self) -> &'static str {
        ["portable", "neon", "avx2", "avx512"][self as usize]
    }
}

pub struct Options<'a> {
    pub simd: Level,
    pub threads: usize,
    pub schedule_seed: Option<u64>,
    pub max_steps: u64,
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Options { simd: Level::Portable, threads: 1, schedule_seed: None, max_steps: u64::MAX, progress: None }
    }
}

pub struct Summary {
    pub instructions: u64,
    pub threads: usize,
}

#[derive(Debug)]
pub enum ErrorKind {
    BadInput,
    Unsupported,
    Deadlock,
    OutOfBounds,
    Illegal,
    StepLimit,
}

#[derive(Debug, thiserror::Error)]
#[error("executing programs is not supported")]
pub struct Error {
    pub kind: ErrorKind,
}

pub struct Program;

impl Program {
    pub fn load(_: &Neff) -> Result<Program, Error> {
        Ok(Program)
    }

    pub fn evidence(&self) -> &[(Evidence, String)] {
        &[]
    }

    pub fn run(&self, _: &[&[u8]], _: &mut [&mut [u8]], _: &Options) -> Result<Summary, Error> {
        Err(Error { kind: ErrorKind::Unsupported })
    }
}
