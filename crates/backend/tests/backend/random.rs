//! Seeded random kernels, in which many statements on every engine share few buffers.
//!
//! Values stay whole numbers below 256, so that every result is exact and any stale read shows in
//! the outputs.

use opentrn_backend::ir::*;
use opentrn_backend::usable_sbuf;
use opentrn_isa::Memory;

use crate::{SplitMix, assert_matches_interpreter, compile};

const ROWS: u32 = 8;
const WIDTH: u32 = 48;

struct Generator {
    b: Builder,
    rng: SplitMix,
    /// The tiles that hold values on every path to here.
    tiles: Vec<View>,
    /// Matrices of `ROWS` by `WIDTH` in HBM that may be written.
    matrices: Vec<View>,
    input: View,
    /// The accumulators in PSUM that hold sums on every path to here.
    sums: Vec<Sum>,
    mix: Mix,
}

/// What a kernel is made of.
#[derive(Clone, Copy, Default)]
struct Mix {
    statements: u32,
    /// Tiles have up to this many unused elements, which crowd SBUF.
    padding: u32,
    /// How deep loops and branches nest.
    depth: u32,
    /// About how many accumulators are alive at once.
    sums: u32,
    has_pins: bool,
}

#[derive(Clone, Copy)]
struct Sum {
    cells: View,
    /// Whether products go to its halves too, and not only to all of it.
    has_halves: bool,
}

impl Generator {
    fn fresh(&mut self) -> View {
        let padding = if self.rng.below(2) == 0 {
            0
        } else {
            self.rng.below(self.mix.padding + 1)
        };
        if self.mix.has_pins && self.rng.below(3) == 0 {
            // So few addresses that tiles often overlap.
            let address = 4 * self.rng.pick(&[0, 7, 40, 5000, 5030]);
            return self.pinned(WIDTH, address);
        }
        self.b.sbuf(Dtype::F32, ROWS, WIDTH + padding).run(0, WIDTH)
    }

    fn pinned(&mut self, elements: u32, address: u32) -> View {
        let tile = self.b.sbuf(Dtype::F32, ROWS, elements);
        self.b.pin(tile.buffer, address);
        tile
    }

    /// Takes all of SBUF for a moment, or reads a pinned tile's data under a new name.
    fn use_pins(&mut self) {
        let n = self.rng.below(self.tiles.len() as u32) as usize;
        if let Some(address) = self.b.kernel().pin(self.tiles[n].buffer) {
            self.tiles[n] = self.pinned(WIDTH, address);
        } else if self.rng.below(3) == 0 {
            let all = self.pinned(usable_sbuf(self.b.chip()) / 4, 0);
            self.b.memset(all.run(9000, 2000), 1f32.to_bits());
        }
    }

    /// The weights are zeros and ones, so that thousands of products add up exactly.
    fn add_to(&mut self, dst: View, begin: bool) {
        let weights = self.b.sbuf(Dtype::F32, ROWS, ROWS);
        let src = self.part(ROWS);
        self.b.tensor_scalar(AluOp::Gt, weights, src, 20.0);
        let moving = self.part(dst.elements() as u32);
        self.b.push(Op::Matmul {
            dst,
            weights,
            moving,
            begin,
            double_row: false,
            scales: Vec::new(),
        });
    }

    fn new_sum(&mut self) -> Sum {
        let start = self.rng.pick(&[0, 0, 0, 5, 600]);
        let tile = self.b.psum(Dtype::F32, ROWS, start + 8);
        let cells = tile.run(start.into(), 8);
        let kind = self.rng.below(4);
        match kind {
            0 => self.b.memset(cells, 0),
            1 => {
                self.add_to(cells.run(0, 4), true);
                self.add_to(cells.run(4, 4), false);
            }
            _ => self.add_to(cells, true),
        }
        let has_halves = kind < 2;
        Sum { cells, has_halves }
    }

    fn use_sum(&mut self) {
        let n = self.rng.below(self.sums.len() as u32) as usize;
        let Sum { cells, has_halves } = self.sums[n];
        let half = cells.run(self.rng.pick(&[0, 4]), 4);
        match self.rng.below(8) {
            0 | 1 => self.narrowed(8, |dst| Op::Copy { dst, src: cells }),
            2 => {
                self.narrowed(8, |dst| Op::Copy { dst, src: cells });
                self.sums[n] = self.new_sum();
            }
            3 if !has_halves => self.add_to(cells, true),
            4 if has_halves => self.add_to(half, false),
            _ => self.add_to(cells, false),
        }
    }

