//! The five engines of a core.

use std::fmt;

/// `engine as usize` is the position in [`Engine::ALL`].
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
    pub const ALL: [Engine; 5] = [
        Engine::Pe,
        Engine::Act,
        Engine::Pool,
        Engine::Dve,
        Engine::Sp,
    ];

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

    /// The engine's part of the names of a NEFF's members, as in `Activation.bin`.
    pub const fn file_stem(self) -> &'static str {
        ["PE", "Activation", "Pool", "DVE", "SP"][self as usize]
    }

    pub fn from_name(name: &str) -> Option<Engine> {
        Engine::ALL
            .into_iter()
            .find(|engine| engine.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
