//! Seeded properties of every set of kernels, against a plain loop. AVX-512's run here on a model
//! of its instructions, whatever the processor, and on the real ones where it has them.

use std::array::from_fn;
use std::rc::Rc;

use super::bf16_dot::{Dot, LEAST_EXPONENT_SUM, Pairs};
use super::*;
use crate::fp8::Fp8;
use crate::simd::vector::methods;
use crate::{FloatOp, Lane, SplitMix};

type Model = [f32; 16];

fn halves(word: f32) -> [u16; 2] {
    bytemuck::cast(word)
}

/// One step of `vdpbf16ps`, as Intel's manual describes it.
fn flushed_fma(sum: f32, a: u16, b: u16) -> f32 {
    let flush = |x: f32| if x.is_subnormal() { x * 0.0 } else { x };
    let [a, b] = [a, b].map(|half| flush(f32::from_bits(u32::from(half) << 16)));
    flush(a.mul_add(b, flush(sum)))
}

impl Pairs for Model {
    unsafe fn apart_with_dot<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        over(self, low: Self) -> Self =
            from_fn(|n| f32::from_bits(self[n].to_bits() | low[n].to_bits() >> 16));
        add_dot(self, a: Self, b: Self) -> Self = from_fn(|n| {
            let [a, b] = [a[n], b[n]].map(halves);
            flushed_fma(flushed_fma(self[n], a[1], b[1]), a[0], b[0])
        });
        least_below(self, pairs: Self) -> Self = from_fn(|n| {
            let below = halves(pairs[n]).map(|half| (half & 0x7fff).wrapping_sub(1));
            bytemuck::cast([0, 1].map(|half| halves(self[n])[half].min(below[half])))
        });
    }
}

const PORTABLE: Kernels = Kernels::of::<[f32; 8], [f32; 8], 4>();
const MODEL: Kernels = Kernels::of::<Model, [f32; 8], 8>();
const MODEL_BF16: Kernels = Kernels {
    bf16: Some(tiles::multiply::<Dot<Model>, 8>),
    ..MODEL
};