    fn pattern(&mut self, count: u32) -> (u64, Dim) {
        let step = self.rng.pick(&[1, 1, 1, 2, 3, -1i32]);
        let reach = (count - 1) * step.unsigned_abs();
        (
            u64::from(self.rng.below(WIDTH - reach) + if step < 0 { reach } else { 0 }),
            Dim::new(count, step),
        )
    }

    /// `count` elements in each partition of some tile.
    fn part(&mut self, count: u32) -> View {
        let (start, dim) = self.pattern(count);
        self.rng.pick(&self.tiles).strided(start, [dim])
    }

    fn block(&mut self, count: u32) -> View {
        let (start, dim) = self.pattern(count);
        self.rng
            .pick(&self.matrices)
            .strided(start, [Dim::new(ROWS, WIDTH as i32), dim])
    }

    /// Makes a wide result, and keeps its low bits in some tile.
    fn narrowed(&mut self, count: u32, op: impl FnOnce(View) -> Op) {
        let wide = self.b.sbuf(Dtype::I32, ROWS, count);
        self.b.push(op(wide));
        self.b
            .tensor_scalar(AluOp::And, wide, wide, Scalar::bits(255));
        let dst = self.part(count);
        let engine = self.rng.pick(&[Engine::Dve, Engine::Act, Engine::Pool]);
        self.b.push_on(engine, Op::Copy { dst, src: wide });
    }

    fn product(&mut self, count: u32) {
        let dst = self.b.psum(Dtype::F32, ROWS, count);
        if self.mix.has_pins && self.rng.below(2) == 0 {
            self.b.pin(dst.buffer, 2048 * self.rng.below(8));
        }
        let mut weights = self.part(ROWS);
        for n in 0..=self.rng.below(3) {
            weights = if self.rng.below(2) == 0 {
                weights
            } else {
                self.part(ROWS)
            };
            let moving = self.part(count);
            self.b.push(Op::Matmul {
                dst,
                weights,
                moving,
                begin: n == 0,
                double_row: false,
                scales: Vec::new(),
            });
        }
        let src = self.b.sbuf(Dtype::F32, ROWS, count);
        self.b.copy(src, dst);
        self.narrowed(count, |dst| Op::Copy { dst, src });
    }

    /// Products of bf16 copies, whose weights can stay loaded.
    fn half_product(&mut self, count: u32) {
        let dst = self.b.psum(Dtype::F32, ROWS, count);
        let half = self.b.sbuf(Dtype::Bf16, ROWS, WIDTH);
        for n in 0..3 {
            if n == 0 || self.rng.below(3) == 0 {
                self.b.copy(half, self.rng.pick(&self.tiles));
            }
            self.b.push(Op::Matmul {
                dst,
                weights: half.run(0, ROWS),
                moving: half.run(n, count),
                begin: n == 0,
                double_row: false,
                scales: Vec::new(),
            });
        }
        self.narrowed(count, |wide| Op::Copy {
            dst: wide,
            src: dst,
        });
    }

    fn indirect(&mut self, count: u32) {
        let indices = self.b.sbuf(Dtype::I32, ROWS, 3);
        let table = self.rng.pick(&self.matrices);
        let data = self.rng.pick(&self.tiles).run(0, 3 * count);
        let table = table.run(self.rng.below(3), 1);
        if self.rng.below(2) == 0 {
            let src = self.part(3);
            self.b.copy(indices, src);
            self.b.push(Op::Gather {
                dst: data,
                table,
                indices,
                step: 1,
            });
        } else {
            self.b.push(Op::Iota {
                dst: indices,
                base: 0,
                partition_step: 1,
                ramp: [Dim::new(3, ROWS as i32)].into(),
            });
            self.b.push(Op::Scatter {
                table,
                src: data,
                indices,
                step: 15,
            });
        }
    }

    /// Moves a tile or a matrix to a new buffer, so that the old one dies.
    fn renew(&mut self) {
        if self.rng.below(4) == 0 {
            let new = self.b.scratch(Dtype::F32, (ROWS * WIDTH).into());
            let n = 1 + self.rng.below(2) as usize;
            self.b
                .dma(new, std::mem::replace(&mut self.matrices[n], new));
        } else {
            let new = self.fresh();
            let n = self.rng.below(self.tiles.len() as u32) as usize;
            let old = std::mem::replace(&mut self.tiles[n], new);
            let between = self.b.sbuf(Dtype::F32, ROWS, WIDTH);
            self.b.copy(between, old);
            self.b.copy(new, between);
        }
    }

