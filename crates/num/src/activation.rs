//! Piecewise-cubic functions, as the activation engine evaluates them.

use std::sync::Arc;

use crate::lane::stored_as;
use crate::simd::{Grid, Simd, Source, zip};

/// `d[0] + d[1] t + d[2] t² + d[3] t³`, where `t = x - x0`.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(32))]
pub struct Bucket {
    d: [f32; 4],
    x0: f32,
    padding: [f32; 3],
}

impl Bucket {
    const ZERO: Bucket = Bucket::new([0.0; 4], 0.0);
    const LINE: Bucket = Bucket::new([0.0, 1.0, 0.0, 0.0], 0.0);
    const PARABOLA: Bucket = Bucket::new([0.0, 0.0, 1.0, 0.0], 0.0);

    pub const fn new(d: [f32; 4], x0: f32) -> Bucket {
        Bucket {
            d,
            x0,
            padding: [0.0; 3],
        }
    }

    #[inline(always)]
    fn at(&self, x: f32) -> f32 {
        let t = x - self.x0;
        ((self.d[3] * t + self.d[2]) * t + self.d[1]) * t + self.d[0]
    }
}

/// The buckets of one sign and exponent: the bucket is `first + (mantissa >> shift)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Octave {
    pub first: u16,
    pub shift: u16,
}

/// Only one sign is stored, and the other is its reflection.
#[derive(Clone, Copy, Debug)]
pub struct Symmetry {
    pub stores_negative: bool,
    pub negates: bool,
    pub offset: f32,
}

#[derive(Clone, Debug)]
pub struct Function {
    /// Never empty. An index past the end takes the last.
    pub buckets: Arc<[Bucket]>,
    /// By the top nine bits of the argument.
    pub octaves: Box<[Octave; 512]>,
    /// For each sign, the magnitude bits from which one bucket serves, and that bucket.
    pub large: [(u32, u32); 2],
    pub symmetry: Option<Symmetry>,
    pub at_zero: f32,
    pub at_nan: f32,
    pub at_infinity: [f32; 2],
}

/// What is applied to the arguments of each row first: `x * scale + bias`.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub source: Source<'a, f32>,
    pub scales: &'a [f32],
    pub biases: &'a [f32],
}

impl Arguments<'_> {
    /// Writes them to `dst`, which is fp32 or bf16, as the source is.
    pub fn write(self, simd: Simd, dst: Grid) {
        simd.run(
            #[inline(always)]
            || self.map(dst, |x| x),
        );
    }

    /// As measured on Trainium2: rounded once, with a subnormal product as zero. A scale of 1 or -1
    /// leaves a subnormal `x` as it is; the measurement did not cover that.
    #[inline(always)]
    fn map(self, dst: Grid, function: impl Fn(f32) -> f32 + Copy) {
        let of_row = |row: usize| {
            let scale = self.scales[row];
            let bias = self.biases[row];
            let least_product = if scale.abs() == 1.0 {
                0.0
            } else {
                f32::MIN_POSITIVE
            };
            move |x: f32, _| {
                let sum = x.mul_add(scale, bias);
                function(if (x * scale).abs() < least_product {
                    bias
                } else {
                    sum
                })
            }
        };
        let unused = Source::Constant(0.0);
        stored_as!(self.source.element(), Src => stored_as!(dst.element(), Dst =>
            zip::<f32, Src, f32, Dst, _>(dst, self.source, unused, of_row)))
    }
}

/// The functions whose tables come to a single operation.
#[derive(Clone, Copy, Debug)]
enum Simple {
    Identity,
    Relu,
    Square,
}

/// A function, with what makes it quick to apply.
#[derive(Clone, Debug)]
pub struct Activation {
    function: Function,
    simple: Option<Simple>,
    #[cfg(target_arch = "x86_64")]
    cells: std::sync::OnceLock<Option<crate::simd::Cells>>,
}

impl Activation {
    pub fn new(function: Function) -> Activation {
        Activation {
            simple: function.as_simple(),
            function,
            #[cfg(target_arch = "x86_64")]
            cells: Default::default(),
        }
    }

    pub fn function(&self) -> &Function {
        &self.function
    }

    /// Whether [`Activation::apply_simple`] serves it.
    pub fn is_simple(&self) -> bool {
        self.simple.is_some()
    }

    /// Writes the function of the arguments to `dst` in one pass. Both are fp32 or bf16.
    pub fn apply_simple(&self, simd: Simd, dst: Grid, arguments: Arguments) {
        simd.run(
            #[inline(always)]
            || match self.simple.expect("the function is simple") {
                // Only -0 changes, to the +0 that the table gives.
                Simple::Identity => arguments.map(dst, |x| x + 0.0),
                Simple::Relu => arguments.map(dst, |x| if x <= 0.0 { 0.0 } else { x }),
                Simple::Square => arguments.map(dst, |x| x * x),
            },
        );
    }