/// All that this processor can run.
fn all_kernels() -> Vec<(&'static str, Simd, Kernels)> {
    let mut all = vec![
        ("portable", Simd::PORTABLE, PORTABLE),
        ("model", Simd::PORTABLE, MODEL),
        ("model with bf16", Simd::PORTABLE, MODEL_BF16),
    ];
    for simd in Level::ALL[1..].iter().copied().filter_map(Simd::new) {
        all.push((simd.0.name(), simd, *simd.kernels()));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = Simd::new(Level::Avx512) {
        all.push(("avx512, untried", simd, x86::AVX512));
        if x86::has_fast_bf16_dot() {
            all.push(("avx512 with bf16, untried", simd, x86::AVX512_BF16));
        }
    }
    all
}

/// From 1 to one of `limits`, and often just that.
fn draw_size(random: &mut SplitMix, limits: &[usize]) -> usize {
    let most = random.pick(limits);
    let any = 1 + random.below(most);
    random.pick(&[most, any, any])
}

/// Around 2^`exponent`. One in `rarity` is anything at all.
fn draw_value(random: &mut SplitMix, exponent: i32, rarity: usize) -> f32 {
    let bits = random.bits() as u32;
    let special = [0.0, -0.0, f32::INFINITY, -f32::INFINITY, -f32::NAN, 1e-39];
    match random.below(2 * rarity) {
        0 => random.pick(&special),
        1 => f32::from_bits(bits),
        // Its low half is a bf16 of ordinary size too.
        _ => f32::from_bits(bits & 0x81ff_81ff | 0x3e00_3e00) * 2f32.powi(exponent + 1),
    }
}

/// An operand at an odd address and pitch, among bytes that are NaN in every type.
#[derive(Clone)]
struct Operand {
    bytes: Rc<[u8]>,
    pitch: usize,
    sides: [usize; 2],
    element: Element,
    is_transposed: bool,
    change: Change,
    /// By column and row.
    values: Vec<Vec<f32>>,
}

impl Operand {
    fn new(
        random: &mut SplitMix,
        kind: &Kind,
        [depth, width]: [usize; 2],
        is_plain: bool,
    ) -> Operand {
        let element = kind.element;
        let size = element.bytes();
        let is_transposed = !is_plain && random.below(4) < kind.transposes;
        let change = match element {
            _ if is_plain || random.below(4) > 0 => Change::None,
            Element::U8 => Change::Subtract(random.below(256) as u8),
            Element::F32 => Change::Part(random.pick(&[FloatOp::LowPart, FloatOp::HighPart])),
            _ => Change::None,
        };
        let [rows, len] = if is_transposed {
            [width, depth]
        } else {
            [depth, width]
        };
        let pitch = size * len + random.below(9);
        let mut bytes = vec![0xff; 1 + (rows - 1) * pitch + size * len];
        let mut values = vec![vec![0.0; depth]; width];
        for (n, column) in values.iter_mut().enumerate() {
            for (k, value) in column.iter_mut().enumerate() {
                let [row, place] = if is_transposed { [n, k] } else { [k, n] };
                let bytes = &mut bytes[1 + row * pitch + place * size..][..size];
                let mut lane = match element {
                    Element::U8 => [random.below(256) as f32],
                    _ => [draw_value(random, kind.exponent, kind.rarity)],
                };
                f32::narrow(Simd::PORTABLE, element, &lane, bytes);
                f32::widen(Simd::PORTABLE, element, bytes, &mut lane);
                match change {
                    Change::None => {}
                    Change::Subtract(zero) => lane[0] -= f32::from(zero),
                    Change::Half(_) | Change::HalfOfF16(_) => unreachable!("`half` makes those"),
                    Change::Part(op) => f32::combine(Simd::PORTABLE, op, &mut lane, &[0.0]),
                }
                *value = lane[0];
            }
        }
        Operand {
            bytes: bytes.into(),
            pitch,
            sides: [rows, len],
            element,
            is_transposed,
            change,
            values,
        }
    }

    /// The same words, as the first or the second `element` of each.
    fn half(&self, element: Element, half: u8) -> Operand {
        let size = size_of::<f32>();
        let value = |k: usize, n: usize| {
            let [row, place] = if self.is_transposed { [n, k] } else { [k, n] };
            let at = 1 + row * self.pitch + place * size + 2 * usize::from(half);
            let mut lane = [0.0];
            f32::widen(Simd::PORTABLE, element, &self.bytes[at..], &mut lane);
            lane[0]
        };
        let column = |(n, column): (usize, &Vec<f32>)| {
            Vec::from_iter((0..column.len()).map(|k| value(k, n)))
        };
        Operand {
            change: if element == Element::F16 {
                Change::HalfOfF16(half)
            } else {
                Change::Half(half)
            },
            values: self.values.iter().enumerate().map(column).collect(),
            ..self.clone()
        }
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix {
            grid: Grid::over(&self.bytes[1..], self.pitch, self.sides, self.element),
            is_transposed: self.is_transposed,
            change: self.change,
        }
    }
}

struct Kind {
    element: Element,
    exponent: i32,
    rarity: usize,
    /// In how many of four operands.
    transposes: usize,
}

/// `sum + a * b`, rounded to fp32's bits but not to its range: fp32's own, scaled to about 1.
fn wide_fma(sum: f64, a: f64, b: f64) -> f64 {
    if !(sum + a * b).is_finite() || a * b == 0.0 {
        return sum + a * b;
    }
    let octave = |x: f64| f64::from_bits(x.to_bits() & 0x7ff << 52);
    let scale = octave(sum.abs().max((a * b).abs()));
    // A tiny term still breaks a tie.
    let kept = |x: f64| {
        if x == 0.0 {
            0.0
        } else {
            x.abs().max(1e-30).copysign(x) as f32
        }
    };
    let scaled = kept(a / octave(a)).mul_add(kept(b * octave(a) / scale), kept(sum / scale));
    f64::from(scaled) * scale
}

/// The definition, in docs/numerics.md.
fn plain_sum(weights: &[f32], moving: &[f32]) -> f32 {
    let sum = |fma: fn(f64, f64, f64) -> f64| {
        let run = |(weights, moving): (&[f32], &[f32])| {
            let terms = weights.iter().zip(moving);
            terms.fold(0.0, |sum, (&w, &x)| fma(sum, w.into(), x.into()))
        };
        let runs = Vec::from_iter(weights.chunks(RUN).zip(moving.chunks(RUN)).map(run));
        let added = |sums: &[f64]| sums.iter().copied().reduce(|a, b| fma(a, b, 1.0)).unwrap();
        added(&Vec::from_iter(runs.chunks(2).map(added))) as f32
    };
    let narrow = sum(|sum, a, b| (a as f32).mul_add(b as f32, sum as f32).into());
    if narrow.is_finite() {
        narrow
    } else {
        sum(wide_fma)
    }
}

fn stretches(random: &mut SplitMix, element: Element) -> Vec<Stretch> {
    let count = match Change::None.is_done_in_registers(element) {
        true => random.pick(&[1, 1, 1, 2, 3]),
        false => 1,
    };
    let mut ends = [0; 2];
    let stretch = |_| {
        let len = match count {
            1 => draw_size(random, &[1, 4, 16, 17, 40, 130, 130]),
            _ => Stretch::SHORTEST + random.below(25),
        };
        let [moving, out] = ends.map(|end| end + random.below(3));
        ends = [moving + len, out + len];
        Stretch { moving, out, len }
    };
    (0..count).map(stretch).collect()
}

fn check(seed: u64, kinds: impl FnOnce(&mut SplitMix) -> [Kind; 2]) {
    let random = &mut SplitMix(seed);
    let kinds = kinds(random);
    let mut stretches = stretches(random, kinds[1].element);
    let rows = draw_size(random, &[1, 2, 4, 9, 20, 40, 128]);
    if rows <= 2 && stretches.len() == 1 && random.below(4) == 0 {
        stretches[0].len += 1100;
    }
    let last = stretches[stretches.len() - 1];
    let term = |_| {
        let depth = draw_size(random, &[8, 32, 64, 128, 128]);
        let moving = [depth, last.moving + last.len];
        [
            Operand::new(random, &kinds[0], [depth, rows], false),
            Operand::new(random, &kinds[1], moving, stretches.len() > 1),
        ]
    };
    let mut operands = Vec::from_iter((0..1 + seed % 5 / 3 * 2).map(term));
    let sides = random.pick(&[[true, false], [false, true], [true, true]]);
    let are_words = [0, 1].map(|n| sides[n] && kinds[n].element == Element::F32);
    if are_words.contains(&true) && random.below(2) == 0 {
        let elements = [Element::Bf16, Element::Bf16, Element::F16];
        let element = random.pick(&elements[..if stretches.len() == 1 { 3 } else { 2 }]);
        let halves = random.pick::<&[u8]>(&[&[0, 1], &[0, 1], &[1, 0, 0]]);
        let split = |term: &[Operand; 2], half: u8| {
            from_fn(|n| {
                if are_words[n] {
                    term[n].half(element, half)
                } else {
                    term[n].clone()
                }
            })
        };
        let terms = operands
            .iter()
            .flat_map(|term| halves.iter().map(move |&half| split(term, half)));
        operands = terms.collect();
    }
    let accumulate = random.below(2) == 1;
    let stride = last.out + last.len + random.below(3);
    let exponent = (kinds[0].exponent + kinds[1].exponent).clamp(-120, 120);
    let before = Vec::from_iter((0..rows * stride).map(|_| draw_value(random, exponent, 50)));

    let mut expected = before.clone();
    for (row, sums) in expected.chunks_mut(stride).enumerate() {
        for (stretch, n) in stretches
            .iter()
            .flat_map(|s| (0..s.len).map(move |n| (s, n)))
        {
            let terms = operands.iter().map(|[weights, moving]| {
                plain_sum(&weights.values[row], &moving.values[stretch.moving + n])
            });
            let out = &mut sums[stretch.out + n];
            let total = accumulate.then_some(*out).into_iter().chain(terms);
            let total = total.reduce(|a, b| a + b).unwrap();
            *out = if total.is_nan() { f32::NAN } else { total };
        }
    }

    let terms = Vec::from_iter(operands.iter().map(|x| x.each_ref().map(Operand::matrix)));
    let workspace = &mut Workspace::default();
    for (name, simd, kernels) in all_kernels() {
        let mut sums = before.clone();

        let product = Product {
            terms: &terms,
            out: Grid::of_mut(&mut sums, stride),
            stretches: &stretches,
            accumulate,
        };
        // SAFETY: the processor has all of these.
        unsafe { kernels.multiply(simd, product, workspace) };
        for (at, (got, expected)) in sums.iter().zip(&expected).enumerate() {
            assert!(
                got.to_bits() == expected.to_bits(),
                "{name}, seed {seed}: sum {at} is {got:e}, not {expected:e}"
            );
        }
    }
}

/// `$OPENTRN_EVERY` asks for more.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var_os("OPENTRN_EVERY").map_or(1, |_| 20)
}

