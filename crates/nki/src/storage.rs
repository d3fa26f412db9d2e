//! New tensors. Each is one buffer of the IR, with a label from which messages describe it.

use opentrn_backend::ir::{Bytes, Label, LabelId, Space};
use opentrn_backend::usable_sbuf;
use opentrn_isa::{Chip, Dtype, Generation, rules};

use crate::accumulation::Bank;
use crate::types::{self, DType};
use crate::{Memory, Result, Shape, Tensor, Trace};

/// More than the HBM of any logical core.
const MOST_HBM_BYTES: i64 = 1 << 36;
/// The back end pins a tile of SBUF at a multiple of this.
const SBUF_PIN_BYTES: i64 = 4;
const PARTITIONS: i64 = Chip::PARTITIONS as i64;

/// The bytes in a partition of SBUF that a kernel may lay out itself. As in the vendor's
/// stack, the compiler keeps 16 KiB, and from trn2 on the runtime keeps 8 bytes.
pub fn addressable_bytes(chip: &Chip) -> u32 {
    let for_the_runtime = match chip.generation {
        Generation::Trn1 => 0,
        _ => 8,
    };
    chip.sbuf_bytes - (16 << 10) - for_the_runtime
}

/// What the trace knows of a buffer, beside the builder.
#[derive(Clone)]
pub(crate) struct Storage {
    pub memory: Memory,
    pub dtype: DType,
    pub is_argument: bool,
    /// Kept for HBM only.
    pub is_written: bool,
    /// The trace's position when it was made, and when a statement last named it.
    pub born: u32,
    pub last_mention: Option<u32>,
    /// The banks of PSUM that anything has written.
    pub banks: Vec<Bank>,
    /// Whether a matmul has written cells that only the run decides.
    pub has_moved_product: bool,
}

impl Trace {
    /// `address` is a partition and a byte offset.
    pub fn allocate(
        &mut self,
        shape: &[i64],
        dtype: DType,
        memory: Memory,
        name: &str,
        address: Option<[i64; 2]>,
    ) -> Result<Tensor> {
        let mut tensor = self.fitting(shape, dtype, memory)?;
        let pin = address.map(|at| self.place(&mut tensor, at)).transpose()?;
        let tensor = self.declare(tensor, name);
        if let Some(pin) = pin {
            self.builder.pin(tensor.home.buffer, pin);
        }
        Ok(tensor)
    }

    /// A tile of SBUF for an intermediate value.
    pub fn tile(&mut self, shape: &[i64], dtype: DType, first_partition: i64) -> Result<Tensor> {
        self.tile_in(Memory::Sbuf, shape, dtype, first_partition)
    }

    pub(crate) fn tile_in(
        &mut self,
        memory: Memory,
        shape: &[i64],
        dtype: DType,
        first_partition: i64,
    ) -> Result<Tensor> {
        let mut tile = self.fitting(shape, dtype, memory)?;
        start_at(&mut tile, first_partition)?;
        Ok(self.declare(tile, ""))
    }

    /// A tensor in HBM for an intermediate value.
    pub(crate) fn scratch(&mut self, shape: &[i64], dtype: DType) -> Result<Tensor> {
        self.allocate(shape, dtype, Memory::PrivateHbm, "", None)
    }

    /// One of the kernel's own tensors. They come before all others.
    pub fn argument(&mut self, shape: &[i64], dtype: DType, name: &str) -> Result<Tensor> {
        let tensor = self.allocate(shape, dtype, Memory::SharedHbm, name, None)?;
        self.storages[tensor.home.buffer.index()].is_argument = true;
        Ok(tensor)
    }

    /// A tensor whose `data` are part of the program.
    pub fn constant(&mut self, shape: &[i64], dtype: DType, data: Bytes) -> Result<Tensor> {
        ensure!(dtype != DType::Bool, "a constant cannot be bool; use uint8");
        let mut tensor = self.scratch(shape, dtype)?;
        self.builder.buffer_mut(tensor.home.buffer).space = Space::Constant(Box::new(data));
        tensor.memory = Memory::SharedHbm;
        Ok(tensor)
    }

