//! Variables, DMA queues and transfers.

mod calls;
mod collectives;
mod operators;
mod special;

use std::collections::{BTreeMap, HashMap, HashSet};

use index_vec::{IndexVec, index_vec};
use opentrn_isa::{self as isa, Indirection, Name, Pattern, layouts};
use opentrn_neff::{Core, Descriptor, DmaBlock, Queue, TensorNames, Variable, VariableKind};
use smallvec::SmallVec;

use self::calls::{Callee, FIRST_STAND_IN};
use super::descriptors::{Side, descriptors};
use super::linkage::Linkage;
use super::operands::Operands;
use super::registers::Displacements;
use crate::ir::*;
use crate::order::{FIRST_DMA_SEMAPHORE, Signal};

const PARTITION_STEP: i32 = isa::Memory::Sbuf.stride() as i32;
const RINGS: u8 = 16;
const INDIRECT_RINGS: u8 = 4;

/// The vendor's programs keep these kinds of transfer on queues of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    InputOrOutput,
    Internal,
    Pointers,
    Indirect,
    Described,
}

/// What a core's manifest declares, as its statements come to need it.
pub(super) struct Declarations<'a> {
    operands: Operands<'a>,
    core: Core,
    /// For each buffer, its variable's id; 0, which is SBUF, until it has one.
    variables: IndexVec<BufferId, u32>,
    port_names: HashSet<String>,
    /// For each of the core's queues, what it carries and how many blocks it has.
    queues: Vec<(Engine, Traffic, u32)>,
    next_semaphore: u8,
    collective_semaphore: Option<u8>,
    callee: Option<Callee>,
    /// The pointers of arguments, by the variable that each points to.
    pointers: HashMap<u32, u32>,
    /// By the engine, for those that have any.
    displacements: BTreeMap<usize, Displacements>,
    /// For each of the core's GPSIMD kernels, the call that it makes.
    sites: Vec<opentrn_xtensa::Site>,
}

fn tensor_type(dtype: Dtype, chip: &Chip) -> DType {
    dtype.dtype(chip).unwrap_or(DType::U8)
}

impl<'a> Declarations<'a> {
    /// Makes room for so many `transfers`.
    pub fn new(operands: Operands<'a>, linkage: &Linkage, core: usize, transfers: usize) -> Self {
        let kernel = operands.kernel;
        let mut memory = Declarations {
            operands,
            core: Core {
                variables: vec![Variable::state_buffer()],
                dma: Vec::with_capacity(transfers),
                ..Core::default()
            },
            variables: index_vec![0; kernel.buffers.len()],
            port_names: (linkage.inputs.tensors.iter())
                .chain(&linkage.outputs.tensors)
                .map(|tensor| tensor.name.clone())
                .collect(),
            queues: Vec::new(),
            next_semaphore: FIRST_DMA_SEMAPHORE,
            collective_semaphore: None,
            callee: None,
            pointers: HashMap::new(),
            displacements: BTreeMap::new(),
            sites: Vec::new(),
        };
        // Every core declares all the module's ports, so that their variables agree.
        let mut declare = |tensor: &Tensor, kind| {
            memory.declare(tensor.name.clone(), tensor.bytes() as u64, kind)
        };
        let inputs: Vec<u32> = (linkage.inputs.tensors.iter().enumerate())
            .map(|(n, tensor)| declare(tensor, VariableKind::Input(n)))
            .collect();
        let outputs: Vec<u32> = (linkage.outputs.tensors.iter().enumerate())
            .map(|(n, tensor)| declare(tensor, VariableKind::Output(n)))
            .collect();
        for id in kernel.buffer_ids() {
            let buffer = kernel.buffer(id);
            memory.variables[id] = match buffer.space {
                Space::Input(n) => inputs[linkage.inputs.position(&kernel.inputs[n.index()])],
                Space::Output(n) => outputs[linkage.outputs.position(&kernel.outputs[n.index()])],
                Space::Shared(shared) => {
                    let name = memory.unique(format!("shared{}", shared.raw()));
                    let (name, kind) = linkage.shared(shared, core, name);
                    memory.declare(name, buffer.bytes, kind)
                }
                _ => continue,
            };
        }
        memory
    }