    /// A body whose new buffers end with it: their values go back to the buffers from before.
    fn body(&mut self, depth: u32) {
        let tiles = self.tiles.clone();
        let matrices = self.matrices.clone();
        let sums = self.sums.clone();
        let count = self.rng.below(12);
        self.statements(count, depth);
        let pairs = tiles
            .iter()
            .zip(&self.tiles)
            .chain(matrices.iter().zip(&self.matrices));
        for (old, new) in pairs.filter(|(old, new)| old != new) {
            transfer(&mut self.b, *old, *new);
        }
        self.tiles = tiles;
        self.matrices = matrices;
        self.sums = sums;
    }

    fn control(&mut self, depth: u32) {
        let condition = self.b.sbuf(Dtype::I32, 1, 1);
        let src = self.part(1).rows(0, 1);
        self.b.copy(condition, src);
        let is_loop = self.rng.below(2) == 0;
        self.b.tensor_scalar(
            AluOp::And,
            condition,
            condition,
            Scalar::bits(if is_loop { 3 } else { 1 }),
        );
        if is_loop {
            self.b.push(Op::Loop {});
            self.body(depth);
            self.b.push(Op::While { condition });
            self.b
                .tensor_scalar(AluOp::Subtract, condition, condition, 1.0);
        } else {
            self.b.push(Op::If { condition });
            if self.rng.below(2) == 0 {
                self.body(depth);
                self.b.push(Op::Else {});
            }
        }
        self.body(depth);
        self.b.push(Op::End {});
    }

    fn statements(&mut self, statements: u32, depth: u32) {
        for _ in 0..statements {
            let count = 1 + self.rng.below(15);
            let a = self.part(count);
            let b = self.part(count);
            let column = self.part(1).column(0);
            let block = self.block(count);
            let scale = 3.0.into();
            let bias = if self.rng.below(2) == 0 {
                column.into()
            } else {
                5.0.into()
            };
            if !self.sums.is_empty() {
                (0..self.rng.below(4)).for_each(|_| self.use_sum());
            }
            match self.rng.below(16) {
                0..=2 => self.narrowed(count, |dst| Op::TensorTensor {
                    op: AluOp::Add,
                    dst,
                    a,
                    b,
                }),
                3 => self.narrowed(count, |dst| Op::Activate {
                    function: Function::Abs,
                    dst,
                    src: a,
                    scale,
                    bias,
                }),
                4 => self.product(count),
                5 => self.half_product(count),
                6 | 7 => self.b.dma(a, block),
                8 | 9 => self.b.dma(block, a),
                10 if a.buffer != b.buffer => transfer(&mut self.b, a, b),
                11 => self.indirect(count),
                12 => self.b.dma(a, self.input.run(count.into(), ROWS * count)),
                13 if depth > 0 => self.control(depth - 1),
                14 if self.mix.has_pins => self.use_pins(),
                _ => self.renew(),
            }
        }
    }
}

/// A transfer must not overlap itself, as one between pinned tiles might.
fn transfer(b: &mut Builder, dst: View, mut src: View) {
    if b.kernel()
        .pin(dst.buffer)
        .and(b.kernel().pin(src.buffer))
        .is_some()
    {
        let between = b.sbuf(Dtype::F32, ROWS, src.elements() as u32);
        b.copy(between, std::mem::replace(&mut src, between));
    }
    b.dma(dst, src);
}

fn kernel(seed: u64, mix: Mix) -> Kernel {
    let mut b = Builder::new(&format!("random {seed}"), &Chip::ALL[seed as usize % 3]);
    let matrix = |name: &str| Tensor::new(name, DType::F32, [ROWS as usize, WIDTH as usize]);
    // The writes go to the output and some reads to the input, which are the same memory.
    let input = b.input(matrix("state"), Dtype::F32);
    let source = b.input(matrix("source"), Dtype::F32);
    let state = b.output(matrix("new state").aliasing(Some(0)), Dtype::F32);
    let matrices = vec![
        state,
        b.scratch(Dtype::F32, state.elements()),
        b.scratch(Dtype::F32, state.elements()),
    ];
    matrices[1..]
        .iter()
        .for_each(|matrix| b.dma(*matrix, source));
    let mut g = Generator {
        b,
        rng: SplitMix(seed),
        tiles: Vec::new(),
        matrices,
        input,
        sums: Vec::new(),
        mix,
    };
    for _ in 0..2 + g.rng.below(14) {
        let tile = g.fresh();
        g.b.dma(tile, source);
        g.tiles.push(tile);
    }
    for _ in 0..mix.sums {
        let sum = g.new_sum();
        g.sums.push(sum);
    }
    g.statements(mix.statements, mix.depth);
    for Sum { cells, .. } in g.sums.clone() {
        g.narrowed(8, |dst| Op::Copy { dst, src: cells });
    }
    for (n, result) in g.tiles.iter().chain(&g.matrices[1..]).enumerate() {
        let output = g.b.output(matrix(&format!("result{n}")), Dtype::F32);
        g.b.dma(output, *result);
    }
    g.b.finish()
}

