//! Chips, as rows of data. Every list of chips, in any crate or in Python, derives from this table.

use std::fmt;
use std::sync::LazyLock;

use opentrn_num::fp8::Fp8;

#[derive(Debug, PartialEq)]
pub struct Chip {
    pub generation: Generation,
    pub name: &'static str,
    /// The name that a NEFF's manifest uses.
    pub codename: &'static str,
    /// Other products with the same core.
    pub aliases: &'static [&'static str],
    /// The vendor's number for the core, as in NeuronCore-v2.
    pub core_version: u8,
    /// Bytes in each SBUF partition.
    pub sbuf_bytes: u32,
    /// The most physical cores in one logical core.
    pub max_cores: usize,
    /// What the type code `fp8_e4` means, unless a program asks for [`Chip::with_legacy_fp8`].
    pub e4m3: Fp8,
    /// Whether the tensor engine has a transpose mode.
    pub transpose_mode: bool,
    /// The room for GPSIMD firmware: its instructions and its data.
    pub firmware_bytes: [usize; 2],
    /// Physical cores on one chip.
    pub cores: usize,
    /// Neighbouring cores share a stack of HBM.
    pub stacks: usize,
    pub stack_bytes: u64,
    /// The SDK's peak rate of one chip's links to the others of its instance.
    pub link_bytes_per_ns: f64,
    /// The SDK's peak rate of the largest instance's network.
    pub network_gigabits: f64,
    /// Each instance type's family, size and number of chips. Within a family, from the smallest.
    pub instances: &'static [(&'static str, &'static str, usize)],
}

/// Declares the table of `Generation { the other fields of its chip }`, from the oldest.
macro_rules! chips {
    ($($(#[$doc:meta])* $generation:ident { $($fields:tt)* })*) => {
        /// A generation of chips. Later ones compare as greater.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Generation { $($(#[$doc])* $generation),* }

        impl Generation {
            /// From the oldest.
            pub const ALL: &[Generation] = &[$(Generation::$generation),*];
        }

        impl Chip {
            pub const ALL: &[Chip] = &[$(Chip { generation: Generation::$generation, $($fields)* }),*];
        }
    };
}

chips! {
    /// Trainium and Inferentia2.
    Trn1 {
        name: "trn1", codename: "sunda", aliases: &["inf2", "trn1n"], core_version: 2,
        sbuf_bytes: 192 << 10, max_cores: 1, e4m3: Fp8::E4M3, transpose_mode: false,
        firmware_bytes: [64 << 10, 64 << 10],
        cores: 2, stacks: 2, stack_bytes: 16 << 30, link_bytes_per_ns: 384.0, network_gigabits: 800.0,
        instances: &[
            ("inf2", "xlarge", 1), ("inf2", "8xlarge", 1), ("inf2", "24xlarge", 6), ("inf2", "48xlarge", 12),
            ("trn1", "2xlarge", 1), ("trn1", "32xlarge", 16), ("trn1n", "32xlarge", 16),
        ],
    }
    /// Trainium2.
    Trn2 {
        name: "trn2", codename: "cayman", aliases: &["trn2n"], core_version: 3,
        sbuf_bytes: 224 << 10, max_cores: 2, e4m3: Fp8::E4M3, transpose_mode: true,
        firmware_bytes: [128 << 10, 256 << 10],
        cores: 8, stacks: 4, stack_bytes: 24 << 30, link_bytes_per_ns: 1024.0, network_gigabits: 3200.0,
        instances: &[("trn2", "3xlarge", 1), ("trn2", "48xlarge", 16), ("trn2u", "48xlarge", 16)],
    }
    /// Trainium3.
    Trn3 {
        name: "trn3", codename: "mariana", aliases: &[], core_version: 4,
        sbuf_bytes: 256 << 10, max_cores: 2, e4m3: Fp8::E4M3Fn, transpose_mode: true,
        firmware_bytes: [128 << 10, 256 << 10],
        cores: 8, stacks: 4, stack_bytes: 36 << 30, link_bytes_per_ns: 2048.0, network_gigabits: 12800.0,
        instances: &[("trn3", "3xlarge", 1), ("trn3", "48xlarge", 16)],
    }
}

impl Chip {
    pub const PARTITIONS: usize = 128;
    pub const SEMAPHORES: usize = 256;
    /// 32-bit registers in each engine.
    pub const REGISTERS: usize = 64;
    /// Bytes in each PSUM partition.
    pub const PSUM_BYTES: u32 = 16 << 10;
    pub const PSUM_BANK_BYTES: u32 = 2 << 10;

    pub fn of(generation: Generation) -> &'static Chip {
        &Chip::ALL[generation as usize]
    }

    /// The chip with its fp8 range extension off, so that `fp8_e4` is the E4M3 of the earlier ones.
    pub fn with_legacy_fp8(&self) -> &'static Chip {
        static LEGACY: LazyLock<Vec<Chip>> = LazyLock::new(|| {
            Chip::ALL
                .iter()
                .map(|chip| Chip {
                    e4m3: Fp8::E4M3,
                    ..*chip
                })
                .collect()
        });
        &LEGACY[self.generation as usize]
    }

    /// Whether it has a range extension that is turned off.
    pub fn has_legacy_fp8(&self) -> bool {
        self.e4m3 != Chip::of(self.generation).e4m3
    }

    /// Finds a chip by a product's name, its codename or its core's version (`v2`), in any letter
    /// case.
    pub fn named(name: &str) -> Option<&'static Chip> {
        Chip::ALL.iter().find(|chip| {
            let version = format!("v{}", chip.core_version);
            let is_it = |known: &str| known.eq_ignore_ascii_case(name);
            chip.products().any(is_it) || is_it(chip.codename) || is_it(&version)
        })
    }

    /// Its own name, then its aliases.
    pub fn products(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }
}

impl Generation {
    /// Such as `trn2`.
    pub fn name(self) -> &'static str {
        Chip::of(self).name
    }

    /// Also takes the names of other products with the same core, such as `inf2`, in any letter
    /// case.
    pub fn from_name(name: &str) -> Option<Generation> {
        Chip::named(name).map(|chip| chip.generation)
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
