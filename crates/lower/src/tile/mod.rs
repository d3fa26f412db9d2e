//! The loop IR to the kernel IR: partitions, tiles, residence in SBUF and instruction selection.
//!
//! The steps are taken in order, and each nest is cut into patches that fit the partitions. A
//! buffer that is read again may stay in SBUF (`memory`), in the room that nests leave. Nothing
//! stays there across the boundary of a loop or a branch, so every path reaches such a step with
//! all values in HBM. Addresses, the engines' order and semaphores are left to the back end.

mod across;
mod balance;
pub(crate) mod double_row;
mod feed;
mod forms;
mod fusion;
mod indexed;
mod kernel;
pub(crate) mod layout;
mod map;
mod memory;
mod microscaled;
pub(crate) mod narrow;
mod operations;
mod operator;
pub(crate) mod patch;
pub(crate) mod pattern;
mod plan;
mod product;
mod ranks;
mod regroup;
pub(crate) mod route;
mod rows;
mod select;
pub(crate) mod squares;
mod sums;
mod transfer;
mod transpose;
mod value;
mod window;

use opentrn_backend::cost::Prices;
use opentrn_backend::ir::{Builder, Dtype, Op, OriginId, Space, View};
use opentrn_hlo::{Error, Module, Result};
use rustc_hash::FxHashMap;

use crate::matmul::{Search, sbuf_room};
use crate::nest::{Access, Home, PerAxis, PerBuffer, Program, ProgramStep, SharedHome};
pub use kernel::chip_for_kernels;
use memory::Memory;
pub(crate) use patch::dtype;
use patch::{PARTITIONS, Patch};
use transpose::in_blocks;

/// Every tile is an instruction of its own, and a program of this many takes gigabytes to compile.
const MOST_STATEMENTS: usize = 4_000_000;

struct Tiler<'a> {
    /// Only to name an operation in an error.
    source: &'a Module,
    program: &'a Program,
    kernel: &'a mut Builder,
    prices: Prices,
    memory: Memory,
    wanted_rows: PerBuffer<Option<i64>>,
    wanted_depths: PerBuffer<Option<plan::Depth>>,
    search: &'a mut Search,
    /// Tiles before this one are older than the current nest.
    first_own_tile: usize,
    splats: FxHashMap<(Dtype, u32), View>,
    identities: FxHashMap<Dtype, View>,
}

/// The kernel's inputs and outputs by position. Empty ones are not declared.
pub struct Bindings {
    pub inputs: Vec<Option<View>>,
    pub outputs: Vec<Option<View>>,
}

pub fn tile(
    source: &Module,
    program: &Program,
    kernel: &mut Builder,
    bindings: &Bindings,
    search: &mut Search,
) -> Result<()> {
    program
        .origins
        .iter()
        .for_each(|origin| _ = kernel.origin(origin.clone()));
    let mut memory = Memory::new(program, sbuf_room(kernel.chip()));
    let mut slots = FxHashMap::default();
    for (id, buffer) in program.buffers.iter_enumerated() {
        let view = match buffer.home {
            Home::Input(number) => bindings.inputs[number],
            Home::Output(number)
            | Home::Aliased(number)
            | Home::Shared(SharedHome::Output(number)) => bindings.outputs[number],
            Home::Shared(SharedHome::Slot(slot)) => Some(*slots.entry(slot).or_insert_with(|| {
                kernel.buffer(Space::Shared(slot), Dtype::U8, 1, buffer.bytes as u64)
            })),
            Home::Temporary | Home::Constant(_) | Home::Window => None,
        };
        view.into_iter().for_each(|view| memory.bind(id, view));
    }
    let wanted_rows = plan::wanted_rows(program);
    let wanted_depths = plan::wanted_depths(program, kernel.chip());
    let mut tiler = Tiler {
        source,
        program,
        prices: Prices(kernel.chip()),
        kernel,
        memory,
        wanted_rows,
        wanted_depths,
        search,
        first_own_tile: 0,
        splats: FxHashMap::default(),
        identities: FxHashMap::default(),
    };
    program
        .steps
        .iter()
        .enumerate()
        .try_for_each(|(at, step)| tiler.step(at, step))
}

impl Tiler<'_> {
    fn step(&mut self, at: usize, step: &ProgramStep) -> Result<()> {
        self.begin_step(at);
        let mut control = None;
        match step {
            ProgramStep::Nest(nest) if nest.product().is_some() => self.product(nest)?,
            ProgramStep::Nest(nest) => self.map(in_blocks(nest).as_ref().unwrap_or(nest))?,
            ProgramStep::Fusion(fusion) => self.fusion(fusion)?,
            ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
                self.check_size(indexed.count / PARTITIONS, indexed.origin)?;
                self.indexed(indexed, matches!(step, ProgramStep::Gather(_)));
            }
            ProgramStep::Exchange(exchange) => self.exchange(exchange),
            ProgramStep::Message(message) => self.message(message),
            ProgramStep::Random(dst, count) => self.random_words(dst, *count),
            ProgramStep::Microscaled(step) => self.microscaled(step)?,
            ProgramStep::Rows(step) => self.rows(step)?,
            ProgramStep::Rank(dst) => self.rank(dst),
            ProgramStep::Kernel(call) => self.splice(call)?,
            ProgramStep::Operator(call) => self.operator(call),
            ProgramStep::Barrier => self.kernel.push(Op::CoreBarrier {
                id: 0,
                data: Vec::new(),
            }),
            ProgramStep::Open(opening) => self.open(opening),
            ProgramStep::Close(opening) => _ = self.evict(opening.window.buffer),
            ProgramStep::Rounds(count) => control = Some(Op::Rounds { count: *count }),
            ProgramStep::Loop => control = Some(Op::Loop {}),
            ProgramStep::While(condition) => {
                control = Some(Op::While {
                    condition: self.word(condition),
                })
            }
            ProgramStep::If(condition) => {
                control = Some(Op::If {
                    condition: self.word(condition),
                })
            }
            ProgramStep::Else => control = Some(Op::Else {}),
            ProgramStep::End => control = Some(Op::End {}),
        }
        self.end_step();
        if let Some(op) = control {
            self.evict_all();
            self.identities.clear();
            self.kernel.push(op);
        }
        // Cheap to make again, and thousands of them would crowd SBUF.
        self.splats.clear();
        Ok(())
    }

    /// One element, in SBUF.
    fn word(&mut self, scalar: &Access) -> View {
        self.fetch(
            &Patch {
                origin: PerAxis::new(),
                rows: None,
                free: PerAxis::new(),
            }
            .window(scalar),
        )
        .run(0, 1)
    }

    fn check_size(&self, more: usize, origin: OriginId) -> Result<()> {
        if self.kernel.kernel().statements.len().saturating_add(more) <= MOST_STATEMENTS {
            return Ok(());
        }
        let message = format!(
            "the program would have over {MOST_STATEMENTS} instructions: split the graph, or \
             use a loop"
        );
        let error = Error::unsupported(message);
        let name = &self.kernel.kernel().origin(origin).name;
        let mut all = self.source.computations.iter().flat_map(|computation| {
            computation
                .instructions
                .iter()
                .map(move |i| (computation, i))
        });
        Err(
            match all.find(|(_, instruction)| *instruction.name == **name) {
                Some((computation, instruction)) => error.at(computation, instruction),
                None => error,
            },
        )
    }
}
