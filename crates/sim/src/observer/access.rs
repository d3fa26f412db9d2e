//! The bytes that an operand covers, and their contents.

use opentrn_isa::{Chip, Engine, Register};
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};

use crate::memory::{ByteStream, Cursor, Loop, Region, Space, View};
use crate::operation::ArrayTile;
use crate::variables::{REGIONS_PER_CORE, Span};

/// Each on-chip memory names its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Sbuf(usize),
    Psum(usize),
    /// What the engines keep between instructions, such as accumulators and lookup tables.
    Latches(usize),
    /// The emulator's own room for what passes between the parts of one instruction, and for
    /// microscaled weights.
    Staging(usize),
    /// The tensor engine's weights, four bytes each. Their values cannot be read.
    Array(usize),
    /// Four bytes each. Only [`super::State`] has their values.
    Registers(usize, Engine),
    /// An input, an output, a constant or a scratch area; see [`crate::Program::allocations`].
    Hbm(usize),
}

impl Memory {
    /// Byte `n` of partition `p` has the position `p * pitch + n`. `None` for a memory without
    /// partitions.
    pub const fn pitch(self) -> Option<usize> {
        match self {
            Memory::Sbuf(_) => Some(Space::Sbuf.stride()),
            Memory::Psum(_) => Some(Space::Psum.stride()),
            Memory::Latches(_) => Some(Space::State.stride()),
            Memory::Staging(_) => Some(Space::Staging.stride()),
            Memory::Array(_) => Some(8 * Chip::PARTITIONS),
            Memory::Registers(..) | Memory::Hbm(_) => None,
        }
    }

    pub(crate) fn of_region(region: usize, cores: usize) -> Memory {
        match Space::ALL.get(region % REGIONS_PER_CORE) {
            Some(&space) if region < cores * REGIONS_PER_CORE => {
                Memory::of_space(space, region / REGIONS_PER_CORE)
            }
            _ => Memory::Hbm(region),
        }
    }

    fn of_space(space: Space, core: usize) -> Memory {
        match space {
            Space::Sbuf => Memory::Sbuf(core),
            Space::Psum => Memory::Psum(core),
            Space::State => Memory::Latches(core),
            Space::Staging => Memory::Staging(core),
            Space::Weights => Memory::Array(core),
        }
    }

    fn region(self) -> Option<usize> {
        match self {
            Memory::Sbuf(core) => Some(core * REGIONS_PER_CORE + Space::Sbuf as usize),
            Memory::Psum(core) => Some(core * REGIONS_PER_CORE + Space::Psum as usize),
            Memory::Latches(core) => Some(core * REGIONS_PER_CORE + Space::State as usize),
            Memory::Staging(core) => Some(core * REGIONS_PER_CORE + Space::Staging as usize),
            Memory::Hbm(region) => Some(region),
            Memory::Array(_) | Memory::Registers(..) => None,
        }
    }
}

/// A run of bytes repeated by nested loops, in the order in which they are moved: one partition
/// after another for an engine's operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub memory: Memory,
    /// Where bits are moved unchanged this is an unsigned type, whatever they mean.
    pub element: Element,
    /// How many partitions an engine's operand has. 1 for DMA.
    pub rows: usize,
    stream: ByteStream,
}

impl Access {
    /// `loops` are counts and steps, innermost first. At most six are allowed.
    pub fn new(
        memory: Memory,
        element: Element,
        start: usize,
        run: usize,
        loops: &[(usize, isize)],
    ) -> Access {
        let stream = ByteStream::new(
            start,
            run,
            loops.iter().map(|&(count, step)| Loop { count, step }),
        );
        Access {
            memory,
            element,
            rows: 1,
            stream: stream.expect("at most six loops"),
        }
    }

    pub(crate) fn of_view(core: usize, view: &View, rows: usize) -> Access {
        Access {
            memory: Memory::of_space(view.space, core),
            element: view.element,
            rows,
            stream: view.stream(0..rows),
        }
    }