    /// Bytes in each partition of a memory on the chip.
    fn room(&self, memory: Memory) -> i64 {
        match memory {
            Memory::Psum => Chip::PSUM_BYTES.into(),
            _ => usable_sbuf(self.chip()).into(),
        }
    }

    /// A tensor with no buffer yet, if its memory can hold it.
    fn fitting(&self, shape: &[i64], dtype: DType, memory: Memory) -> Result<Tensor> {
        let as_tuple = || Shape::from_iter(shape.iter().copied());
        ensure!(
            !shape.is_empty() && shape.iter().all(|&size| size > 0),
            "a shape needs at least one dimension, and positive sizes, not {}",
            as_tuple()
        );
        let tensor = Tensor::over(shape, dtype, memory);
        let bytes = tensor.home.bytes;
        if !memory.on_chip() {
            ensure!(
                bytes <= MOST_HBM_BYTES,
                "{}{shape:?} takes {bytes} bytes, past the limit of {MOST_HBM_BYTES}",
                types::name(dtype)
            );
            return Ok(tensor);
        }
        ensure!(
            shape[0] <= PARTITIONS,
            "the partition dimension of shape {} is {}, more than the {PARTITIONS} of the chip",
            as_tuple(),
            shape[0]
        );
        let room = self.room(memory);
        ensure!(
            bytes <= room,
            "{memory} overflow: {}{shape:?} takes {bytes} bytes in each partition, and {} has {room}",
            types::name(dtype),
            self.chip().name
        );
        Ok(tensor)
    }

    /// Puts a new tile at an address. Gives that of its buffer, which may start a little before.
    fn place(&self, tile: &mut Tensor, [partition, offset]: [i64; 2]) -> Result<u32> {
        ensure!(
            tile.on_chip(),
            "only tiles in SBUF and PSUM take an address"
        );
        start_at(tile, partition)?;
        let bytes = tile.home.bytes;
        let room = self.room(tile.memory);
        ensure!(
            (0..=room - bytes).contains(&offset),
            "{} overflow: {bytes} bytes at {offset} end past its {room} bytes",
            tile.memory
        );
        ensure!(
            offset % tile.type_size() == 0,
            "the offset {offset} is not aligned for {}",
            tile.type_name()
        );
        let cell = i64::from(rules::PSUM_CELL_BYTES);
        ensure!(
            !tile.in_psum() || offset % cell == 0,
            "the offset {offset} is not aligned for PSUM, where a tile starts at a multiple of {cell}"
        );
        let granule = match tile.in_psum() {
            true => Chip::PSUM_BANK_BYTES.into(),
            false => SBUF_PIN_BYTES,
        };
        tile.home.shift = (offset % granule) as u16;
        tile.home.has_address = true;
        Ok((offset - offset % granule) as u32)
    }

    fn declare(&mut self, mut tensor: Tensor, name: &str) -> Tensor {
        let space = match tensor.memory {
            Memory::Sbuf => Space::Sbuf,
            Memory::Psum => Space::Psum,
            // Which of these are inputs, outputs or shared is known only when the trace is linked.
            Memory::PrivateHbm | Memory::SharedHbm => Space::Scratch,
        };
        let home = &mut tensor.home;
        let partitions = u32::from(home.first_partition + home.partitions);
        let bytes = u64::from(home.shift) + home.bytes as u64;
        home.trace = self.id;
        home.buffer = (self.builder.buffer(space, Dtype::U8, partitions, bytes)).buffer;
        let label = self.label(&tensor, name);
        self.builder.describe(tensor.home.buffer, label);
        if self.in_prologue {
            self.builder.buffer_mut(tensor.home.buffer).loops_before = 0;
        }
        self.storages.push(Storage {
            memory: tensor.memory,
            dtype: tensor.dtype,
            is_argument: false,
            is_written: false,
            born: self.position(),
            last_mention: None,
            banks: Vec::new(),
            has_moved_product: false,
        });
        if tensor.dtype == DType::F8E4M3Fn && !self.is_at_least(Generation::Trn3) {
            self.not_portable("kernel-e4m3fn");
        }
        tensor
    }