/// `OPENTRN_CASES` makes a longer run.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("OPENTRN_CASES").map_or(24, |cases| cases.parse().unwrap())
}

const EVERYTHING: Mix = Mix {
    statements: 50,
    padding: 12_000,
    depth: 3,
    sums: 10,
    has_pins: true,
};

/// Runs a kernel for each seed, and returns in how many tiles left PSUM, and in how many SBUF.
fn spills(mix: Mix) -> [usize; 2] {
    let mut counts = [0; 2];
    for seed in seeds() {
        let compiled = assert_matches_interpreter(&kernel(seed, mix), 3);
        let mut overflows = compiled.overflows.iter();
        counts[0] += usize::from(overflows.any(|overflow| overflow.memory == Memory::Psum));
        counts[1] += usize::from(compiled.spilled_bytes > 0);
    }
    counts
}

#[test]
fn straight_kernels_match_the_interpreter() {
    let mix = Mix {
        statements: 200,
        padding: 1500,
        sums: 2,
        ..Mix::default()
    };
    assert_eq!(spills(mix), [0, 0]);
}

#[test]
fn kernels_that_overflow_sbuf_match_the_interpreter() {
    let mix = Mix {
        statements: 120,
        padding: 20_000,
        ..Mix::default()
    };
    assert!(spills(mix)[1] > seeds().count() / 3);
}

#[test]
fn kernels_that_overflow_psum_match_the_interpreter() {
    let mix = Mix {
        statements: 60,
        sums: 11,
        ..Mix::default()
    };
    assert_eq!(spills(mix), [seeds().count(), 0]);
}

#[test]
fn tiles_that_fit_stay_on_the_chip_through_loops_and_branches() {
    let mix = Mix {
        statements: 60,
        padding: 100,
        depth: 3,
        sums: 1,
        has_pins: false,
    };
    assert_eq!(spills(mix), [0, 0]);
}

#[test]
fn loops_and_branches_that_overflow_match_the_interpreter() {
    let mix = Mix {
        padding: 20_000,
        has_pins: false,
        ..EVERYTHING
    };
    assert!(spills(mix).iter().all(|&count| count > seeds().count() / 3));
}

#[test]
fn tiles_among_pinned_ones_match_the_interpreter() {
    spills(Mix {
        depth: 0,
        sums: 5,
        ..EVERYTHING
    });
    assert!(
        spills(EVERYTHING)
            .iter()
            .all(|&count| count > seeds().count() / 3)
    );
}

#[test]
fn the_text_form_gives_the_same_kernel_and_the_same_file() {
    let kernel = kernel(1, EVERYTHING);
    let parsed: Kernel = kernel.to_string().parse().unwrap();
    assert!(parsed == kernel);
    assert!(compile(&parsed).to_bytes() == compile(&kernel).to_bytes());
}

#[test]
fn damaged_text_is_compiled_or_refused_without_a_panic() {
    let text = kernel(
        2,
        Mix {
            statements: 12,
            padding: 100,
            sums: 9,
            ..EVERYTHING
        },
    )
    .to_string();
    let mut rng = SplitMix(3);
    let mut refused = 0;
    let numbers = [
        "0",
        "1",
        "33",
        "128",
        "255",
        "-1",
        "65536",
        "2147483647",
        "4294967295",
        "18446744073709551615",
    ];
    let digits: Vec<usize> = text
        .match_indices(|c: char| c.is_ascii_digit())
        .map(|(at, _)| at)
        .collect();
    for _ in 0..1000 {
        let at = rng.pick(&digits);
        let damaged = format!("{}{}{}", &text[..at], rng.pick(&numbers), &text[at + 1..]);
        refused += u32::from(
            damaged
                .parse()
                .and_then(|module| opentrn_backend::compile(&module))
                .is_err(),
        );
    }
    assert!((300..1000).contains(&refused), "{refused}");
}
