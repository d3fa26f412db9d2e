//! The functions of `nki.language` that make their own result.

use std::borrow::Cow;

use opentrn_backend::ir::Function;
use opentrn_isa::{AluOp, Chip, rules};
use smallvec::SmallVec;

use super::{Activation, AluStage, DmaOptions, MatmulOptions};
use crate::layout::largest_factor;
use crate::types::{self, DType};
use crate::{Axis, Memory, NumberKind, Result, Shape, Tensor, Trace, Value, check};

/// The most elements in the one partition of a tile that fills a tensor in HBM: long enough for a
/// transfer's full speed, and a small part of SBUF.
const FILL_RUN: i64 = 4096;

impl Tensor {
    /// The most precise of the tiles' types: a float before an integer, then the widest.
    pub fn promoted(tiles: &[&Tensor]) -> Option<DType> {
        let dtypes = || tiles.iter().map(|tile| tile.dtype);
        let is_half = |dtype| matches!(dtype, DType::F16 | DType::Bf16);
        let widest = dtypes().max_by_key(|&dtype| (types::is_float(dtype), dtype.size()))?;
        let mixes_halves = dtypes().all(is_half) && dtypes().any(|dtype| dtype != widest);
        Some(if mixes_halves { DType::F32 } else { widest })
    }

    /// The shape to which tiles broadcast. One of lower rank gets its new dimensions after the first.
    pub fn common_shape(tiles: &[&Tensor]) -> Result<Shape> {
        let Some(rank) = tiles.iter().map(|tile| tile.rank()).max() else {
            refuse!("at least one operand must be a tile");
        };
        let mut shape: Shape = std::iter::repeat_n(1, rank).collect();
        for tile in tiles {
            for (common, axis) in shape.0.iter_mut().zip(&tile.with_rank(rank).axes) {
                ensure!(
                    *common == 1 || axis.count == 1 || *common == axis.count,
                    "the shapes {} cannot be broadcast together",
                    Vec::from_iter(tiles.iter().map(|tile| tile.shape().to_string())).join(" and ")
                );
                *common = axis.count.max(*common);
            }
        }
        Ok(shape)
    }

    fn with_rank(&self, rank: usize) -> Cow<'_, Tensor> {
        let mut tile = Cow::Borrowed(self);
        while tile.rank() < rank {
            tile.to_mut().axes.insert(1, Axis::new(1, 0));
        }
        tile
    }

    fn has_shape(&self, shape: &[i64]) -> bool {
        (self.axes.iter().map(|axis| axis.count)).eq(shape.iter().copied())
    }
}

impl Trace {
    pub fn load(&mut self, src: &Tensor, dtype: Option<DType>) -> Result<Tensor> {
        check::in_hbm(named![src])?;
        let tile = self.tile(&src.shape(), dtype.unwrap_or(src.dtype), 0)?;
        self.dma_copy(&tile, src, DmaOptions::default())?;
        Ok(tile)
    }

    pub fn store(&mut self, dst: &Tensor, value: &Tensor) -> Result<()> {
        check::in_hbm(named![dst])?;
        check::not_empty(named![value])?;
        check::in_sbuf("use nl.copy first", named![value])?;
        self.dma_copy(dst, value, DmaOptions::default())
    }

    /// `dst[...] = value`
    pub fn assign(&mut self, dst: &Tensor, value: &Value) -> Result<()> {
        match value {
            Value::Number(_) if dst.on_chip() => self.fill(dst, value, None),
            Value::Number(_) => {
                check::not_empty(named![dst])?;
                let run = largest_factor(dst.size(), FILL_RUN);
                let row = self.tile(&[1, run], dst.dtype, 0)?;
                self.fill(&row, value, None)?;
                let repeated = [Axis::new(dst.size() / run, 0), Axis::run(run)];
                self.transfer(dst, &row.with_loops(&repeated, 0))
            }
            Value::Tensor(src) if dst.on_chip() && src.on_chip() => {
                self.tensor_copy(dst, src, None)
            }
            Value::Tensor(src) => self.dma_copy(dst, src, DmaOptions::default()),
            _ => refuse!("`value` must be a tensor, not {value}"),
        }
    }