#[test]
fn every_type_gives_the_bits_of_the_plain_loop() {
    let floats = [
        Element::Bf16,
        Element::Bf16,
        Element::F16,
        Element::F32,
        Element::F32,
    ];
    let bytes = Fp8::ALL.map(Element::Fp8);
    let elements = [&floats[..], &floats, &bytes, &[Element::U8; 2]].concat();
    for seed in seeds(400) {
        check(seed, |random| {
            let element = random.pick(&elements);
            let other = match element {
                Element::U8 => element,
                _ => random.pick(&floats),
            };
            let transposes = random.pick(&[0, 0, 2, 4]);
            let elements = random.pick(&[[element; 2], [element; 2], [element, other]]);
            elements.map(|element| Kind {
                element,
                exponent: 0,
                rarity: 1 << 40,
                transposes,
            })
        });
    }
}

#[test]
fn so_do_subnormals_overflows_infinities_and_nans() {
    // The sums of the first three are subnormal, and the next three lie around the least that the
    // bf16 dot product takes.
    let exponents = [
        [-70, -70],
        [-130, 20],
        [0, -128],
        [-55, -55],
        [-54, -54],
        [-120, 11],
    ];
    let exponents = [&exponents[..], &[[0, 0], [62, 62], [63, 63], [125, 0]]].concat();
    for seed in seeds(300) {
        check(seed, |random| {
            let element = random.pick(&[Element::Bf16, Element::Bf16, Element::F32]);
            let rarity = random.pick(&[200, 5000, 1 << 40]);
            let transposes = random.pick(&[0, 0, 4]);
            random.pick(&exponents).map(|exponent| Kind {
                element,
                exponent,
                rarity,
                transposes,
            })
        });
    }
}