    pub fn finish(mut self, names: &mut TensorNames) -> Core {
        self.add_kernels();
        for (id, &variable) in self
            .variables
            .iter_enumerated()
            .filter(|(_, variable)| **variable != 0)
        {
            if let label @ 1.. = self.operands.kernel.buffer(id).label.raw() {
                names.name_variable(variable, label - 1);
            }
        }
        self.core
    }

    /// A name of our own making, changed if the user gave it to a port.
    fn unique(&self, mut name: String) -> String {
        while self.port_names.contains(&name) {
            name.push('~');
        }
        name
    }

    fn declare(&mut self, name: String, bytes: u64, kind: VariableKind) -> u32 {
        let number = self.core.variables.len() as u32;
        let variable = Variable::new(number, name, bytes, kind);
        self.core.variables.push(variable);
        number
    }

    /// Declares the buffer's variable when it is first needed.
    fn variable(&mut self, id: BufferId) -> u32 {
        let kernel = self.operands.kernel;
        let buffer = kernel.buffer(id);
        let (stem, kind) = match &buffer.space {
            _ if self.variables[id] != 0 => return self.variables[id],
            Space::Argument(_) => return FIRST_STAND_IN + id.raw(),
            Space::Pointer(to) if kernel.places(*to).is_some() => return FIRST_STAND_IN + id.raw(),
            Space::Constant(data) => ("constant", VariableKind::File(Bytes::clone(data))),
            Space::Pointer(target) => ("address", VariableKind::Pointer(self.variable(*target))),
            Space::Private => ("private", VariableKind::TmpBuf),
            Space::Scratch => {
                let offset = self.operands.base(id);
                ("scratch", VariableKind::Virtual { offset })
            }
            // Ports and shared buffers have had theirs from the start.
            Space::Input(_) | Space::Output(_) | Space::Shared(_) => return self.variables[id],
            Space::Sbuf | Space::Psum => return 0,
        };
        let name = self.unique(format!("{stem}{}", id.raw()));
        self.variables[id] = self.declare(name, buffer.bytes, kind);
        self.variables[id]
    }

    /// Declares the queue when it is first needed. Returns its position.
    fn queue(&mut self, engine: Engine, traffic: Traffic) -> usize {
        if let Some(known) = self
            .queues
            .iter()
            .position(|queue| (queue.0, queue.1) == (engine, traffic))
        {
            return known;
        }
        let (purpose, kind, rings, semaphores) = match traffic {
            Traffic::InputOrOutput => ("IO", "in", RINGS, RINGS),
            Traffic::Internal => ("SpillReload", "data", RINGS, RINGS),
            Traffic::Pointers => ("PIO", "in", RINGS, RINGS),
            Traffic::Indirect => ("IndirectMemCopy", "data", INDIRECT_RINGS, 1),
            Traffic::Described => ("Dynamic", "dynamic", RINGS, 4),
        };

        let name = format!(
            "q{}{purpose}0",
            if engine == Engine::Act {
                "Act"
            } else {
                engine.file_stem()
            }
        );
        let queue = Queue::new(
            name,
            kind,
            engine,
            (self.next_semaphore..self.next_semaphore + semaphores).collect(),
        );
        self.core.queues.push(Queue {
            num_queues: rings.into(),
            indirect: traffic == Traffic::Indirect,
            ..queue
        });
        self.next_semaphore += semaphores;
        self.queues.push((engine, traffic, 0));
        self.queues.len() - 1
    }

    fn side(&mut self, view: &Region) -> Side {
        let size = bytes_of(view.dtype) as i64;
        let loops = view
            .dims
            .iter()
            .rev()
            .map(|dim| (dim.count.into(), i64::from(dim.step) * size));
        let loops = loops
            .chain([(view.partitions.into(), PARTITION_STEP.into())])
            .collect();
        let variable = self.variable(view.buffer);
        let offset = if variable == 0 {
            self.operands.address(view).0.into()
        } else {
            view.offset
        };
        Side {
            variable,
            dtype: tensor_type(view.dtype, self.operands.kernel.chip),
            offset,
            loops,
        }
    }

