//! What a kernel means: its statements one after another, each buffer with memory of its own
//! unless it is pinned.

use std::collections::HashSet;
use std::ops::Deref;

use half::{bf16, f16};
use opentrn_backend::ir::*;

fn decode(dtype: Dtype, bytes: &[u8]) -> f64 {
    let bits = bytes
        .iter()
        .rev()
        .fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    match dtype {
        Dtype::F32 => f32::from_bits(bits).into(),
        Dtype::Bf16 => bf16::from_bits(bits as u16).into(),
        Dtype::F16 => f16::from_bits(bits as u16).into(),
        Dtype::I32 => (bits as i32).into(),
        Dtype::U8 | Dtype::U16 | Dtype::U32 => bits.into(),
        _ => panic!("the tests do not use {dtype}"),
    }
}

fn encode(dtype: Dtype, value: f64) -> [u8; 4] {
    u32::to_le_bytes(match dtype {
        Dtype::F32 => (value as f32).to_bits(),
        Dtype::Bf16 => bf16::from_f64(value).to_bits().into(),
        Dtype::F16 => f16::from_f64(value).to_bits().into(),
        _ => value as i64 as u32,
    })
}

pub fn tensor(tensor: &Tensor, mut value: impl FnMut() -> f64) -> Vec<u8> {
    let dtype = match tensor.dtype {
        DType::F32 => Dtype::F32,
        DType::Bf16 => Dtype::Bf16,
        _ => Dtype::U32,
    };
    let size = tensor.dtype.size();
    (0..tensor.bytes() / size)
        .flat_map(|_| encode(dtype, value()).into_iter().take(size))
        .collect()
}

fn alu(op: AluOp, a: f64, b: f64) -> f64 {
    match op {
        AluOp::Bypass => a,
        AluOp::Add | AluOp::AddInt => a + b,
        AluOp::Subtract => a - b,
        AluOp::Multiply => a * b,
        AluOp::Max => a.max(b),
        AluOp::Gt => (a > b).into(),
        AluOp::And => (a as i32 & b as i32).into(),
        AluOp::Xor => (a as i32 ^ b as i32).into(),
        _ => panic!("the tests do not use {op}"),
    }
}

fn positions(dims: &[Dim]) -> Vec<i64> {
    dims.iter().fold(vec![0], |outer, dim| {
        outer
            .iter()
            .flat_map(|start| {
                (0..dim.count.into()).map(move |n: i64| start + n * i64::from(dim.step))
            })
            .collect()
    })
}

fn affine(partitions: u8, base: i32, partition_step: i32, ramp: &[Dim]) -> Vec<f64> {
    let row = |p| {
        positions(ramp)
            .into_iter()
            .map(move |n| (n + i64::from(base + p * partition_step)) as f64)
    };
    (0..partitions.into()).flat_map(row).collect()
}

struct Machine<'a> {
    kernel: &'a Kernel,
    memory: Vec<Vec<u8>>,
    /// For each PSUM tile and bank, the cells that a matmul has written since its group began.
    written: Vec<[HashSet<usize>; 8]>,
}

