//! The Tensor Engine's kernels on one thread: `cargo bench -p opentrn-num [-- WORD]`.
//!
//! Each figure is the best of many short rounds, so a busy machine changes it little. Matmuls are
//! held against the processor's rate of fused multiply-adds, and streams against reading their
//! bytes. `$OPENTRN_SIMD` picks another level.

use std::hint::black_box;
use std::time::Instant;

use opentrn_num::fp8::Fp8;
use opentrn_num::simd::{Change, Grid, Level, Matrix, Product, Simd, Stretch, Workspace};
use opentrn_num::{Buffer, Element, Lane, split_mix};

/// The bytes between partitions in the emulator.
const SBUF_PITCH: usize = (256 << 10) + 4672;
const PSUM_PITCH: usize = (16 << 10) + 1088;
/// More than any cache holds.
const STREAM_BYTES: usize = 128 << 20;
/// The inputs of a layer, and its outputs.
const LAYER: usize = 1024;

/// The least seconds that `work` takes.
fn best(rounds: usize, mut work: impl FnMut()) -> f64 {
    let seconds = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..rounds).map(seconds).fold(f64::MAX, f64::min)
}

/// The same for each of some parts, which take turns so that none finds its data in a cache.
fn best_of_parts(parts: usize, mut work: impl FnMut(usize)) -> f64 {
    let mut least = vec![f64::MAX; parts];
    for part in (0..parts).cycle().take(5 * parts) {
        least[part] = least[part].min(best(1, || work(part)));
    }
    least.iter().sum()
}

/// Multiply-adds a second, from twelve independent chains of `LANES` lanes in all.
fn peak<const LANES: usize>(simd: Simd) -> f64 {
    const STEPS: usize = 20_000;
    let seconds = best(200, || {
        simd.run(
            #[inline(always)]
            || {
                let [a, b] = black_box([0.5f32, 1.0]);
                let mut sums = black_box([1.0f32; LANES]);
                for _ in 0..STEPS {
                    sums.iter_mut().for_each(|sum| *sum = sum.mul_add(a, b));
                }
                black_box(sums);
            },
        );
    });
    (STEPS * LANES) as f64 / seconds
}

/// Rows of small numbers, each `pitch` bytes after the one before.
fn filled(
    simd: Simd,
    buffer: &mut Buffer,
    pitch: usize,
    sides: [usize; 2],
    element: Element,
) -> Grid<'_> {
    let [rows, width] = sides;
    let seed = &mut 1;
    let values = Vec::from_iter((0..width).map(|_| (split_mix(seed) % 64) as f32 / 8.0));
    let bytes = buffer.take::<u8>(rows * pitch);
    for row in bytes.chunks_mut(pitch) {
        f32::narrow(simd, element, &values, row);
    }
    Grid::over_mut(bytes, pitch, sides, element)
}

/// Seconds for one matmul of tiles in SBUF.
fn on_chip(
    simd: Simd,
    (element, change): (Element, Change),
    [depth, rows, columns]: [usize; 3],
) -> f64 {
    let [sbuf, psum] = &mut <[Buffer; 2]>::default();
    let sbuf = filled(simd, sbuf, SBUF_PITCH, [depth, 128 + columns], element);
    let term = [0..rows, 128..128 + columns].map(|part| Matrix {
        change,
        ..Matrix::new(sbuf.part(0..depth, part))
    });
    let out = filled(simd, psum, PSUM_PITCH, [rows, columns], Element::F32);
    let workspace = &mut Workspace::default();
    best(100, || {
        let product = Product {
            terms: &[term],
            out,
            stretches: &[Stretch::whole(columns)],
            accumulate: true,
        };
        simd.matmul(product, workspace);
    })
}

/// Seconds to multiply one token by all of `weights`, in tiles of `tile` outputs.
fn one_token(simd: Simd, weights: Matrix, tile: usize) -> f64 {
    let element = weights.grid.element();
    let token = &mut Buffer::default();
    let token = Matrix::new(filled(simd, token, 64, [128, 1], element));
    let sums = &mut vec![0f32; tile];
    let workspace = &mut Workspace::default();
    // Each square of the weights is one layer's.
    let layers = weights.grid.sides()[0] / LAYER;
    best_of_parts(layers, |layer| {
        let grid = weights
            .grid
            .part(layer * LAYER..(layer + 1) * LAYER, 0..LAYER);
        for n in (0..LAYER).step_by(tile) {
            let term = |k: usize| {
                let grid = match weights.is_transposed {
                    true => grid.part(n..n + tile, k..k + 128),
                    false => grid.part(k..k + 128, n..n + tile),
                };
                let changes = match weights.change {
                    Change::Half(_) => &[Change::Half(0), Change::Half(1)][..],
                    _ => &[Change::None],
                };
                changes.iter().map(move |&change| {
                    [
                        token,
                        Matrix {
                            grid,
                            change,
                            ..weights
                        },
                    ]
                })
            };
            let product = Product {
                terms: &Vec::from_iter((0..LAYER).step_by(128).flat_map(term)),
                out: Grid::of_mut(sums, tile),
                stretches: &[Stretch::whole(tile)],
                accumulate: false,
            };
            simd.matmul(product, workspace);
        }
    })
}