    /// A new tile of SBUF with the shape of `x`, and by default its type.
    pub fn like(&mut self, x: &Tensor, dtype: Option<DType>) -> Result<Tensor> {
        check::on_chip(named![x])?;
        self.tile(&x.shape(), dtype.unwrap_or(x.dtype), 0)
    }

    /// `nl.copy`
    pub fn duplicate(&mut self, x: &Tensor, dtype: Option<DType>) -> Result<Tensor> {
        let result = self.like(x, dtype)?;
        self.tensor_copy(&result, x, None)?;
        Ok(result)
    }

    /// `nl.exp` and its like.
    pub fn unary(
        &mut self,
        function: Function,
        x: &Tensor,
        dtype: Option<DType>,
    ) -> Result<Tensor> {
        let result = self.like(x, dtype)?;
        self.activate(&result, x, &Activation::of(function))?;
        Ok(result)
    }

    /// For `nl.add` and its like, where it is the kernel that calls them.
    pub fn check_portable(&mut self, op: AluOp, x: &Value, y: &Value) {
        match op {
            AluOp::Divide => self.not_portable("nl-divide"),
            AluOp::Mod => self.not_portable("nl-mod"),
            AluOp::Pow if y.number().is_some() => self.not_portable("scalar-power"),
            _ => {}
        }
        if let (Value::Tensor(x), Value::Tensor(y)) = (x, y)
            && !x.has_shape(&y.shape())
        {
            self.not_portable("broadcast");
        }
    }

    /// `x op y` in a new tile, where either may be a number, and tiles are broadcast.
    pub fn compute(
        &mut self,
        op: AluOp,
        x: Value,
        y: Value,
        dtype: Option<DType>,
    ) -> Result<Tensor> {
        use AluOp::*;
        let mut tiles = SmallVec::<[&Tensor; 2]>::new();
        let mut has_float = false;
        for (name, value) in [("x", &x), ("y", &y)] {
            match value {
                Value::Number(number) => has_float |= number.kind == NumberKind::Float,
                Value::Tensor(tile) => {
                    check::on_chip(&[(name, tile)])?;
                    tiles.push(tile);
                }
                _ => refuse!("`{name}` must be a tile, not {value}"),
            }
        }
        let shape = Tensor::common_shape(&tiles)?;
        let is_fractional = has_float && matches!(op, Divide | Add | Subtract | Multiply | Pow);
        let natural =
            Tensor::promoted(&tiles).filter(|&own| !(is_fractional && types::is_integer(own)));
        let result = self.tile(&shape, dtype.or(natural).unwrap_or(DType::F32), 0)?;
        self.needs(op.since(), "it")?;
        let is_out_of_reach = |tile: &&Tensor| {
            tile.in_psum() && rules::only_engine(op).is_some_and(|only| !rules::reaches_psum(only))
        };
        let mut copies = [None, None];
        for (copy, value) in copies.iter_mut().zip([&x, &y]) {
            if let Some(tile) = value.tensor().filter(is_out_of_reach) {
                *copy = Some(self.copied(tile, None, None)?);
            }
        }
        let x = copies[0].as_ref().map_or(x, Value::Tensor);
        let y = copies[1].as_ref().map_or(y, Value::Tensor);
        self.compute_into(&result, op, &x, &y)?;
        Ok(result)
    }

    fn compute_into(&mut self, result: &Tensor, op: AluOp, x: &Value, y: &Value) -> Result<()> {
        let shape = result.shape();
        let is_scalar = |value: &Value| {
            value.tensor().is_none_or(|column| {
                let is_column = column.rows() == shape[0] && column.elements() == 1;
                is_column && column.dtype == DType::F32 && column.is_direct()
            })
        };
        for (data, operand, is_reversed) in [(x, y, false), (y, x, true)] {
            if let Some(data) = data.tensor().filter(|data| data.has_shape(&shape))
                && is_scalar(operand)
            {
                let step = AluStage {
                    op,
                    operand: operand.clone(),
                    is_reversed,
                };
                return self.apply(result, data, step, AluStage::none(), None);
            }
        }
        let (Some(x), Some(y)) = (x.tensor(), y.tensor()) else {
            unreachable!("the only tile has the result's shape");
        };
        let x = self.spread(x, &shape)?;
        let mut y = self.spread(y, &shape)?;
        if !rules::can_read_together([&x, &y].map(|tile| check::memory_of(tile))) {
            y = Cow::Owned(self.copied(&y, None, None)?);
        }
        self.combine(result, &x, &y, op, None)
    }

