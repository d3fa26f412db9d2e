//! The program being checked, and the names of its parts.

use std::sync::OnceLock;

use opentrn_isa::OPCODES;
use opentrn_neff::{DebugInfo, Location, Provenance, Tensor};
use opentrn_sim::observer::{Memory, Variable};
use opentrn_sim::{Place, Program};

use crate::shadow::Hull;
use crate::source_text::SourceText;
use crate::{Bytes, Finding, Kind, Names, Site, TensorName};

/// Debug info, decoded when it is first needed. Where it is damaged, instructions have no location.
pub struct Sources<'a> {
    provenance: &'a Provenance,
    cores: Vec<OnceLock<DebugInfo>>,
    names: Vec<OnceLock<Names>>,
    text: SourceText,
}

impl Sources<'_> {
    fn info(&self, core: usize) -> &DebugInfo {
        self.cores[core].get_or_init(|| self.provenance.decode(core).unwrap_or_default())
    }

    pub fn location(&self, place: Place) -> Option<&Location> {
        self.info(place.core).location(place.engine, place.index)
    }

    pub fn names(&self, core: usize) -> &Names {
        self.names[core].get_or_init(|| Names::new(self.info(core), &self.text))
    }

    /// The kernel's tensor that a variable is.
    pub fn tensor_of(&self, variable: &Variable) -> Option<&TensorName> {
        let core = variable.core;
        self.names(core).of_variable(self.info(core), variable.id)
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
            names: (0..program.core_count()).map(|_| OnceLock::new()).collect(),
            text: SourceText::default(),
        };
        Subject {
            program,
            inputs,
            outputs,
            sources,
        }
    }

    pub fn site(&self, place: Place, label: impl Into<String>) -> Site {
        let location = self.sources.location(place);
        Site {
            source: location.and_then(|at| self.sources.text.line(&at.file, at.line)),
            ..Site::new(place, self.program.text(place), location, label.into())
        }
    }

    /// The kernel's tensors that a finding is about.
    pub(crate) fn tensors_of(&self, finding: &Finding) -> Vec<TensorName> {
        let places = finding.sites.iter().map(|site| site.place);
        let tiles = places.flat_map(|place| self.sources.names(place.core).tiles_at(place));
        let found: Vec<&TensorName> = match &finding.bytes {
            Some(Bytes {
                start: (memory, _),
                partitions: Some([first, last]),
                range: [start, end],
                ..
            }) => tiles
                .filter(|tile| tile.overlaps(*memory, &(*first..*last), &(*start..*end)))
                .map(|tile| tile.tensor)
                .collect(),
            Some(bytes) => Vec::from_iter(self.tensor_at(bytes.start.0, bytes.start.1)),
            None if matches!(finding.kind, Kind::Deadlock | Kind::Collective) => vec![],
            None => tiles.map(|tile| tile.tensor).collect(),
        };
        let mut distinct = Vec::new();
        for tensor in found {
            if !distinct.contains(tensor) {
                distinct.push(tensor.clone());
            }
        }
        distinct
    }

    /// The tensor that holds a byte of HBM, unless several take turns there.
    fn tensor_at(&self, memory: Memory, position: usize) -> Option<&TensorName> {
        let mut tensors = (self.program.variables())
            .filter(|variable| variable.memory == memory && variable.bytes.contains(&position))
            .filter_map(|variable| self.sources.tensor_of(&variable));
        let first = tensors.next()?;
        let is_first = |other: &TensorName| (&other.file, other.line) == (&first.file, first.line);
        tensors.all(is_first).then_some(first)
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
            start: (memory, hull.start),
        }
    }
}

pub(crate) type Likeness<'a> = (usize, opentrn_isa::Engine, u8, Option<&'a Location>);