    fn label(&mut self, tensor: &Tensor, name: &str) -> LabelId {
        let at = self.origin.index();
        if self.last_labels.len() <= at {
            self.last_labels.resize(at + 1, LabelId::default());
        }
        let sizes = || tensor.axes.iter().map(|axis| axis.count as u64);
        let last = &self.builder.kernel().labels[self.last_labels[at].index()];
        let is_alike = last.shape.iter().copied().eq(sizes())
            && last.dtype == tensor.type_name()
            && last.name == name
            && last.first_partition == tensor.home.first_partition
            && last.offset == u32::from(tensor.home.shift);
        if !is_alike {
            self.last_labels[at] = self.builder.label(Label {
                name: name.into(),
                dtype: tensor.type_name().into(),
                shape: sizes().collect(),
                origin: self.origin,
                first_partition: tensor.home.first_partition,
                offset: tensor.home.shift.into(),
            });
        }
        self.last_labels[at]
    }

    pub(crate) fn storage(&self, tensor: &Tensor) -> Result<&Storage> {
        ensure!(
            tensor.home.trace == self.id && tensor.home.buffer.index() < self.storages.len(),
            "the tensor belongs to another kernel call, or to the other core"
        );
        Ok(&self.storages[tensor.home.buffer.index()])
    }

    pub(crate) fn storage_mut(&mut self, tensor: &Tensor) -> Result<&mut Storage> {
        self.storage(tensor)?;
        Ok(&mut self.storages[tensor.home.buffer.index()])
    }

    /// The trace's position when the tensor was made, and when a statement last named it. `None` if
    /// it is another trace's.
    pub fn history(&self, tensor: &Tensor) -> Option<(u32, Option<u32>)> {
        let storage = self.storage(tensor).ok()?;
        Some((storage.born, storage.last_mention))
    }

    /// Whether the view has the shape that its tensor was made with.
    pub fn has_own_shape(&self, tensor: &Tensor) -> bool {
        let kernel = self.builder.kernel();
        self.storage(tensor).is_ok() && {
            let label = &kernel.labels[kernel.buffer(tensor.home.buffer).label.index()];
            let sizes = tensor.axes.iter().map(|axis| axis.count as u64);
            label.shape.iter().copied().eq(sizes)
        }
    }

    pub fn is_argument(&self, tensor: &Tensor) -> Result<bool> {
        Ok(self.storage(tensor)?.is_argument)
    }

    /// Whether a transfer has written to it so far.
    pub fn is_written(&self, tensor: &Tensor) -> Result<bool> {
        Ok(self.storage(tensor)?.is_written)
    }

    /// An argument that is written becomes an output too.
    pub fn note_written(&mut self, tensor: &Tensor) -> Result<()> {
        self.storage_mut(tensor)?.is_written = true;
        let space = &self.builder.kernel().buffer(tensor.home.buffer).space;
        ensure!(
            !matches!(space, Space::Constant(_)),
            "a constant cannot be written"
        );
        Ok(())
    }

    /// `rows` partitions from `first` on, for an instruction that takes whole quadrants. The tile
    /// grows to have them.
    pub fn widened(&mut self, tile: &Tensor, rows: i64, first: i64) -> Result<Tensor> {
        self.storage(tile)?;
        let mut view = tile.clone();
        view.axes[0] = crate::Axis::run(rows);
        view.partition += first;
        let end = view.first_partition() + rows;
        ensure!(
            view.partition >= 0 && end <= PARTITIONS,
            "it needs partitions {} to {}, but the chip has {PARTITIONS}",
            view.first_partition(),
            end - 1
        );
        let buffer = self.builder.buffer_mut(tile.home.buffer);
        buffer.partitions = buffer.partitions.max(end as u8);
        Ok(view)
    }
}

fn start_at(tile: &mut Tensor, partition: i64) -> Result<()> {
    let rows = tile.rows();
    ensure!(
        (0..=PARTITIONS - rows).contains(&partition),
        "{rows} partitions from partition {partition} do not fit in {PARTITIONS}"
    );
    tile.home.first_partition = partition as u8;
    Ok(())
}