fn matmuls(simd: Simd, peak: f64) {
    let full = [128, 128, 512];
    let others = [
        Element::F32,
        Element::F16,
        Element::Fp8(Fp8::E4M3),
        Element::U8,
    ];
    let shapes = [
        full,
        [128, 128, 222],
        [128, 128, 128],
        [64, 128, 512],
        [128, 64, 512],
        [32, 64, 160],
        [12, 32, 319],
        [128, 8, 512],
        [128, 4, 512],
        [128, 1, 512],
        [128, 128, 8],
        [128, 128, 4],
        [128, 128, 1],
        [128, 1, 1],
    ];
    let cases = shapes.map(|shape| ((Element::Bf16, Change::None), shape));
    let others = others.map(|element| ((element, Change::None), full));
    let pairs = ((Element::F32, Change::Half(1)), full);
    for (element, shape) in cases.into_iter().chain(others).chain([pairs]) {
        let seconds = on_chip(simd, element, shape);
        let share = 100.0 * shape.iter().product::<usize>() as f64 / seconds / peak;
        let micros = 1e6 * seconds;
        println!(
            "{element:?}, depth, rows, columns {shape:?}: {micros:.2} us, {share:.0}% of peak"
        );
    }
}

/// Weights that are larger than the caches.
fn streams(simd: Simd) {
    let buffer = &mut Buffer::default();
    for element in [Element::Bf16, Element::F32] {
        let pitch = LAYER * element.bytes();
        let words = buffer.take::<u64>(STREAM_BYTES / 8);
        let layers = Vec::from_iter(words.chunks(LAYER * pitch / 8));
        let rate = |seconds: f64| STREAM_BYTES as f64 / seconds / 1e9;
        let reading = rate(best_of_parts(layers.len(), |layer| {
            black_box(simd.run(|| layers[layer].iter().fold(0, |all, word| all ^ word)));
        }));
        let grid = filled(simd, buffer, pitch, [STREAM_BYTES / pitch, LAYER], element);
        let orders = [
            ("[in, out]", false, Change::None),
            ("[out, in]", true, Change::None),
            ("[out, in] as pairs of bf16", true, Change::Half(0)),
        ];
        let orders = &orders[..if element == Element::F32 { 3 } else { 2 }];
        for (&(order, is_transposed, change), tile) in
            orders.iter().flat_map(|order| [(order, 512), (order, 128)])
        {
            let weights = Matrix {
                grid,
                is_transposed,
                change,
            };

            let ours = rate(one_token(simd, weights, tile));
            println!(
                "{element:?}, one token, {order} by {tile}: {ours:.1} GB/s, reading {reading:.1}"
            );
        }
    }
}

fn transposes(simd: Simd) {
    let [sbuf, psum] = &mut <[Buffer; 2]>::default();
    for element in [Element::U8, Element::U16, Element::U32] {
        let from = filled(simd, sbuf, SBUF_PITCH, [128; 2], element);
        let to = filled(simd, psum, PSUM_PITCH, [128; 2], element);
        let seconds = best(300, || simd.transpose(from, to));
        println!(
            "{element:?}, transpose of 128 by 128: {:.2} us",
            1e6 * seconds
        );
    }
}

fn main() {
    let asked = std::env::var("OPENTRN_SIMD").ok();
    let level = asked.map_or(Some(Level::detect()), |name| Level::from_name(&name));
    let level = level.expect("$OPENTRN_SIMD names a level");
    let simd = Simd::new(level).expect("this processor has the level");
    let word = std::env::args().skip(1).find(|word| word != "--bench");
    let is_wanted = |part: &str| word.as_ref().is_none_or(|word| word == part);
    if is_wanted("matmuls") {
        let peak = match level {
            Level::Avx512 => peak::<192>(simd),
            _ => peak::<96>(simd),
        };
        println!("{}: a peak of {:.1} GFLOPS", level.name(), 2e-9 * peak);
        matmuls(simd, peak);
    }
    if is_wanted("streams") {
        streams(simd);
    }
    if is_wanted("transposes") {
        transposes(simd);
    }
}
