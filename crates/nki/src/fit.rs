//! Tensors as operands of the engines' instructions.
//!
//! An instruction walks an operand in a few loops of 16 bits each, at an address that it knows. A
//! source that it cannot walk is first copied to a temporary tile. A destination is replaced by one,
//! which is copied out after the next statement. So the order is always sources, then destinations,
//! then the statement, with nothing else emitted after the first destination.

use std::borrow::Cow;

use opentrn_backend::ir::{Column, Dim, Dims, Op, Region, Scalar, View};
use opentrn_isa::{Engine, rules};
use smallvec::SmallVec;

use crate::layout::{merged, reach, rounds, split_long};
use crate::types::{self, DType};
use crate::{Axes, Axis, Result, Tensor, Trace, Value, check};

const MOST_COUNT: i64 = rules::MOST_COUNT as i64;

/// Whether an instruction that has so many loops can make this walk.
pub(crate) fn fits(loops: &[Axis], most: usize) -> bool {
    let is_countable = |axis: &Axis| rules::is_countable(axis.count as u64, axis.step);
    loops.len() <= most && loops.iter().all(is_countable)
}

/// The walk in the fewest loops that an instruction can count, if there are any.
pub fn countable(loops: &[Axis]) -> Option<Axes> {
    let forms = [merged(loops.iter().copied()), Axes::from_slice(loops)];
    forms.into_iter().find(|form| fits(form, Dims::MAX))
}

impl Tensor {
    /// Whether an instruction that has so many loops takes it as it is.
    pub fn is_walkable(&self, most_loops: usize) -> bool {
        self.is_direct() && fits(&self.loops(), most_loops)
    }

    /// The walk within a partition in the fewest loops, with counts of 16 bits where they divide.
    pub(crate) fn loops(&self) -> Axes {
        let mut loops = merged(self.free_axes().iter().copied());
        split_long(&mut loops, MOST_COUNT, rules::MOST_STEP.into());
        loops
    }

    /// The same elements of each partition, from the last to the first.
    pub fn backwards(&self) -> Tensor {
        let loops = self.loops();
        let (low, high) = reach(loops.iter().copied());
        let reversed = Axes::from_iter(loops.iter().map(|axis| Axis::new(axis.count, -axis.step)));
        self.with_loops(&reversed, low + high)
    }
}

/// The part of a tensor's allocation at which a walk starts.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub partition: i64,
    pub partitions: i64,
    pub element: i64,
}

impl Start {
    fn of(tensor: &Tensor) -> Start {
        Start {
            partition: tensor.partition,
            partitions: if tensor.on_chip() { tensor.rows() } else { 1 },
            element: tensor.start,
        }
    }
}

fn dims(loops: &[Axis]) -> Result<SmallVec<[Dim; 4]>> {
    let dim = |&Axis { count, step }: &Axis| match (count.try_into(), step.try_into()) {
        (Ok(count), Ok(step)) => Ok(Dim::new(count, step)),
        (Ok(1), _) => Ok(Dim::new(1, 1)),
        _ => refuse!("{count} elements that lie {step} apart are past what one transfer can count"),
    };
    loops.iter().map(dim).collect()
}

impl Trace {
    /// The first element of a walk, which is checked to stay within its tensor.
    fn locate(&mut self, tensor: &Tensor, start: Start, loops: &[Axis]) -> Result<Column> {
        self.storage_mut(tensor)?.last_mention = Some(self.position());
        let first_partition = i64::from(tensor.home.first_partition) + start.partition;
        if tensor.is_pattern {
            let (low, high) = reach(loops.iter().copied());
            let [low, high] = [low, high].map(|far| start.element.saturating_add(far));
            let place = match tensor.on_chip() {
                true => "each partition of the tile",
                false => "the tensor",
            };
            ensure!(
                low >= 0 && high < tensor.row(),
                "the access pattern {:?} reaches elements {low} to {high}, but {place} has {}",
                tensor.pattern(),
                tensor.row()
            );
            let buffer = self.builder.kernel().buffer(tensor.home.buffer);
            let rows = i64::from(buffer.partitions - tensor.home.first_partition);
            let last = start.partition.saturating_add(start.partitions - 1);
            ensure!(
                start.partition >= 0 && last < rows,
                "the access pattern {:?} reaches partition {}, but the tile has {rows}",
                tensor.pattern(),
                if start.partition < 0 {
                    start.partition
                } else {
                    last
                }
            );
            ensure!(
                i64::from(tensor.home.shift) % tensor.type_size() == 0,
                "the tile's address is not aligned for {}",
                tensor.type_name()
            );
        }
        Ok(View {
            buffer: tensor.home.buffer,
            dtype: types::code(tensor.dtype),
            first_partition: first_partition as u8,
            partitions: start.partitions as u8,
            offset: (i64::from(tensor.home.shift) + start.element * tensor.type_size()) as u64,
            dims: (),
        })
    }

