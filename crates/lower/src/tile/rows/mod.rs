//! Steps that take each row as a list. A row lies in one partition, and short rows share one.

mod network;
mod rounds;

use opentrn_backend::ir::{Accumulate, AluOp, Dtype, Op, Reverse, Scalar, View, bytes_of};
use opentrn_hlo::{BinaryOp, Result};
use opentrn_isa::rules::GATHER_TABLE_ENTRIES;
use smallvec::smallvec;

use super::Tiler;
use super::operations::float_op;
use super::patch::{PARTITIONS, Patch, Span, Window, dim, pieces, unsigned};
use super::pattern::{merged, packed};
use crate::nest::{Access, Axis, AxisKind, Nest, NestBufferId, NodeOp, RowWork, Rows, Store};
use crate::ranking::{LONGEST_SEGMENT, ROUND};

/// The rows of one tile: `each` in every one of its partitions.
#[derive(Clone, Copy)]
struct Batch {
    first: usize,
    partitions: usize,
    each: usize,
}

/// How many of the rows that are `left` each partition of the next tile takes: if it can be done
/// with half of the partitions or more, so many that none is left over.
pub(super) fn rows_in_a_partition(left: usize, most: usize) -> usize {
    let least = left.div_ceil(PARTITIONS);
    let even = (least..=most.min(2 * least)).find(|&each| left.is_multiple_of(each));
    even.unwrap_or((left / PARTITIONS).clamp(1, most))
}

/// Deals out rows of `length`, to as few tiles as divide them.
fn batches(rows: usize, length: usize) -> Vec<Batch> {
    let most = (LONGEST_SEGMENT / length).max(1);
    let mut batches = Vec::new();
    let mut first = 0;
    while first < rows {
        let left = rows - first;
        let each = rows_in_a_partition(left, most);
        let partitions = (left / each).min(PARTITIONS);
        batches.push(Batch {
            first,
            partitions,
            each,
        });
        first += partitions * each;
    }
    batches
}

impl Batch {
    fn span(self) -> Span {
        Span {
            axis: 0,
            count: self.partitions,
            scale: self.each,
        }
    }

    /// `length` columns of its rows, from `start`.
    fn window(self, access: &Access, start: usize, length: usize) -> Window {
        let patch = Patch {
            origin: smallvec![self.first, start],
            rows: Some(self.span()),
            free: smallvec![Span::new(0, self.each), Span::new(1, length)],
        };
        patch.window(access)
    }

    /// Row `n` of each partition of a tile.
    fn row(self, tile: View, n: usize) -> View {
        let length = tile.elements() / self.each as u64;
        tile.run(n as u64 * length, length as u32)
    }
}

/// For each input, the bytes of its buffer that the step would like to find in a partition.
pub(super) fn wanted_rows(step: &Rows) -> impl Iterator<Item = (NestBufferId, i64)> {
    step.inputs
        .iter()
        .map(|(input, length)| {
            let elements = match step.work {
                RowWork::Network => crate::ranking::Search::of(step).passes()[0].segment as i64,
                _ if step.rows == 1 => *length as i64,
                _ => batches(step.rows, longest(step))[0].each as i64 * input.at.strides[0],
            };
            (input.buffer, elements * input.element.bytes() as i64)
        })
        .filter(|&(_, bytes)| bytes > 0)
}

fn longest(step: &Rows) -> usize {
    let lengths = step.operands().map(|(_, length)| *length);
    lengths.max().unwrap_or(1)
}

