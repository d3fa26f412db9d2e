//! Fourier transforms, as matmuls.
//!
//! A short transform is a product with its matrix. A longer one is factored (Cooley and Tukey), and
//! one with no small factor becomes a convolution whose length is a power of two (Bluestein). So
//! the work grows as n log n for every length, and the tables as n.

use std::f64::consts::TAU;

use super::number::Number;
use crate::*;

/// The Tensor Engine sums 128 terms in one matmul.
const DIRECT: usize = 128;
/// Bluestein's tables for a prime of this size take 1 GiB, and grow with it.
const LONGEST: usize = 1 << 24;

/// The result is not empty.
pub fn transform<'a>(fft: &Fft, x: Number<'a>) -> Result<Number<'a>> {
    if fft.lengths.iter().any(|&length| length > LONGEST) {
        return Err(Error::unsupported(
            "an `fft` of more than 2^24 points in one dimension",
        ));
    }
    let last = x.dims().len() - 1;
    let length = fft.lengths[fft.lengths.len() - 1];
    let outer = |x: Number<'a>| (last + 1 - fft.lengths.len()..last).fold(x, along);
    // The inverse is the conjugate of the conjugate's transform.
    let scale = fft
        .lengths
        .iter()
        .map(|&n| n as f64)
        .product::<f64>()
        .recip();
    Ok(match fft.kind {
        FftKind::Forward => outer(along(x, last)),
        FftKind::Inverse => outer(along(x.conj(), last)).conj().map(|part| part * scale),
        FftKind::FromReal => outer(along(x, last).slice(last, 0..length / 2 + 1)),
        FftKind::ToReal => {
            let half = outer(x.conj());
            let mirrored = half.slice(last, 1..length.div_ceil(2)).conj();
            let mirrored = mirrored.map(|part| part.reverse(&[last]));
            (along(Number::concatenate(&[half, mirrored], last), last).re * scale).into()
        }
    })
}

fn along(x: Number, dim: usize) -> Number {
    let length = x.dims()[dim];
    let order = [&other_dims(x.dims().len(), &[&[dim]])[..], &[dim]].concat();
    let moved = x.map(|part| part.transpose(&order));
    rows(moved.reshape(&[x.re.count() / length, length]))
        .reshape(moved.dims())
        .map(|part| part.transpose(&inverse(&order)))
}

/// The transform of each row of a matrix.
fn rows(x: Number) -> Number {
    let count = x.dims()[0];
    let length = x.dims()[1];
    if length == 1 {
        return x;
    }
    if length <= DIRECT {
        return direct(x);
    }
    let Some(first) = first_factor(length) else {
        return convolved(x);
    };
    let rest = length / first;
    let twiddles = roots(x, &[1, rest, first], length, |at| at / first * (at % first));
    let turned = direct(x.reshape(&[count, first, rest])) * twiddles;
    rows(turned.transposed().reshape(&[count * first, rest]))
        .reshape(&[count, first, rest])
        .transposed()
        .reshape(x.dims())
}

/// The transform along dimension 1, which becomes the last.
fn direct(x: Number) -> Number {
    let length = x.dims()[1];
    let matrix = roots(x, &[length, length], length, |at| {
        at / length * (at % length)
    });
    let dims = DotDims {
        lhs_contracting: vec![1],
        rhs_contracting: vec![0],
        ..DotDims::default()
    };
    x.dot(matrix, &dims)
}

/// A factor that leaves stages of about equal length, since a very short one wastes the engine.
fn first_factor(length: usize) -> Option<usize> {
    let stages = (length - 1).ilog(DIRECT) + 1;
    let mut factors = (2..=DIRECT).filter(|&factor| length.is_multiple_of(factor));
    let even = factors.clone().find(|factor| factor.pow(stages) >= length);
    even.or_else(|| factors.next_back())
}

/// With `jk = (j^2 + k^2 - (k - j)^2) / 2`, the transform is a convolution between two chirps.
fn convolved(x: Number) -> Number {
    let length = x.dims()[1];
    let padded = (2 * length - 1).next_power_of_two();
    let chirp = roots(x, &[1, length], 2 * length, |at| at * at);
    let widened = |x: Number<'_>, before: usize| [before, padded - before - x.dims()[1]];
    let tail = chirp.slice(1, 1..length).map(|part| part.reverse(&[1]));
    let filter =
        chirp.padded(1, widened(chirp, 0)) + tail.padded(1, widened(tail, padded + 1 - length));
    let spectrum = rows((x * chirp).padded(1, widened(x, 0))) * rows(filter.conj());
    let convolution = rows(spectrum.conj()).slice(1, 0..length).conj();
    (convolution * chirp).map(|part| part * (padded as f64).recip())
}

/// A table, in the type of `like`, of `exp(-2 pi i power(position) / order)`.
fn roots<'a>(
    like: Number<'a>,
    dims: &[usize],
    order: usize,
    power: impl Fn(usize) -> usize,
) -> Number<'a> {
    let shape = ArrayShape::new(like.re.element(), dims);
    // Whole quarter turns are taken out, so that 1, i, -1 and -i are exact.
    let cosine = |quarters: usize| {
        let angle = (quarters % order) as f64 / order as f64 * (TAU / 4.0);
        match quarters / order % 4 {
            0 => libm::cos(angle),
            1 => -libm::sin(angle),
            2 => -libm::cos(angle),
            _ => libm::sin(angle),
        }
    };
    let table = |shift: usize| {
        let values = (0..shape.count()).map(|at| cosine(power(at) % order * 4 + shift));
        let bits = values.map(|value| shape.element.encode(value));
        like.re
            .graph()
            .constant(Literal::from_bits(shape.clone(), bits))
    };
    Number::new(table(0), table(order))
}