    /// The instruction that starts a transfer, and its signal; `None` for any other operation.
    /// `total` gives the count that a semaphore reaches without this transfer.
    pub fn transfer(
        &mut self,
        op: &Op,
        engine: Engine,
        total: impl Fn(u8) -> u32,
    ) -> Option<(Signal, isa::Op)> {
        let traffic = self.traffic(op, engine)?;
        let (mode, data, addresses) = match op {
            Op::Dma { dst, src } => {
                let descriptors = descriptors(self.side(src), self.side(dst));
                return Some(self.start_block(engine, traffic, descriptors));
            }
            Op::DmaSum { dst, sources } => return Some(self.sum(engine, traffic, dst, sources)),
            Op::DmaTranspose { dst, src } => {
                return Some(self.transpose(engine, traffic, dst, src));
            }
            Op::IndirectLoad { dst, addresses, .. } => (Indirection::Gather, dst, addresses),
            Op::IndirectStore { src, addresses, .. } => (Indirection::Scatter, src, addresses),
            _ => return None,
        };
        let queue = self.queue(engine, traffic);
        let semaphore = self.core.queues[queue].semaphores[0];
        // The transfer signals twice: when the addresses have been read, and when the data have
        // moved.
        let halfway = total(semaphore) + u32::from(INDIRECT_RINGS);
        let counts = [1, data.partitions.into()];
        let layout = layouts::IndirectDma {
            mode,
            addresses: self.operands.address(addresses),
            address_loops: Pattern {
                steps: [1, PARTITION_STEP],
                counts,
            },
            var: 0,
            offset: self.operands.address(data).0,
            run: (data.elements() * bytes_of(data.dtype)) as u32,
            loops: Pattern {
                steps: [bytes_of(data.dtype) as i32, PARTITION_STEP],
                counts,
            },
            done_count: halfway as u16,
            done_count_high: (halfway >> 16) as u16,
        };
        Some((
            Signal {
                semaphore,
                amount: 2 * u32::from(INDIRECT_RINGS),
                batched: true,
            },
            isa::Op::IndirectDma(layout),
        ))
    }

    /// The kind of queue that a transfer takes, unless DGE describes it.
    fn traffic(&self, op: &Op, engine: Engine) -> Option<Traffic> {
        match op {
            Op::Dma { .. } | Op::DmaSum { .. } | Op::DmaTranspose { .. } => {}
            Op::IndirectLoad { .. } | Op::IndirectStore { .. } => return Some(Traffic::Indirect),
            _ => return None,
        }
        let mut traffic = Traffic::Internal;
        op.for_each_operand(|_, view| match self.operands.kernel.space(&view) {
            Space::Pointer(_) if engine == Engine::Sp => traffic = Traffic::Pointers,
            Space::Input(_) | Space::Output(_) | Space::Pointer(_) | Space::Argument(_) => {
                traffic = Traffic::InputOrOutput
            }
            _ => {}
        });
        Some(traffic)
    }

    fn start_block(
        &mut self,
        engine: Engine,
        traffic: Traffic,
        descriptors: SmallVec<[Descriptor; 1]>,
    ) -> (Signal, isa::Op) {
        let position = self.queue(engine, traffic);
        let name = self.ring_name(position);
        let queue = &self.core.queues[position];
        let id = self.queues[position].2;
        self.queues[position].2 += 1;
        let semaphore = queue.semaphores[id as usize % queue.semaphores.len()];
        let trigger = layouts::Trigger {
            queue: Name::new(&name).unwrap_or_default(),
            block: id,
            raw_count: 0,
        };
        self.core.dma.push(DmaBlock {
            queue: name,
            id,
            semaphore,
            label: String::new(),
            function_start: None,
            descriptors,
        });
        (
            Signal {
                semaphore,
                amount: RINGS.into(),
                batched: false,
            },
            isa::Op::Trigger(trigger),
        )
    }
}