impl Tiler<'_> {
    pub(super) fn rows(&mut self, step: &Rows) -> Result<()> {
        self.kernel.resume(step.origin);
        let work = match step.work {
            RowWork::Network => return self.network(step),
            work => work,
        };
        let rounds = match work {
            RowWork::Rounds => step.outputs[0].1 / ROUND,
            _ => 1,
        };
        self.check_size(step.rows / PARTITIONS * rounds, step.origin)?;
        let batches = batches(step.rows, longest(step));
        for (output, length) in &step.outputs {
            self.admit_rows(output, [step.rows, *length], batches[0].span());
        }
        for batch in batches {
            match work {
                RowWork::Running(op) => self.running(step, batch, op),
                RowWork::Lookup => self.lookups(step, batch),
                _ => self.rounds(step, batch),
            }
        }
        Ok(())
    }

    /// Keeps an output in SBUF, as a nest that stored it would.
    pub(super) fn admit_rows(&mut self, output: &Access, sizes: [usize; 2], rows: Span) {
        let mut nest = Nest {
            axes: sizes.map(|size| Axis::new(size, AxisKind::Plain))[..].into(),
            ..Nest::default()
        };
        let value = nest.push(NodeOp::Constant(0), output.element, &[], Default::default());
        let to = output.clone();
        nest.stores.push(Store { value, to });
        self.admit(&nest, Some(rows));
    }

    /// The window as one run in each partition. It must not be written.
    fn fetch_run(&mut self, window: &Window) -> View {
        let mut tile = self.fetch(window);
        let full = window.free.iter().map(|one| dim(one.count as usize, 1));
        let (dims, elements) = packed(&Vec::from_iter(full));
        if merged(tile.dims.iter().copied()) != merged(dims.iter().copied()) {
            let copy = self.tile(tile.dtype, tile.partitions.into(), &dims);
            self.copy(&copy, &tile);
            tile = copy;
        }
        tile.run(0, elements as u32)
    }

    fn store_run(&mut self, window: &Window, run: View) {
        let (dims, _) = packed(&window.free);
        self.store(window, &run.typed(window.dtype).with_dims(dims));
    }

    /// A new tile with as many elements as `like`.
    fn tile_like(&mut self, dtype: Dtype, like: View) -> View {
        self.kernel
            .sbuf(dtype, like.partitions.into(), like.elements() as u32)
    }

    /// One or two bitwise operations with scalars, into a new tile.
    fn on_bits(&mut self, src: View, steps: &[(AluOp, Scalar)]) -> View {
        let dst = self.tile_like(Dtype::I32, src);
        let (op0, scalar0) = steps[0];
        let (op1, scalar1) = *steps.get(1).unwrap_or(&(AluOp::Bypass, Scalar::default()));
        self.kernel.push(Op::TensorScalar {
            dst,
            src: src.typed(Dtype::I32),
            op0,
            scalar0,
            op1,
            scalar1,
            reverse: Reverse::None,
        });
        dst
    }

    /// `a op b`, into a new tile.
    fn combined(&mut self, dtype: Dtype, op: AluOp, a: View, b: View) -> View {
        let dst = self.tile_like(dtype, a);
        self.kernel.tensor_tensor(op, dst, a, b);
        dst
    }

    /// `(a op0 scalar) op1 b`, into a new tile of f32.
    fn combined_twice(&mut self, a: View, first: (AluOp, f32), second: (AluOp, View)) -> View {
        let dst = self.tile_like(Dtype::F32, a);
        self.kernel.push(Op::ScalarTensorTensor {
            dst,
            a,
            op0: first.0,
            scalar: first.1.into(),
            op1: second.0,
            b: second.1,
            reverse: Reverse::None,
        });
        dst
    }

    /// Each element of `src` times `scale`, combined with all those before it.
    fn accumulate_along(&mut self, op: AluOp, dst: View, src: View, scale: f32) {
        self.kernel.push(Op::TensorScalarReduce {
            dst,
            src,
            op0: AluOp::Multiply,
            scalar: scale.into(),
            op1: op,
            reverse: Reverse::None,
            accumulate: Accumulate::ZeroAdd,
            initial: Scalar::default(),
            running: true,
            total: None,
            negate: false,
        });
    }

    fn running(&mut self, step: &Rows, batch: Batch, op: BinaryOp) {
        let (input, length) = &step.inputs[0];
        let src = self.fetch_run(&batch.window(input, 0, *length));
        let dst = self.tile_like(Dtype::F32, src);
        for n in 0..batch.each {
            self.accumulate_along(float_op(op), batch.row(dst, n), batch.row(src, n), 1.0);
        }
        self.store_run(&batch.window(&step.outputs[0].0, 0, *length), dst);
    }

    fn lookups(&mut self, step: &Rows, batch: Batch) {
        let (table, entries) = &step.inputs[0];
        let (positions, count) = &step.inputs[1];
        let table = self.fetch_run(&batch.window(table, 0, *entries));
        for (start, length) in pieces(*count, LONGEST_SEGMENT) {
            let positions = self.fetch_run(&batch.window(positions, start, length));
            let found = self.looked_up(batch, table, positions);
            self.store_run(&batch.window(&step.outputs[0].0, start, length), found);
        }
    }

    /// The elements at `positions` in each row of `tables`, in a new tile.
    fn looked_up(&mut self, batch: Batch, tables: View, positions: View) -> View {
        let bits = unsigned(bytes_of(tables.dtype));
        let found = self.tile_like(bits, positions);
        let entries = tables.elements() as usize / batch.each;
        let is_short = entries <= GATHER_TABLE_ENTRIES as usize;
        if !is_short {
            self.kernel.memset(found, 0);
        }
        for n in 0..batch.each {
            let dst = batch.row(found, n);
            let indices = batch.row(positions, n).typed(Dtype::U32);
            for (first, count) in pieces(entries, GATHER_TABLE_ENTRIES as usize) {
                let table = batch.row(tables, n).run(first as u64, count as u32);
                let table = table.typed(bits);
                self.kernel.push(match is_short {
                    true => Op::Lookup {
                        dst,
                        table,
                        indices,
                    },
                    false => Op::LookupPart {
                        dst,
                        table,
                        indices,
                        first: first as u32,
                    },
                });
            }
        }
        found.typed(tables.dtype)
    }
}
