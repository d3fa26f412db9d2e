//! Chip generations, as rows of data, and their engines.

use std::fmt;

use opentrn_num::fp8::Fp8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Generation {
    Trn1,
    Trn2,
    Trn3,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Chip {
    pub generation: Generation,
    pub name: &'static str,
    /// The name that a NEFF's manifest uses.
    pub codename: &'static str,
    /// Other products with the same core.
    pub aliases: &'static [&'static str],
    /// Bytes in each SBUF partition.
    pub sbuf_bytes: u32,
    /// The most physical cores in one logical core.
    pub max_cores: usize,
    /// What the type code `fp8_e4` means.
    pub e4m3: Fp8,
    /// Whether the tensor engine has a transpose mode.
    pub transpose_mode: bool,
}

impl Chip {
    pub const PARTITIONS: usize = 128;
    pub const SEMAPHORES: usize = 256;
    /// 32-bit registers in each engine.
    pub const REGISTERS: usize = 64;
    /// Bytes in each PSUM partition.
    pub const PSUM_BYTES: u32 = 16 << 10;
    pub const PSUM_BANK_BYTES: u32 = 2 << 10;

    pub const ALL: &[Chip] = &[
        Chip {
            generation: Generation::Trn1,
            name: "trn1",
            codename: "sunda",
            aliases: &["inf2", "trn1n"],
            sbuf_bytes: 192 << 10,
            max_cores: 1,
            e4m3: Fp8::E4M3,
            transpose_mode: false,
        },
        Chip {
            generation: Generation::Trn2,
            name: "trn2",
            codename: "cayman",
            aliases: &["trn2n"],
            sbuf_bytes: 224 << 10,
            max_cores: 2,
            e4m3: Fp8::E4M3,
            transpose_mode: true,
        },
        Chip {
            generation: Generation::Trn3,
            name: "trn3",
            codename: "mariana",
            aliases: &[],
            sbuf_bytes: 256 << 10,
            max_cores: 2,
            e4m3: Fp8::E4M3Fn,
            transpose_mode: true,
        },
    ];

    /// Finds a chip by any of its names, in any letter case.
    pub fn named(name: &str) -> Option<&'static Chip> {
        Chip::ALL.iter().find(|chip| {
            [chip.name, chip.codename].iter().chain(chip.aliases).any(|known| known.eq_ignore_ascii_case(name))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Engine {
    /// The tensor engine.
    Pe,
    /// The activation (scalar) engine.
    Act,
    /// The GPSIMD engine.
    Pool,
    /// The vector engine.
    Dve,
    /// The sync engine.
    Sp,
}

impl Engine {
    pub const ALL: [Engine; 5] = [Engine::Pe, Engine::Act, Engine::Pool, Engine::Dve, Engine::Sp];

    /// The engine's key in a NEFF's definition file.
    pub const fn name(self) -> &'static str {
        match self {
            Engine::Pe => "pe",
            Engine::Act => "act",
            Engine::Pool => "pool",
            Engine::Dve => "dve",
            Engine::Sp => "sp",
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