    /// A walk in up to four loops from the tensor's first element, in all of its partitions.
    pub(crate) fn view(&mut self, tensor: &Tensor, loops: &[Axis]) -> Result<View> {
        let first = self.locate(tensor, Start::of(tensor), loops)?;
        match Dims::new(&dims(loops)?) {
            Some(dims) => Ok(first.with_dims(dims)),
            None => refuse!(
                "the access pattern {:?} has too many loops",
                tensor.pattern()
            ),
        }
    }

    /// As [`Trace::view`], in any number of loops.
    pub fn region(&mut self, tensor: &Tensor, loops: &[Axis]) -> Result<Region> {
        self.region_from(tensor, Start::of(tensor), loops)
    }

    pub(crate) fn region_from(
        &mut self,
        tensor: &Tensor,
        start: Start,
        loops: &[Axis],
    ) -> Result<Region> {
        let first = self.locate(tensor, start, loops)?;
        Ok(first.with_dims(dims(loops)?.into_vec()))
    }

    /// A temporary tile is contiguous, so only its size can be in the way.
    fn temporary(&mut self, tile: &Tensor, most_loops: usize) -> Result<View> {
        let loops = tile.loops();
        ensure!(
            fits(&loops, most_loops),
            "one instruction cannot count the elements of shape {}; work on it in parts",
            tile.shape()
        );
        self.view(tile, &loops)
    }

    /// A tile that an instruction with so many loops reads.
    pub fn source(&mut self, tile: &Tensor, most_loops: usize) -> Result<View> {
        let loops = tile.loops();
        if tile.is_direct() && fits(&loops, most_loops) {
            return self.view(tile, &loops);
        }
        let copy = self.copied(tile, None, None)?;
        self.temporary(&copy, most_loops)
    }

    /// Two tiles that one instruction combines. The second is moved if they do not line up.
    pub fn sources(&mut self, a: &Tensor, b: &Tensor, most_loops: usize) -> Result<[View; 2]> {
        // One that is copied lands in SBUF, at the partition where it was.
        let start = |tile: &Tensor| {
            let stays = tile.in_psum() && tile.is_walkable(most_loops);
            let memory = match stays {
                true => opentrn_isa::Memory::Psum,
                false => opentrn_isa::Memory::Sbuf,
            };
            (memory, tile.first_partition() as u32)
        };
        let b = match rules::sources_line_up(start(a), start(b)) {
            true => Cow::Borrowed(b),
            false => Cow::Owned(self.copied(b, None, Some(a.first_partition()))?),
        };
        Ok([self.source(a, most_loops)?, self.source(&b, most_loops)?])
    }

    /// A tile that the next statement writes.
    pub fn target(&mut self, tile: &Tensor, most_loops: usize) -> Result<View> {
        self.destination(tile, most_loops, false)
    }

    /// A tile of which the next statement writes only some elements.
    pub fn updated(&mut self, tile: &Tensor, most_loops: usize) -> Result<View> {
        self.destination(tile, most_loops, true)
    }

    fn destination(&mut self, tile: &Tensor, most_loops: usize, keeps: bool) -> Result<View> {
        let loops = tile.loops();
        if tile.is_direct() && fits(&loops, most_loops) {
            self.note_overwritten(tile)?;
            return self.view(tile, &loops);
        }
        let stand_in = match keeps {
            true => self.copied(tile, None, None)?,
            false => self.tile(&tile.shape(), tile.dtype, tile.first_partition())?,
        };
        let view = self.temporary(&stand_in, most_loops)?;
        self.pending.push((tile.clone(), stand_in));
        Ok(view)
    }

    /// The tile, if any, into which an instruction on `like` reads out its accumulator.
    pub fn total(
        &mut self,
        name: &str,
        tile: Option<&Tensor>,
        like: &Tensor,
    ) -> Result<Option<View>> {
        let read_out = |tile| check::column(name, tile, like).and_then(|()| self.target(tile, 1));
        tile.map(read_out).transpose()
    }

    /// A contiguous copy in SBUF: by default of the same type, and from the same partition.
    pub fn copied(
        &mut self,
        tile: &Tensor,
        dtype: Option<DType>,
        first_partition: Option<i64>,
    ) -> Result<Tensor> {
        let first_partition = first_partition.unwrap_or(tile.first_partition());
        let copy = self.tile(&tile.shape(), dtype.unwrap_or(tile.dtype), first_partition)?;
        self.copy(&copy, tile, None)?;
        Ok(copy)
    }

