use half::{bf16, f16};
use opentrn_num::fp8::Fp8;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane, Noise};

use crate::{is_same, levels, random_words};

/// Values of every magnitude, half of them at or next to a tie of some narrow type. Their number is
/// odd, so that each vector loop has a remainder.
fn values() -> Vec<f32> {
    let value = |word: u64| {
        let tie = 1 << (12 + (word >> 32) % 10);
        let near_tie = (word as u32 & !(tie - 1) | tie) - 1 + (word >> 40) as u32 % 3;
        f32::from_bits(if word >> 63 == 0 {
            word as u32
        } else {
            near_tie
        })
    };
    let special = [
        0.0,
        -0.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        65520.0,
        f32::MAX,
        -f32::NAN,
    ];
    random_words(2)
        .take(40_000)
        .map(value)
        .chain(special)
        .collect()
}

fn round_trip(simd: Simd, element: Element, noise: Option<Noise>, values: &[f32]) -> Vec<f32> {
    let mut bytes = vec![0; values.len() * element.bytes()];
    let mut rounded = vec![0.0; values.len()];
    f32::narrow_with(simd, element, noise, values, &mut bytes);
    f32::widen(simd, element, &bytes, &mut rounded);
    rounded
}

fn assert_rounds_as(element: Element, reference: impl Fn(f32) -> f64) {
    let values = values();
    let expected = Vec::from_iter(values.iter().copied().map(reference));
    for simd in levels() {
        let rounded = round_trip(simd, element, None, &values);
        for ((value, got), &expected) in values.iter().zip(rounded).zip(&expected) {
            assert!(
                is_same(got.into(), expected),
                "{element:?} of {value:e} is {got:e}"
            );
        }
    }
}

#[test]
fn halves_round_as_the_half_crate_does() {
    assert_rounds_as(Element::F16, |value| f16::from_f32(value).into());
    assert_rounds_as(Element::Bf16, |value| bf16::from_f32(value).into());
}

#[test]
fn fp8_rounds_to_the_nearest_value_that_a_search_finds() {
    for form in Fp8::ALL {
        let format = form.format();
        let mut grid = Vec::from_iter((0..=format.largest_bits()).map(|bits| format.decode(bits)));
        // What would come next is where overflow starts.
        grid.push(2.0 * grid[grid.len() - 1] - grid[grid.len() - 2]);
        assert_rounds_as(Element::Fp8(form), |value| {
            if value.is_nan() {
                return f64::NAN;
            }
            let magnitude = f64::from(value.abs()).min(grid[grid.len() - 1]);
            let rank = |&bits: &usize| ((grid[bits] - magnitude).abs().to_bits(), bits % 2);
            let nearest = (0..grid.len()).min_by_key(rank).unwrap();
            format.decode(nearest as u64).copysign(value.into())
        });
    }
}

#[test]
fn integers_round_to_even_and_saturate() {
    for element in [Element::I8, Element::U8, Element::I16, Element::U16] {
        let (least, greatest) = element.dtype().integer_range().unwrap();
        assert_rounds_as(element, |value| {
            (f64::from(value).round_ties_even() as i128).clamp(least, greatest) as f64
        });
    }
}

#[test]
fn stochastic_rounding_picks_a_neighbour_without_bias() {
    const DRAWS: usize = 20_000;
    for element in Element::ALL
        .into_iter()
        .filter(|each| each.is_narrow_float())
    {
        let format = element.dtype().float_format().unwrap();
        let subnormal_spacing = format.least_normal() * format.epsilon();
        for (below, spacing) in [
            (1.0, format.epsilon()),
            (subnormal_spacing, subnormal_spacing),
        ] {
            let values = vec![(below + spacing / 4.0) as f32; DRAWS];
            let rounded = round_trip(Simd::PORTABLE, element, Some(Noise::of(&[3])), &values);
            let count = |value: f64| rounded.iter().filter(|&&x| f64::from(x) == value).count();
            let ups = count(below + spacing);
            assert_eq!(count(below) + ups, DRAWS, "{element:?}");
            // Five standard deviations.
            assert!(
                ups.abs_diff(DRAWS / 4) < 306,
                "{element:?} went up {ups} times"
            );
        }
    }
}