    /// A tile broadcast to a shape of its own rank or a higher one.
    pub fn spread<'a>(&mut self, x: &'a Tensor, shape: &Shape) -> Result<Cow<'a, Tensor>> {
        if x.has_shape(shape) {
            return Ok(Cow::Borrowed(x));
        }
        self.stretched(&x.with_rank(shape.len()), shape)
            .map(Cow::Owned)
    }

    /// A tile broadcast to a shape of its own rank: as a view, unless partitions must be filled.
    pub fn stretched(&mut self, x: &Tensor, shape: &Shape) -> Result<Tensor> {
        let suits = |(axis, &wanted): (&Axis, &i64)| axis.count == 1 || axis.count == wanted;
        ensure!(
            shape.len() == x.rank() && x.axes.iter().zip(shape.iter()).all(suits),
            "shape {} cannot be broadcast to {shape}",
            x.shape()
        );
        let mut result = x.clone();
        if x.rows() != shape[0] {
            let mut filled = x.shape();
            filled.0[0] = shape[0];
            result = self.tile(&filled, x.dtype, 0)?;
            self.fill_partitions(&result, x)?;
        }
        for dim in 1..shape.len() {
            if result.axes[dim].count != shape[dim] {
                result = result.broadcast(dim as i64, shape[dim])?;
            }
        }
        Ok(result)
    }

    /// `nl.transpose`, into PSUM.
    pub fn transposed(&mut self, x: &Tensor, dtype: Option<DType>) -> Result<Tensor> {
        check::on_chip(named![x])?;
        ensure!(
            x.rank() == 2,
            "`x` must have two dimensions, not shape {}",
            x.shape()
        );
        let x = if x.in_psum() {
            Cow::Owned(self.duplicate(x, dtype)?)
        } else if dtype.is_some_and(|wanted| wanted != x.dtype) {
            Cow::Owned(self.copied(x, dtype, Some(0))?)
        } else {
            Cow::Borrowed(x)
        };
        let dtype = if self.chip().transpose_mode {
            x.dtype
        } else {
            DType::F32
        };
        let result = self.tile_in(Memory::Psum, &[x.elements(), x.rows()], dtype, 0)?;
        self.nc_transpose(&result, &x, None)?;
        Ok(result)
    }

    /// `nl.matmul`, as fp32 in PSUM.
    pub fn product(&mut self, x: &Tensor, y: &Tensor, transpose_x: bool) -> Result<Tensor> {
        check::on_chip(named![x, y])?;
        ensure!(!x.in_psum(), "`x` is in PSUM, but must be in SBUF");
        let most = i64::from(Chip::PSUM_BANK_BYTES / rules::PSUM_CELL_BYTES);
        ensure!(
            y.elements() <= most,
            "`y` has {} free elements, but can have at most {most}",
            y.elements()
        );
        let mut stationary = Cow::Borrowed(x);
        if !transpose_x {
            self.not_portable("untransposed-matmul");
            let turned = self.transposed(x, None)?;
            stationary = Cow::Owned(self.duplicate(&turned, Some(x.dtype))?);
        }
        let shape = [stationary.elements(), y.elements()];
        let result = self.tile_in(Memory::Psum, &shape, DType::F32, 0)?;
        self.nc_matmul(&result, &stationary, y, &MatmulOptions::default())?;
        Ok(result)
    }

    /// `nl.sum` and its like.
    pub fn reduction(
        &mut self,
        op: AluOp,
        x: &Tensor,
        axis: &Shape,
        dtype: Option<DType>,
        keepdims: bool,
    ) -> Result<Tensor> {
        check::on_chip(named![x])?;
        let count = x.reduced_dimensions(axis)?;
        let mut shape = x.shape();
        shape.0.truncate(x.rank() - count);
        let rank = if keepdims {
            x.rank()
        } else {
            shape.len().max(2)
        };
        shape.0.resize(rank, 1);
        let result = self.tile(&shape, dtype.unwrap_or(x.dtype), 0)?;
        self.fold_innermost(&result, x, op, count, false)?;
        Ok(result)
    }
}