    /// The tile itself if it is direct, contiguous and in SBUF, or else such a copy.
    pub fn packed<'a>(&mut self, tile: &'a Tensor) -> Result<Cow<'a, Tensor>> {
        if tile.is_direct() && tile.in_sbuf() && tile.is_contiguous() {
            return Ok(Cow::Borrowed(tile));
        }
        self.copied(tile, None, None).map(Cow::Owned)
    }

    /// Between any two views on the chip that have the same size.
    pub fn copy(&mut self, dst: &Tensor, src: &Tensor, engine: Option<Engine>) -> Result<()> {
        if dst.dtype != src.dtype {
            self.note_e4m3(&[dst, src])?;
        }
        if !dst.is_direct() || !src.is_direct() {
            return self.copy_indirect(dst, src);
        }
        let [dst_loops, src_loops] = [dst, src].map(Tensor::loops);
        if fits(&dst_loops, Dims::MAX) && fits(&src_loops, Dims::MAX) {
            self.note_overwritten(dst)?;
            let op = Op::Copy {
                dst: self.view(dst, &dst_loops)?,
                src: self.view(src, &src_loops)?,
            };
            return self.emit(op, engine);
        }
        if dst.is_contiguous() && !fits(&src_loops, Dims::MAX) {
            self.in_parts(src, dst, |trace, src, dst| trace.copy(dst, src, None))
        } else if src.is_contiguous() {
            self.in_parts(dst, src, |trace, dst, src| trace.copy(dst, src, None))
        } else {
            let plain = self.copied_in_parts(src)?;
            self.copy(dst, &plain, None)
        }
    }

    /// As [`Trace::copied`], where the copy itself may be too long to count.
    fn copied_in_parts(&mut self, tile: &Tensor) -> Result<Tensor> {
        let copy = self.tile(&tile.shape(), tile.dtype, tile.first_partition())?;
        self.in_parts(tile, &copy, |trace, src, dst| trace.copy(dst, src, None))?;
        Ok(copy)
    }

    /// Takes the outermost loop of `awkward` apart, with the matching runs of the contiguous `plain`.
    fn in_parts(
        &mut self,
        awkward: &Tensor,
        plain: &Tensor,
        visit: fn(&mut Trace, &Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut loops = awkward.loops();
        let Axis { count, step } = loops[0];
        let inner = rounds(&loops[1..]);
        let is_only_long = loops.len() == 1 && rules::is_countable(2, step);
        let chunk = if is_only_long { MOST_COUNT } else { 1 };
        for done in (0..count).step_by(chunk as usize) {
            loops[0].count = chunk.min(count - done);
            let run = Axis::run(loops[0].count * inner);
            let part = awkward.with_loops(&loops, done.saturating_mul(step));
            visit(self, &part, &plain.with_loops(&[run], done * inner))?;
        }
        Ok(())
    }

    /// A number, or a tile with one element in each partition of `like`, as the instruction's
    /// `dtype`. With none, a number is fp32 and a tile may have any type.
    pub fn scalar(
        &mut self,
        name: &str,
        value: &Value,
        like: &Tensor,
        dtype: Option<DType>,
    ) -> Result<Scalar> {
        let tile = match value {
            Value::Tensor(tile) => *tile,
            Value::Number(number) if dtype.is_some_and(types::is_word) => {
                return types::bits_of(*number, DType::U32).map(Scalar::bits);
            }
            Value::Number(number) => return Ok(Scalar::Immediate(number.as_fp32())),
            _ => refuse!("`{name}` must be a number or a tile, not {value}"),
        };
        check::column(name, tile, like)?;
        self.note_e4m3(&[tile])?;
        let converted = match dtype.filter(|&wanted| wanted != tile.dtype) {
            None => Cow::Borrowed(tile),
            Some(wanted) if types::is_word(wanted) && types::is_word(tile.dtype) => {
                Cow::Owned(tile.recast(wanted)?)
            }
            Some(wanted) => {
                if wanted == DType::F32 {
                    check::typed(&[DType::F32], &[(name, tile)])?;
                }
                Cow::Owned(self.copied(tile, dtype, None)?)
            }
        };
        let column = self.packed(&converted)?;
        Ok(self.locate(&column, Start::of(&column), &[])?.into())
    }

    /// A run-time value as one 32-bit integer at the start of a quadrant of SBUF.
    pub fn word(&mut self, value: &Tensor) -> Result<Tensor> {
        ensure!(
            value.size() == 1,
            "a run-time index or count must have one element, not shape {}",
            value.shape()
        );
        let mut word = value.clone();
        if !value.on_chip() || !rules::may_start_at(value.first_partition() as u32, 1) {
            ensure!(
                !value.in_psum(),
                "a run-time index in PSUM must lie at a multiple of 32 partitions"
            );
            word = self.tile(&[1, 1], value.dtype, 0)?;
            self.transfer(&word, value)?;
        }
        match types::is_word(word.dtype) {
            true => self.packed(&word).map(Cow::into_owned),
            false => self.copied(&word, Some(DType::I32), None),
        }
    }
}