/// (1 + 2^-7)^2 - (1 + 2^-6) is 2^-14 of a product: the finest sum that there is.
#[test]
fn the_dot_product_is_used_just_as_far_as_no_sum_is_subnormal() {
    for (exponent, is_used) in [
        (LEAST_EXPONENT_SUM - 71, true),
        (LEAST_EXPONENT_SUM - 72, false),
    ] {
        let bf16 = |exponent: u32, rest: u16| [(exponent as u16) << 7 | rest; 32];
        let weights = [bf16(71, 1), bf16(71, 0x8000)];
        let moving = [bf16(exponent, 1), bf16(exponent, 2)];
        let term = [&weights, &moving].map(|rows| {
            Matrix::new(Grid::over(
                bytemuck::cast_slice(rows),
                64,
                [2, 32],
                Element::Bf16,
            ))
        });
        let mut sums = [0f32; 32 * 32];
        let out = Grid::of_mut(&mut sums, 32);
        let stretches = [Stretch::whole(32)];
        let task = Task::new(Simd::PORTABLE, term, out, &stretches, false);
        // SAFETY: the model runs anywhere, and the operands are plain and fit.
        let left = unsafe { tiles::multiply::<Dot<Model>, 8>(&task, 0, &mut Panels::default()) };
        assert_eq!(left.is_none(), is_used);
        assert_eq!(sums[0], if is_used { f32::MIN_POSITIVE } else { 0.0 });
    }
}

/// A dot product that is wrong in the way numbered `FAULT`.
struct Faulty<const FAULT: u8>;

impl<const FAULT: u8> tiles::Method for Faulty<FAULT> {
    type V = Model;
    const ROWS_IN_CELL: usize = 2;

    methods! {
        cells(first: Model, second: Model) -> Model = first.over(second);
        step(sums: Model, narrow: Model, wide: Model) -> Model = from_fn(|n| {
            let [a, b] = [narrow[n], wide[n]].map(halves);
            match FAULT {
                // The low half first.
                0 => flushed_fma(flushed_fma(sums[n], a[0], b[0]), a[1], b[1]),
                // The pair's own sum first.
                1 => sums[n] + flushed_fma(flushed_fma(0.0, a[1], b[1]), a[0], b[0]),
                // As it should be, but on subnormals too.
                _ => sums.add_dot(narrow, wide)[n],
            }
        });
        note(summary: Model, cells: Model) -> Model = summary.least_below(cells);
        is_exact(summaries: [&[u16]; 2]) -> bool = FAULT == 2 || Dot::<Model>::is_exact(summaries);
    }
}

#[test]
fn the_trial_passes_right_kernels_and_no_other_dot_product() {
    // SAFETY: the processor has all of these.
    let passes = |simd, kernels: &Kernels| unsafe { trial::agree(simd, [kernels, &PORTABLE]) };
    for (name, simd, kernels) in all_kernels() {
        assert!(passes(simd, &kernels), "{name}");
    }
    let faulty: [Tiled; 3] = [
        tiles::multiply::<Faulty<0>, 8>,
        tiles::multiply::<Faulty<1>, 8>,
        tiles::multiply::<Faulty<2>, 8>,
    ];
    for (fault, bf16) in faulty.map(Some).into_iter().enumerate() {
        assert!(
            !passes(Simd::PORTABLE, &Kernels { bf16, ..MODEL }),
            "fault {fault}"
        );
    }
}

#[test]
fn every_fp8_value_is_one_of_bf16() {
    for form in Fp8::ALL {
        for byte in 0..=u8::MAX {
            assert_eq!(
                u32::from(form.to_bf16(byte)) << 16,
                form.decode(byte).to_bits()
            );
        }
    }
}