impl Machine<'_> {
    /// An output that aliases an input has that input's memory.
    /// All pinned tiles of SBUF share one, after those of the buffers, and those of PSUM the next.
    fn home(&self, buffer: BufferId) -> usize {
        if self.kernel.pin(buffer).is_some() {
            let in_psum = self.kernel.buffer(buffer).space == Space::Psum;
            return self.kernel.buffers.len() + usize::from(in_psum);
        }
        let Space::Output(output) = self.kernel.buffer(buffer).space else {
            return buffer.index();
        };
        let alias = self.kernel.outputs[output.index()]
            .alias
            .map(InputId::new)
            .map(Space::Input);
        self.kernel
            .buffers
            .iter()
            .position(|buffer| Some(&buffer.space) == alias.as_ref())
            .unwrap_or(buffer.index())
    }

    fn places<D: Deref<Target = [Dim]>>(&self, view: &View<D>) -> Vec<usize> {
        let (pitch, offset) = match self.kernel.pin(view.buffer) {
            Some(address) => (
                self.kernel.chip.sbuf_bytes.into(),
                u64::from(address) + view.offset,
            ),
            None => (self.kernel.buffer(view.buffer).bytes, view.offset),
        };
        let row = positions(&view.dims);
        let starts =
            (0..view.partitions).map(|p| u64::from(view.first_partition + p) * pitch + offset);
        starts
            .flat_map(|start| {
                row.iter()
                    .map(move |n| (start as i64 + n * bytes_of(view.dtype) as i64) as usize)
            })
            .collect()
    }

    fn read<D: Deref<Target = [Dim]>>(&self, view: &View<D>) -> Vec<f64> {
        let memory = &self.memory[self.home(view.buffer)];
        let size = bytes_of(view.dtype) as usize;
        self.places(view)
            .into_iter()
            .map(|at| decode(view.dtype, &memory[at..at + size]))
            .collect()
    }

    fn write<D: Deref<Target = [Dim]>>(&mut self, view: &View<D>, values: Vec<f64>) {
        let home = self.home(view.buffer);
        let size = bytes_of(view.dtype) as usize;
        let places = self.places(view);
        assert_eq!(places.len(), values.len());
        for (at, value) in places.into_iter().zip(values) {
            self.memory[home][at..at + size].copy_from_slice(&encode(view.dtype, value)[..size]);
        }
    }

    fn rows(&self, view: &View) -> Vec<Vec<f64>> {
        self.read(view)
            .chunks(view.elements() as usize)
            .map(<[f64]>::to_vec)
            .collect()
    }

    /// The scalar for each element of `like`.
    fn spread(&self, scalar: &Scalar, like: &View, integer: bool) -> Vec<f64> {
        match scalar {
            Scalar::Column(column) => {
                self.read(&column.strided(0, [Dim::new(like.elements() as u32, 0)]))
            }
            Scalar::Immediate(word) => {
                let value = decode(
                    if integer { Dtype::I32 } else { Dtype::F32 },
                    &word.0.to_le_bytes(),
                );
                vec![value; like.elements() as usize * usize::from(like.partitions)]
            }
        }
    }

    fn activate(&self, function: Function, src: &View, scale: &Scalar, bias: &Scalar) -> Vec<f64> {
        let scaled = zip(
            self.read(src),
            self.spread(scale, src, false),
            |x, scale| x * scale,
        );
        zip(scaled, self.spread(bias, src, false), |x, bias| {
            crate::activation::exact(function, x + bias)
        })
    }

    fn runs(&self, table: &View, data: &View, indices: &View, step: u32) -> Vec<View> {
        let run = (data.elements() / indices.elements()) as u32;
        self.read(indices)
            .into_iter()
            .map(|index| table.run(index as u64 * u64::from(step), run))
            .collect()
    }

    fn matmul(&mut self, dst: &View, weights: &View, moving: &View, begin: bool) -> Vec<f64> {
        let weights = self.rows(weights);
        let moving = self.rows(moving);
        let old = self.read(dst);
        let places = self.places(dst);
        let home = self.home(dst.buffer);
        let address = self.kernel.pin(dst.buffer).unwrap_or(0) as usize + dst.offset as usize;
        let written = &mut self.written[home][address / 2048];
        if begin {
            written.clear();
        }
        let columns = dst.elements() as usize;
        let cell = |(n, at)| {
            let sum: f64 = weights
                .iter()
                .zip(&moving)
                .map(|(w, x)| w[n / columns] * x[n % columns])
                .sum();
            if written.insert(at) {
                sum
            } else {
                sum + old[n]
            }
        };
        places.into_iter().enumerate().map(cell).collect()
    }

    /// For each of eight values, the first position in the row that holds it and that no earlier
    /// value took.
    fn matches(&self, src: &View, values: &View) -> Vec<(Vec<f64>, Vec<usize>)> {
        let find = |(row, values): (Vec<f64>, Vec<f64>)| {
            let mut found = Vec::new();
            values.iter().for_each(|&v| {
                found.extend((0..row.len()).find(|n| row[*n] == v && !found.contains(n)))
            });
            (row, found)
        };
        self.rows(src)
            .into_iter()
            .zip(self.rows(values))
            .map(find)
            .collect()
    }

    fn execute(&mut self, op: &Op) {
        let (dst, values) = match op {
            Op::Dma { dst, src } => return self.write(dst, self.read(src)),
            Op::Gather {
                dst,
                table,
                indices,
                step,
            } => (
                dst,
                self.runs(table, dst, indices, *step)
                    .iter()
                    .flat_map(|run| self.read(run))
                    .collect(),
            ),
            Op::Scatter {
                table,
                src,
                indices,
                step,
            } => {
                let runs = self.runs(table, src, indices, *step);
                let data = self.read(src);
                return runs
                    .iter()
                    .zip(data.chunks(data.len() / runs.len()))
                    .for_each(|(run, data)| self.write(run, data.to_vec()));
            }
            Op::Matmul {
                dst,
                weights,
                moving,
                begin,
                double_row: false,
                ..
            } => (dst, self.matmul(dst, weights, moving, *begin)),
            Op::Transpose { dst, src, .. } => {
                let rows = self.rows(src);
                (
                    dst,
                    (0..rows[0].len())
                        .flat_map(|c| rows.iter().map(move |row| row[c]))
                        .collect(),
                )
            }
            Op::Activate {
                function,
                dst,
                src,
                scale,
                bias,
            } => (dst, self.activate(*function, src, scale, bias)),
            Op::ActivateSum {
                function,
                dst,
                sum,
                src,
                scale,
                bias,
            } => {
                let values = self.activate(*function, src, scale, bias);
                self.write(
                    sum,
                    values
                        .chunks(src.elements() as usize)
                        .map(|row| row.iter().sum())
                        .collect(),
                );
                (dst, values)
            }
            Op::TensorTensor { op, dst, a, b } => {
                (dst, zip(self.read(a), self.read(b), |a, b| alu(*op, a, b)))
            }
            Op::TensorScalar {
                dst,
                src,
                op0,
                scalar0,
                op1,
                scalar1,
                reverse,
            } => {
                let step = |values, op, scalar, swap: bool| {
                    let scalars = self.spread(scalar, src, matches!(op, AluOp::And | AluOp::Xor));
                    zip(values, scalars, |x, scalar| {
                        if swap {
                            alu(op, scalar, x)
                        } else {
                            alu(op, x, scalar)
                        }
                    })
                };
                let first = step(self.read(src), *op0, scalar0, *reverse as u8 & 1 != 0);
                (dst, step(first, *op1, scalar1, *reverse as u8 & 2 != 0))
            }
            Op::IntegerAffine {
                dst,
                src,
                scale,
                bias,
            } => (
                dst,
                zip(self.read(src), self.spread(bias, src, true), |x, bias| {
                    x * f64::from(*scale) + bias
                }),
            ),
            Op::Copy { dst, src } => (dst, self.read(src)),
            Op::Reciprocal { dst, src } => (dst, self.read(src).iter().map(|x| 1.0 / x).collect()),
            Op::Memset { dst, bits } => {
                let value = decode(
                    dst.dtype,
                    &bits.0.to_le_bytes()[..bytes_of(dst.dtype) as usize],
                );
                (dst, vec![value; self.places(dst).len()])
            }
            Op::Reduce {
                op,
                dst,
                src,
                negate,
                ..
            } => {
                let values = self.read(src);
                let sign = if *negate { -1.0 } else { 1.0 };
                let groups = values.chunks((src.elements() / dst.elements()) as usize);
                (
                    dst,
                    groups
                        .map(|group| {
                            sign * group[1..].iter().fold(group[0], |a, &b| alu(*op, a, b))
                        })
                        .collect(),
                )
            }
            Op::LaneReduce { op, dst, src } => {
                let op = if *op == LaneReduceOp::Max {
                    AluOp::Max
                } else {
                    AluOp::Add
                };
                (
                    dst,
                    self.rows(src)
                        .into_iter()
                        .reduce(|a, b| zip(a, b, |a, b| alu(op, a, b)))
                        .unwrap(),
                )
            }
            Op::CopyPredicated {
                dst,
                predicate,
                src,
            } => (
                dst,
                choose(self.read(predicate), self.read(src), self.read(dst)),
            ),
            Op::FillPredicated {
                dst,
                predicate,
                value,
                reverse,
            } => {
                let old = self.read(dst);
                let new = self.spread(value, dst, false);
                (
                    dst,
                    if *reverse {
                        choose(self.read(predicate), old, new)
                    } else {
                        choose(self.read(predicate), new, old)
                    },
                )
            }
            Op::Iota {
                dst,
                base,
                partition_step,
                ramp,
            } => (dst, affine(dst.partitions, *base, *partition_step, ramp)),
            Op::AffineSelect {
                dst,
                src,
                base,
                partition_step,
                ramp,
                test,
                fill,
            } => {
                let passes = |x: f64| [x > 0.0, x >= 0.0, x == 0.0, x != 0.0][*test as usize];
                let values = affine(dst.partitions, *base, *partition_step, ramp);
                (
                    dst,
                    zip(values, self.read(src), |x, kept| {
                        if passes(x) { kept } else { fill.float().into() }
                    }),
                )
            }
            Op::Shuffle {
                dst,
                src,
                selectors,
            } => {
                let rows = self.rows(src);
                (
                    dst,
                    (0..rows.len())
                        .flat_map(|p| rows[p / 32 * 32 + usize::from(selectors[p % 32])].clone())
                        .collect(),
                )
            }
            Op::BlockTranspose { dst, src } => {
                let rows = &self.rows(src);
                let row = |p: usize| {
                    (0..rows[0].len())
                        .map(move |n| rows[p / 32 * 32 + n % 32][n / 32 * 32 + p % 32])
                };
                (dst, (0..rows.len()).flat_map(row).collect())
            }
            Op::Lookup {
                dst,
                table,
                indices,
            } => {
                let rows = self.rows(indices).into_iter().zip(self.rows(table));
                (
                    dst,
                    rows.flat_map(|(indices, table)| {
                        indices.into_iter().map(move |n| table[n as usize])
                    })
                    .collect(),
                )
            }
            Op::Max8 { dst, src } => {
                let mut rows = self.rows(src);
                rows.iter_mut()
                    .for_each(|row| row.sort_by(|a, b| b.total_cmp(a)));
                (dst, rows.iter().flat_map(|row| row[..8].to_vec()).collect())
            }
            Op::FindIndex8 { dst, src, values } => (
                dst,
                self.matches(src, values)
                    .into_iter()
                    .flat_map(|(_, found)| found)
                    .map(|n| n as f64)
                    .collect(),
            ),
            Op::MatchReplace8 {
                dst,
                src,
                values,
                fill,
            } => {
                let mut rows = self.matches(src, values);
                rows.iter_mut().for_each(|(row, found)| {
                    found.iter().for_each(|&n| row[n] = fill.float().into())
                });
                (dst, rows.into_iter().flat_map(|(row, _)| row).collect())
            }
            _ => panic!("the tests do not interpret {op}"),
        };
        self.write(dst, values);
    }

    /// The next `else` or `end` at this level, or going backwards the `loop`, `if` or `else`.
    fn partner(&self, mut at: usize, direction: isize) -> usize {
        let mut depth = 0;
        loop {
            at = at.wrapping_add_signed(direction);
            match self.kernel.statements[at].op {
                Op::Loop {} | Op::If { .. } => depth += direction,
                Op::End {} => depth -= direction,
                Op::Else {} if depth == 0 => return at,
                _ => {}
            }
            if depth < 0 {
                return at;
            }
        }
    }
}

