//! The Tensor Engine: products and transposes.

use std::borrow::Cow;

use opentrn_backend::ir::{Dim, Op, View};
use opentrn_isa::{AffineTest, AluOp, Chip, Engine, Generation, Word, rules};

use crate::accumulation::{Issue, span};
use crate::fit::fits;
use crate::types::{self, DType, DType::*};
use crate::{Axes, Axis, Memory, Result, Shape, Tensor, Trace, Value, check};

const PARTITIONS: i64 = Chip::PARTITIONS as i64;
const QUADRANT: i64 = rules::QUADRANT as i64;
const BANK_BYTES: i64 = Chip::PSUM_BANK_BYTES as i64;
/// The narrowest first: fp8, then the types of 16 bits, then those of 32.
const FLOATS: [DType; 7] = [F8E4M3, F8E5M2, F8E4M3Fn, Bf16, F16, F32, F32r];
const ONLY_FROM_SBUF: &str = "the Tensor Engine reads only from there";

/// `tile_position` and `tile_size`, each empty if it is not given.
#[derive(Clone, Debug, Default)]
pub struct Tiling {
    pub position: Shape,
    pub size: Shape,
}

#[derive(Clone, Debug, Default)]
pub struct MatmulOptions {
    pub is_transpose: bool,
    pub accumulate: Option<bool>,
    pub double_row: bool,
    pub tiling: Tiling,
}

