//! An instance whose cores are grouped into logical ones, and a wish for some of them.

use std::ops::Range;

use crate::Instance;

/// Well within the 255 bytes of a file's name.
const MAX_NAME: usize = 64;

#[derive(Clone, Debug)]
pub struct Machine {
    /// Processes that give the same name share its cores. Without one, a process has a machine of
    /// its own.
    pub name: Option<String>,
    pub instance: Instance,
    /// Whether the user chose the instance type.
    pub chosen: bool,
    /// Physical cores in a logical one.
    pub lnc: usize,
}

/// Logical cores that a process asks for.
#[derive(Clone, Debug)]
pub enum Wanted {
    Exactly(Range<usize>),
    Any(usize),
}

impl Machine {
    /// The name goes into that of a file.
    pub fn check_name(name: &str) -> Result<String, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(allowed) {
            return Ok(name.to_owned());
        }
        Err(format!(
            "a machine's name is 1 to {MAX_NAME} letters, digits, '.', '_' or '-', not {name:?}"
        ))
    }

    /// Logical cores.
    pub fn cores(&self) -> usize {
        self.instance.devices * self.cores_per_device()
    }

    pub fn cores_per_device(&self) -> usize {
        self.instance.chip.cores / self.lnc
    }

    /// The stack of HBM that a logical core uses, counted over all devices.
    pub fn stack(&self, core: usize) -> usize {
        core * self.instance.chip.stacks / self.cores_per_device()
    }
}

impl Wanted {
    pub fn count(&self) -> usize {
        match self {
            Wanted::Exactly(range) => range.len(),
            Wanted::Any(count) => *count,
        }
    }
}