    pub(crate) fn of_span(span: &Span, element: Element, cores: usize) -> Access {
        Access {
            memory: Memory::of_region(span.region, cores),
            element,
            rows: 1,
            stream: span.stream,
        }
    }

    pub(crate) fn of_array(core: usize, ArrayTile { rows, columns }: &ArrayTile) -> Access {
        let memory = Memory::Array(core);
        let pitch = Memory::Array(core).pitch().unwrap_or(0);
        let start = rows.start * pitch + 4 * columns.start;
        let down = (rows.len(), pitch as isize);
        Access {
            rows: rows.len(),
            ..Access::new(memory, Element::U32, start, 4 * columns.len(), &[down])
        }
    }

    pub(crate) fn of_register(core: usize, engine: Engine, register: Register) -> Access {
        Access::new(
            Memory::Registers(core, engine),
            Element::U32,
            4 * usize::from(register.0),
            4,
            &[],
        )
    }

    /// This one row, and the same bytes of every `spacing`th partition below it.
    pub(crate) fn repeated_down(self, rows: usize, spacing: usize) -> Access {
        let down = (rows, (spacing * self.memory.pitch().unwrap_or(0)) as isize);
        let loops: Vec<_> = self.loops().chain([down]).collect();
        Access {
            rows,
            ..Access::new(self.memory, self.element, self.start(), self.run(), &loops)
        }
    }

    /// The position of the first byte.
    pub fn start(&self) -> usize {
        self.stream.start
    }

    /// The bytes in one contiguous run.
    pub fn run(&self) -> usize {
        self.stream.run
    }

    pub fn runs(&self) -> usize {
        self.stream.runs()
    }

    pub fn bytes(&self) -> usize {
        self.stream.bytes()
    }

    pub fn elements(&self) -> usize {
        self.bytes() / self.element.bytes()
    }

    /// Counts above 1 and their steps, innermost first.
    #[inline]
    pub fn loops(&self) -> impl Iterator<Item = (usize, isize)> {
        self.stream
            .loops
            .iter()
            .take_while(|each| each.count > 1)
            .map(|each| (each.count, each.step))
    }

    /// Calls `visit` with the position of each run.
    #[inline]
    pub fn for_each_run(&self, visit: impl FnMut(usize)) {
        self.stream.for_each_run(visit);
    }
}

/// The present contents of SBUF, PSUM and HBM.
#[derive(Clone, Copy)]
pub struct Memories<'a> {
    pub(crate) regions: &'a [Region<'a>],
    pub(crate) simd: Simd,
    /// Finishes the work that has been planned on these bytes.
    pub(crate) settle: &'a dyn Fn(&Span),
}

impl<'a> Memories<'a> {
    /// The access's region, in which its bytes can now be read.
    fn settled(&self, access: &Access) -> Option<Region<'a>> {
        let region = access.memory.region()?;
        (self.settle)(&Span {
            region,
            stream: access.stream,
            columns: None,
        });
        Some(self.regions[region])
    }

    /// `None` for the array and for registers. The access must lie within its memory.
    pub fn bytes(&self, access: &Access) -> Option<Vec<u8>> {
        let region = self.settled(access)?;
        let mut bytes = vec![0; access.bytes()];
        Cursor::new(region, access.stream).copy_to(
            &mut Cursor::over(Region::exclusive(&mut bytes)),
            access.bytes(),
        );
        Some(bytes)
    }

    /// Lends each run in turn. The array and the registers have none.
    #[inline]
    pub fn for_each_run(&self, access: &Access, mut visit: impl FnMut(&[u8]) + Send) {
        if let Some(region) = self.settled(access) {
            access.for_each_run(|at| region.read(at, access.run(), &mut visit));
        }
    }

    /// The elements as `f32`, or as `i64` if they are integers.
    pub fn values<L: Lane>(&self, access: &Access) -> Option<Vec<L>> {
        let mut values = vec![L::default(); access.elements()];
        L::widen(self.simd, access.element, &self.bytes(access)?, &mut values);
        Some(values)
    }
}