/// How the Tensor Engine takes a product's sources.
#[derive(Clone, Copy)]
pub enum Mode<'a> {
    Plain,
    /// Both are in planes.
    DoubleRow,
    /// Both are one run of packed values, with these scales.
    Scaled([&'a Tensor; 2]),
}

/// A run of packed elements as the IR takes it: fp8 value by value, and four of fp4 in a u16.
fn as_values(run: View, dtype: DType) -> View {
    let value = match dtype {
        F8E4M3FnX4 => F8E4M3Fn,
        F8E5M2X4 => F8E5M2,
        _ => return run,
    };
    let values = Dim::new(4 * run.elements() as u32, 1);
    run.typed(types::code(value)).with_dims([values].into())
}

/// Whether one instruction of the Tensor Engine can write it.
fn takes_one_product(dst: &Tensor) -> bool {
    let (low, high) = span(dst);
    rules::is_in_one_bank(low, high) && fits(&dst.loops(), 3)
}

impl Trace {
    /// 128 by 128, made once in each loop.
    pub fn identity(&mut self, dtype: DType) -> Result<Tensor> {
        if let Some(matrix) = self.remembered("identity", dtype) {
            return Ok(matrix.clone());
        }
        let matrix = self.tile(&[PARTITIONS; 2], dtype, 0)?;
        self.remember("identity", &matrix);
        self.fill(&matrix, &Value::integer(1), Some(Engine::Pool))?;
        let diagonal = Op::AffineSelect {
            src: self.source(&matrix, 2)?,
            dst: self.target(&matrix, 2)?,
            base: 0,
            partition_step: -1,
            ramp: [Dim::new(PARTITIONS as u32, 1)].into(),
            test: AffineTest::Eq,
            fill: Word(0),
        };
        self.emit(diagonal, None)?;
        Ok(matrix)
    }

    /// The rules of place and size. In a partition, each source has `depth` contracted elements for
    /// each row or column of the product.
    pub fn check_product(
        &self,
        dst: &Tensor,
        [stationary, moving]: [&Tensor; 2],
        depth: i64,
        tiling: &Tiling,
    ) -> Result<()> {
        ensure!(
            dst.in_psum(),
            "`dst` is in SBUF, but must be in PSUM: the Tensor Engine writes only there"
        );
        check::same_partitions(named![stationary, moving])?;
        let rows = stationary.elements() / depth;
        let columns = moving.elements() / depth;
        let most = match self.is_at_least(Generation::Trn3) {
            true => i64::from(Chip::PSUM_BYTES) / dst.type_size(),
            false => BANK_BYTES / i64::from(rules::PSUM_CELL_BYTES),
        };
        ensure!(
            rows <= PARTITIONS && columns <= most,
            "`stationary` has {rows} free elements and `moving` has {columns}, but they can have \
             at most {PARTITIONS} and {most} on {}",
            self.chip().name
        );
        ensure!(
            dst.rows() == rows && dst.elements() == columns,
            "`dst` is {}, but the matmul of {} and {} is ({rows}, {columns})",
            dst.shape(),
            stationary.shape(),
            moving.shape()
        );
        check::lists(dst, None, named![stationary, moving])?;
        let Tiling { position, size } = tiling;
        ensure!(
            position.iter().all(|&start| start == 0)
                || !(dst.is_listed() || stationary.is_listed() || moving.is_listed()),
            "`tile_position` is {position}, but must be (0, 0) where an operand is an \
             `.indirect()` view"
        );
        ensure!(
            position.is_empty() == size.is_empty(),
            "`tile_position` and `tile_size` must be given together"
        );
        if size.is_empty() {
            return Ok(());
        }
        let sizes = &[32, 64, 128][usize::from(!self.is_at_least(Generation::Trn2))..];
        ensure!(
            position.len() == 2 && size.len() == 2 && size.iter().all(|each| sizes.contains(each)),
            "`tile_position` and `tile_size` are pairs, and on {} each size is one of {}",
            self.chip().name,
            Shape::from_iter(sizes.iter().copied())
        );
        let is_placed =
            |n: usize| position[n] % size[n] == 0 && (0..PARTITIONS).contains(&position[n]);
        ensure!(
            is_placed(0) && is_placed(1),
            "`tile_position` is {position}, but must be a multiple of {size} below {PARTITIONS}"
        );
        ensure!(
            stationary.rows() <= size[0] && rows <= size[1],
            "`stationary` is {}, which does not fit in `tile_size`, {size}",
            stationary.shape()
        );
        Ok(())
    }

    fn check_double_row(
        &self,
        dst: &Tensor,
        [stationary, moving]: [&Tensor; 2],
        tiling: &Tiling,
    ) -> Result<()> {
        self.needs(rules::DOUBLE_ROW_SINCE, "`double_row`")?;
        let is_allowed = |&dtype: &DType| rules::has_double_row(types::code(dtype));
        let allowed: smallvec::SmallVec<[DType; 4]> =
            FLOATS.into_iter().filter(is_allowed).collect();
        check::typed(&allowed, named![stationary, moving])?;
        let has_two_planes = |tile: &Tensor| tile.axes.get(1).is_some_and(|axis| axis.count == 2);
        ensure!(
            has_two_planes(stationary) && has_two_planes(moving),
            "with `double_row`, dimension 1 must be 2, but the shapes are {} and {}",
            stationary.shape(),
            moving.shape()
        );
        ensure!(
            tiling
                .size
                .last()
                .is_none_or(|&columns| columns == PARTITIONS),
            "`double_row` cannot be combined with column tiling"
        );
        ensure!(
            rules::double_row_may_start_at(dst.first_partition() as u32),
            "with `double_row`, `dst` must start at partition 0"
        );
        Ok(())
    }

    pub fn nc_matmul(
        &mut self,
        dst: &Tensor,
        stationary: &Tensor,
        moving: &Tensor,
        options: &MatmulOptions,
    ) -> Result<()> {
        check::on_chip(named![dst, stationary, moving])?;
        check::in_sbuf(ONLY_FROM_SBUF, named![stationary, moving])?;
        let double_row = options.double_row;
        if double_row {
            self.check_double_row(dst, [stationary, moving], &options.tiling)?;
        }
        let depth = 1 + i64::from(double_row);
        self.check_product(dst, [stationary, moving], depth, &options.tiling)?;
        if options.is_transpose {
            check::not_listed(named![moving])?;
        }
        for listed in [
            ("stationary.indirect()", stationary),
            ("moving.indirect()", moving),
        ] {
            if listed.1.is_listed() {
                check::typed(&FLOATS[..5], &[listed])?;
            }
        }
        let stationary = &*self.gather(stationary, QUADRANT)?;
        let moving = &*self.gather(moving, QUADRANT)?;
        if options.is_transpose && self.chip().transpose_mode && dst.dtype == stationary.dtype {
            return self.transpose_by(dst, stationary, moving, double_row);
        }
        check::typed(&FLOATS, named![stationary, moving])?;
        let codes = [stationary, moving].map(|tile| types::code(tile.dtype));
        let results = rules::product_types(self.chip(), codes[0]);
        if !results.contains(&types::code(dst.dtype)) {
            let is_allowed = |&dtype: &DType| results.contains(&types::code(dtype));
            let allowed = Vec::from_iter(FLOATS.into_iter().rev().filter(is_allowed));
            check::typed(&allowed, named![dst])?;
        }
        // The two e4m3 types have one code.
        let is_mixed = codes[0] == codes[1] && stationary.dtype != moving.dtype;
        ensure!(
            rules::can_multiply(codes[0], codes[1]) && !is_mixed,
            "the Tensor Engine cannot multiply {} by {}",
            stationary.type_name(),
            moving.type_name()
        );
        if stationary.dtype == F8E4M3Fn || moving.dtype == F8E4M3Fn {
            self.needs(Generation::Trn3, "float8_e4m3fn")?;
        }
        self.note_e4m3(&[stationary, moving])?;
        if double_row {
            let partition = stationary.first_partition();
            let stationary = self.in_planes(stationary, partition)?;
            let moving = self.in_planes(moving, partition)?;
            return self.multiply(
                dst,
                [&stationary, &moving],
                options.accumulate,
                Mode::DoubleRow,
            );
        }
        let accumulate = if options.is_transpose {
            Some(false)
        } else {
            options.accumulate
        };
        self.multiply(dst, [stationary, moving], accumulate, Mode::Plain)
    }

    /// A double-row source as the array takes it: two contiguous planes, suitably far apart.
    fn in_planes<'a>(&mut self, tile: &'a Tensor, partition: i64) -> Result<Cow<'a, Tensor>> {
        if tile.is_direct()
            && tile.first_partition() == partition
            && tile.part(1, 0, 1).is_contiguous()
            && rules::planes_fit(tile.axes[1].step)
        {
            return Ok(Cow::Borrowed(tile));
        }
        let count = tile.elements() / 2;
        let step = (count as u64).next_multiple_of(rules::PLANE_ALIGNMENT.into()) as i64;
        let room = self.tile(&[tile.rows(), 2 * step], tile.dtype, partition)?;
        let planes = room.with_loops(&[Axis::new(2, step), Axis::run(count)], 0);
        self.copy(&planes, tile, None)?;
        Ok(Cow::Owned(planes))
    }

    /// `nc_matmul` on operands that suit it.
    pub fn multiply(
        &mut self,
        dst: &Tensor,
        sources: [&Tensor; 2],
        accumulate: Option<bool>,
        mode: Mode,
    ) -> Result<()> {
        if !dst.is_direct() {
            let is_again = std::mem::replace(&mut self.storage_mut(dst)?.has_moved_product, true);
            ensure!(
                accumulate.is_some() || !is_again,
                "a second matmul into a tile at a run-time index is not supported without \
                 `accumulate`, since only the run knows whether it meets the first"
            );
            let product = self.psum_like(dst, dst.dtype)?;
            self.multiply(&product, sources, Some(false), mode)?;
            if accumulate == Some(true) {
                let old = self.gather(dst, QUADRANT)?;
                let old = self.copied(&old, None, None)?;
                self.combine(&product, &product, &old, AluOp::Add, None)?;
            }
            return self.copy(dst, &product, None);
        }
        let (low, high) = span(dst);
        let loops = dst.loops();
        let is_in_one_bank = rules::is_in_one_bank(low, high);
        if !is_in_one_bank || !fits(&loops, 3) {
            ensure!(
                is_in_one_bank || self.is_at_least(Generation::Trn3),
                "`dst` crosses a boundary between PSUM banks, which have {BANK_BYTES} bytes each"
            );
            return self.multiply_by_banks(dst, sources, accumulate, mode);
        }
        let [weights, moving] = self.sources(sources[0], sources[1], 3)?;
        let issue = self.plan_product(dst, accumulate)?;
        let held = match issue {
            Issue::Restore => Some(self.copied(dst, None, None)?),
            Issue::Begin | Issue::Add => None,
        };
        let mut operands = [weights, moving];
        let mut scales = Vec::new();
        if let Mode::Scaled(both) = mode {
            for n in 0..2 {
                operands[n] = as_values(operands[n], sources[n].dtype);
                scales.push(self.region(both[n], &[Axis::run(both[n].elements())])?);
            }
        }
        let [weights, moving] = operands;
        let op = Op::Matmul {
            dst: self.view(dst, &loops)?,
            weights,
            moving,
            begin: issue != Issue::Add,
            double_row: matches!(mode, Mode::DoubleRow),
            scales,
        };
        self.emit(op, None)?;
        if let Some(held) = held {
            self.combine(dst, dst, &held, AluOp::Add, None)?;
            self.note_restored(dst)?;
        }
        Ok(())
    }

    /// Takes the outermost loop of `dst` apart.
    fn multiply_by_banks(
        &mut self,
        dst: &Tensor,
        [stationary, moving]: [&Tensor; 2],
        accumulate: Option<bool>,
        mode: Mode,
    ) -> Result<()> {
        let mut loops = dst.loops();
        ensure!(!loops.is_empty(), "the access pattern reaches outside PSUM");
        let Axis { count, step } = loops[0];
        let double_row = matches!(mode, Mode::DoubleRow);
        let moving = match double_row {
            true => Cow::Borrowed(moving),
            false => self.packed(moving)?,
        };
        let each = dst.elements() / count;
        let step_bytes = step.saturating_mul(dst.type_size());
        let mut done = 0;
        while done < count {
            let rounds = if loops.len() > 1 || step < 1 || step_bytes > BANK_BYTES {
                1
            } else {
                let left =
                    BANK_BYTES - (dst.first_byte() + done * step_bytes).rem_euclid(BANK_BYTES);
                (count - done).min((left + step_bytes - 1) / step_bytes)
            };
            loops[0].count = rounds;
            let mut columns = Axes::from_iter(double_row.then(|| moving.axes[1]));
            columns.push(Axis::run(rounds * each));
            let part = dst.with_loops(&loops, done.saturating_mul(step));
            let columns = moving.with_loops(&columns, done * each);
            let their_scales;
            let mode = match mode {
                Mode::Scaled([of_weights, of_moving]) => {
                    their_scales = of_moving.part(1, done * each, rounds * each);
                    Mode::Scaled([of_weights, &their_scales])
                }
                _ => mode,
            };
            self.multiply(&part, [stationary, &columns], accumulate, mode)?;
            done += rounds;
        }
        Ok(())
    }

    fn psum_like(&mut self, tile: &Tensor, dtype: DType) -> Result<Tensor> {
        self.tile_in(Memory::Psum, &tile.shape(), dtype, tile.first_partition())
    }

    /// `nc_matmul` in transpose mode, with the kernel's own matrix of ones and zeros.
    fn transpose_by(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        moving: &Tensor,
        double_row: bool,
    ) -> Result<()> {
        ensure!(
            !double_row && moving.elements() == moving.rows(),
            "with `is_transpose`, `moving` must be square and of single rows, but it is {}",
            moving.shape()
        );
        let dtype = as_float(dst.dtype);
        let selection = match moving.dtype == dtype {
            true => Cow::Borrowed(moving),
            false => Cow::Owned(self.copied(moving, Some(dtype), None)?),
        };
        match dtype == dst.dtype {
            true => self.move_bits(dst, data, &selection),
            false => self.move_bits(&dst.recast(dtype)?, &data.recast(dtype)?, &selection),
        }
    }

    fn move_bits(&mut self, dst: &Tensor, data: &Tensor, selection: &Tensor) -> Result<()> {
        let is_aligned = dst.first_byte() % i64::from(rules::PSUM_CELL_BYTES) == 0;
        if !dst.is_direct() || !is_aligned || !takes_one_product(dst) {
            let plain = self.psum_like(dst, dst.dtype)?;
            self.move_bits(&plain, data, selection)?;
            return self.copy(dst, &plain, None);
        }
        let [src, identity] = self.sources(data, selection, 3)?;
        let op = Op::Transpose {
            dst: self.view(dst, &dst.loops())?,
            src,
            identity,
        };
        self.emit(op, None)?;
        self.note_transposed(dst)
    }

    pub fn nc_transpose(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        engine: Option<Engine>,
    ) -> Result<()> {
        check::on_chip(named![dst, data])?;
        ensure!(
            dst.rows() == data.elements() && dst.elements() == data.rows(),
            "`dst` is {}, but the transpose of {} is ({}, {})",
            dst.shape(),
            data.shape(),
            data.elements(),
            data.rows()
        );
        if self.chip().transpose_mode || dst.dtype != F32 || !dst.in_psum() {
            check::same_dtype(named![dst, data])?;
        }
        let is_small = dst.rows().max(data.rows()) <= QUADRANT;
        let suits_vector = is_small && (dst.in_sbuf() || data.in_psum());
        match engine.map_or(suits_vector, |engine| engine == Engine::Dve) {
            true => self.transpose_on_vector_engine(dst, data),
            false => self.transpose_on_tensor_engine(dst, data),
        }
    }

    fn transpose_on_tensor_engine(&mut self, dst: &Tensor, data: &Tensor) -> Result<()> {
        check::in_sbuf(ONLY_FROM_SBUF, named![data])?;
        ensure!(
            dst.in_psum(),
            "`dst` must be in PSUM: only the Tensor Engine transposes {}, past the Vector \
             Engine's 32 by 32",
            data.shape()
        );
        let first = data.first_partition();
        let rows = data.rows();
        ensure!(
            dst.rows() <= PARTITIONS && first >= 0 && first + rows <= PARTITIONS,
            "the Tensor Engine transposes at most {PARTITIONS} by {PARTITIONS}, not {}",
            data.shape()
        );
        let diagonal = |matrix: Tensor| matrix.part(0, first, rows).part(1, first, rows);
        if self.chip().transpose_mode {
            let dtype = as_float(data.dtype);
            let identity = diagonal(self.identity(dtype)?);
            return self.move_bits(&dst.recast(dtype)?, &data.recast(dtype)?, &identity);
        }
        // A product with the identity, whose result is fp32.
        let data = match FLOATS.contains(&data.dtype) {
            true => Cow::Borrowed(data),
            false => Cow::Owned(self.copied(data, Some(F32), None)?),
        };
        let product = match dst.dtype {
            F32 => Cow::Borrowed(dst),
            _ => Cow::Owned(self.psum_like(dst, F32)?),
        };
        let identity = diagonal(self.identity(data.dtype)?);
        self.multiply(&product, [&data, &identity], Some(false), Mode::Plain)?;
        match product {
            Cow::Borrowed(_) => self.note_overwritten(dst),
            Cow::Owned(product) => self.copy(dst, &product, None),
        }
    }

    fn transpose_on_vector_engine(&mut self, dst: &Tensor, data: &Tensor) -> Result<()> {
        let rows = data.rows();
        let columns = data.elements();
        ensure!(
            rows.max(columns) <= QUADRANT,
            "the Vector Engine transposes at most {QUADRANT} by {QUADRANT}, not {}",
            data.shape()
        );
        if rows.min(columns) == QUADRANT && dst.dtype == data.dtype {
            let op = Op::BlockTranspose {
                src: self.source(data, 4)?,
                dst: self.target(dst, 4)?,
            };
            return self.emit(op, None);
        }
        let block = self.tile(&[QUADRANT; 2], data.dtype, 0)?;
        let turned = self.tile(&[QUADRANT; 2], data.dtype, 0)?;
        self.fill(&block.recast(U8)?, &Value::integer(0), None)?;
        self.copy(&block.part(0, 0, rows).part(1, 0, columns), data, None)?;
        self.transpose_on_vector_engine(&turned, &block)?;
        self.copy(dst, &turned.part(0, 0, columns).part(1, 0, rows), None)
    }
}

/// Transpose mode moves bits, but only those of floats.
fn as_float(dtype: DType) -> DType {
    match dtype.size() {
        _ if FLOATS.contains(&dtype) => dtype,
        1 => F8E5M2,
        2 => Bf16,
        _ => F32,
    }
}
