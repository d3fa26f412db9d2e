//! The program being checked, and the names of its parts.

use std::sync::OnceLock;

use opentrn_isa::OPCODES;
use opentrn_neff::{DebugInfo, Location, Provenance, Tensor};
use opentrn_sim::observer::{Memory, Variable};
use opentrn_sim::{Place, Program};

use crate::shadow::Hull;
use crate::{Bytes, Site};

/// Debug info, decoded when it is first needed. Where it is damaged, instructions have no location.
pub struct Sources<'a> {
    provenance: &'a Provenance,
    cores: Vec<OnceLock<DebugInfo>>,
}

impl Sources<'_> {
    pub fn location(&self, place: Place) -> Option<&Location> {
        let info = self.cores[place.core]
            .get_or_init(|| self.provenance.decode(place.core).unwrap_or_default());
        info.location(place.engine, place.index)
    }
}

pub struct Subject<'a> {
    pub program: &'a Program,
    pub inputs: &'a [Tensor],
    pub outputs: &'a [Tensor],
    pub sources: Sources<'a>,
}

impl<'a> Subject<'a> {
    pub fn new(
        program: &'a Program,
        inputs: &'a [Tensor],
        outputs: &'a [Tensor],
        provenance: &'a Provenance,
    ) -> Self {
        let sources = Sources {
            provenance,
            cores: (0..program.core_count()).map(|_| OnceLock::new()).collect(),
        };
        Subject {
            program,
            inputs,
            outputs,
            sources,
        }
    }

    pub fn site(&self, place: Place, label: impl Into<String>) -> Site {
        Site::new(
            place,
            self.program.text(place),
            self.sources.location(place),
            label.into(),
        )
    }

    pub(crate) fn mnemonic(&self, place: Place) -> &'static str {
        let code = self.program.opcode_at(place);
        OPCODES
            .iter()
            .find(|opcode| opcode.code == code)
            .map_or("?", |opcode| opcode.name)
    }

    /// Findings fold where their instructions agree in this. Each line of assembly is an
    /// instruction, so it counts for nothing.
    pub(crate) fn likeness(&self, place: Place) -> Likeness<'_> {
        let compiled = matches!(self.sources.provenance, Provenance::Members(_));
        let location = compiled.then(|| self.sources.location(place)).flatten();
        (
            place.core,
            place.engine,
            self.program.opcode_at(place),
            location,
        )
    }

    /// The smallest variable that holds a byte of HBM.
    pub(crate) fn variable(&self, memory: Memory, position: usize) -> Option<Variable<'a>> {
        let holds =
            |variable: &Variable| variable.memory == memory && variable.bytes.contains(&position);
        self.program
            .variables()
            .filter(holds)
            .min_by_key(|variable| variable.bytes.len())
    }

    pub(crate) fn bytes(&self, memory: Memory, hull: Hull) -> Bytes {
        let (name, core) = match memory {
            Memory::Sbuf(core) => ("sbuf", Some(core)),
            Memory::Psum(core) => ("psum", Some(core)),
            Memory::Latches(core) | Memory::Array(core) | Memory::Staging(core) => {
                ("state", Some(core))
            }
            Memory::Registers(core, _) => ("registers", Some(core)),
            Memory::Hbm(_) => ("hbm", None),
        };
        let rows = [
            hull.rows.trailing_zeros() as usize,
            128 - hull.rows.leading_zeros() as usize,
        ];
        let variable = self.variable(memory, hull.start);
        let base = variable.as_ref().map_or(0, |variable| variable.bytes.start);
        Bytes {
            memory: name,
            core,
            partitions: memory.pitch().map(|_| rows),
            range: [hull.start - base, hull.end - base],
            tensor: variable.map(|variable| variable.name.into()),
        }
    }
}

pub(crate) type Likeness<'a> = (usize, opentrn_isa::Engine, u8, Option<&'a Location>);