fn zip(a: Vec<f64>, b: Vec<f64>, combine: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect()
}

fn choose(predicate: Vec<f64>, set: Vec<f64>, clear: Vec<f64>) -> Vec<f64> {
    predicate
        .iter()
        .enumerate()
        .map(|(n, &p)| if p == 0.0 { clear[n] } else { set[n] })
        .collect()
}

pub fn run(kernel: &Kernel, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let initial = |buffer: &Buffer| match &buffer.space {
        Space::Input(index) => inputs[index.index()].clone(),
        Space::Constant(data) => data.to_vec(),
        _ => vec![0; buffer.bytes as usize * usize::from(buffer.partitions)],
    };
    let mut memory: Vec<_> = kernel.buffers.iter().map(initial).collect();
    let pinned = kernel.buffers.iter().filter(|tile| tile.address.is_some());
    let rows = pinned.map(|tile| usize::from(tile.partitions)).max();
    memory.resize(
        memory.len() + 2,
        vec![0; rows.unwrap_or(0) * kernel.chip.sbuf_bytes as usize],
    );
    let written = vec![Default::default(); memory.len()];
    let mut machine = Machine {
        kernel,
        memory,
        written,
    };
    let mut at = 0;
    while let Some(statement) = kernel.statements.get(at) {
        match &statement.op {
            Op::While { condition } | Op::If { condition } if machine.read(condition) == [0.0] => {
                at = machine.partner(at, 1)
            }
            Op::Else {} => at = machine.partner(at, 1),
            Op::End {} if kernel.statements[machine.partner(at, -1)].op == (Op::Loop {}) => {
                at = machine.partner(at, -1)
            }
            op if op.is_control() => {}
            op => machine.execute(op),
        }
        at += 1;
    }
    let outputs = (0..)
        .zip(&kernel.buffers)
        .filter(|(_, buffer)| matches!(buffer.space, Space::Output(_)));
    outputs
        .map(|(id, _)| machine.memory[machine.home(BufferId::from_raw(id))].clone())
        .collect()
}