    /// Replaces each value by the function's.
    pub fn apply(&self, simd: Simd, values: &mut [f32]) {
        let function = &self.function;
        simd.run(
            #[inline(always)]
            || match function.polynomials() {
                Some([positive, negative]) => function.map(values, |x| {
                    if x.is_sign_negative() {
                        negative.at(x)
                    } else {
                        positive.at(x)
                    }
                }),
                None => {
                    let done = simd.look_up(self, values);
                    function.map(&mut values[done..], |x| {
                        function.bucket(function.index(x.to_bits())).at(x)
                    });
                }
            },
        );
    }

    /// They are made for the first call with more values than a column of a tile has.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn cells(&self, values: usize) -> Option<&crate::simd::Cells> {
        const COLUMN: usize = 128;
        if values > COLUMN {
            self.cells
                .get_or_init(|| crate::simd::Cells::of(&self.function));
        }
        self.cells.get()?.as_ref()
    }
}

const SIGN: u32 = 1 << 31;

/// [`Symmetry`] as masks, so that applying it takes no branch.
#[derive(Clone, Copy)]
pub(crate) struct Reflection {
    /// The argument is `bits & keep | force`; the result is reflected where that changed the sign.
    pub keep: u32,
    pub force: u32,
    pub flip: u32,
    pub offset: f32,
}

impl Function {
    /// The one bucket of each sign, if there are no others.
    #[inline(always)]
    fn polynomials(&self) -> Option<[Bucket; 2]> {
        let has_octaves = self.large.iter().any(|&(from, _)| from > 1);
        (!has_octaves).then(|| self.large.map(|(_, bucket)| *self.bucket(bucket)))
    }

    fn as_simple(&self) -> Option<Simple> {
        const INFINITY: f32 = f32::INFINITY;
        let buckets = self.polynomials()?;
        let is_plain =
            self.symmetry.is_none() && self.at_zero.to_bits() == 0 && self.at_nan.is_nan();
        let is = |sides: [Bucket; 2], below: f32| {
            let bytes = bytemuck::bytes_of::<[Bucket; 2]>;
            let bits = |values: [f32; 2]| values.map(f32::to_bits);
            bytes(&buckets) == bytes(&sides) && bits(self.at_infinity) == bits([INFINITY, below])
        };
        let known = [
            (Simple::Identity, [Bucket::LINE; 2], -INFINITY),
            (Simple::Relu, [Bucket::LINE, Bucket::ZERO], 0.0),
            (Simple::Square, [Bucket::PARABOLA; 2], INFINITY),
        ];
        let found = known
            .into_iter()
            .find(|&(_, sides, below)| is_plain && is(sides, below));
        found.map(|(simple, ..)| simple)
    }

    #[inline(always)]
    fn bucket(&self, index: u32) -> &Bucket {
        &self.buckets[(index as usize).min(self.buckets.len() - 1)]
    }

    #[inline(always)]
    fn index(&self, bits: u32) -> u32 {
        let (from, large) = self.large[bits as usize >> 31];
        if bits & !SIGN >= from {
            large
        } else {
            self.index_in_octave(bits)
        }
    }

    #[inline(always)]
    pub(crate) fn index_in_octave(&self, bits: u32) -> u32 {
        let octave = self.octaves[bits as usize >> 23];
        u32::from(octave.first) + ((bits & 0x7f_ffff) >> octave.shift)
    }

    pub(crate) fn reflection(&self) -> Reflection {
        let sign_if = |holds| if holds { SIGN } else { 0 };
        self.symmetry.map_or(
            Reflection {
                keep: !0,
                force: 0,
                flip: 0,
                offset: 0.0,
            },
            |symmetry| Reflection {
                keep: !SIGN,
                force: sign_if(symmetry.stores_negative),
                flip: sign_if(symmetry.negates),
                offset: symmetry.offset,
            },
        )
    }

    /// Wraps the function of the stored side in the reflection and the special values.
    #[inline(always)]
    fn map(&self, values: &mut [f32], stored: impl Fn(f32) -> f32) {
        let Reflection {
            keep,
            force,
            flip,
            offset,
        } = self.reflection();
        let Function {
            at_zero,
            at_nan,
            at_infinity: [at_positive, at_negative],
            ..
        } = *self;
        for value in values {
            let x = *value;
            let folded = value.to_bits() & keep | force;
            let y = stored(f32::from_bits(folded));
            let y = if folded == x.to_bits() {
                y
            } else {
                f32::from_bits(y.to_bits() ^ flip) + offset
            };
            let y = if x == 0.0 { at_zero } else { y };
            let y = if x == f32::INFINITY { at_positive } else { y };
            let y = if x == f32::NEG_INFINITY {
                at_negative
            } else {
                y
            };
            *value = if x.is_nan() { at_nan } else { y };
        }
    }
}
