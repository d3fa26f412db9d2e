//! Activation functions, from the tables in the NEFF.

use std::sync::Arc;

use opentrn_neff::{ActivationFunction, ActivationSet};
use opentrn_num::activation::{Activation, Bucket, Function, Octave, Symmetry};

use crate::error::{Result, ensure, error};

const ENTRY_BYTES: usize = 32;
/// The profile's code for "the slope comes from the instruction's parameter".
const SLOPE_FROM_PARAMETER: u8 = 2;

pub(crate) struct Table {
    pub id: u8,
    pub function: Activation,
    /// Negative arguments are multiplied by the instruction's parameter instead.
    pub parametric: bool,
}

/// The functions of a set that have one of the `wanted` ids.
pub(super) fn tables(set: &ActivationSet, wanted: &[bool; 256]) -> Result<Vec<Table>> {
    let bucket = |entry: &[u8; ENTRY_BYTES]| {
        let float = |n: usize| f32::from_le_bytes(entry.as_chunks().0[n]);
        Bucket::new([0, 1, 2, 3].map(float), float(4))
    };
    let buckets: Arc<[_]> = set.buckets.as_chunks().0.iter().map(bucket).collect();
    let profiles = set
        .functions()
        .map_err(|cause| error!(BadInput, "{cause}"))?;
    let tables = profiles
        .iter()
        .filter(|profile| wanted[usize::from(profile.func_id)])
        .map(|profile| {
            let noted = |cause: crate::Error| {
                cause.noting(format_args!(
                    "{:?} in set {:?}",
                    profile.func_name, set.name
                ))
            };
            let function = function(profile, &buckets, &set.control).map_err(noted)?;
            Ok(Table {
                id: profile.func_id,
                function: Activation::new(function),
                parametric: profile.fma_indirection_src_sel == SLOPE_FROM_PARAMETER,
            })
        });
    tables.collect()
}

fn function(
    profile: &ActivationFunction,
    buckets: &Arc<[Bucket]>,
    control: &[u8],
) -> Result<Function> {
    let p = profile;
    let plain = !p.use_multipass && matches!(p.fma_indirection_src_sel, 0 | SLOPE_FROM_PARAMETER);
    ensure!(
        plain,
        Unsupported,
        "an activation function with several passes or with coefficients from elsewhere"
    );
    let small = [
        (
            p.small_pos_signal_exp_threshold,
            p.pos_small_signal_pwl_control,
            p.pwl_control_base_pos,
        ),
        (
            p.small_neg_signal_exp_threshold,
            p.neg_small_signal_pwl_control,
            p.pwl_control_base_neg,
        ),
    ];
    let threshold =
        |exponent: u32, mantissa: u32| (exponent.min(256) << 23).saturating_add(mantissa);
    let large = [
        (
            threshold(
                p.large_pos_signal_exp_threshold,
                p.large_pos_signal_mantissa_threshold,
            ),
            p.pos_large_signal_pwl_control,
        ),
        (
            threshold(
                p.large_neg_signal_exp_threshold,
                p.large_neg_signal_mantissa_threshold,
            ),
            p.neg_large_signal_pwl_control,
        ),
    ];
    let symmetry = (p.symmetry_opt_en != 0).then(|| Symmetry {
        stores_negative: p.symmetry_opt_use_neg_region != 0,
        negates: p.sym_invert_sign_point != 0,
        offset: f32::from_bits(p.symmetry_point),
    });
    let exists = |bucket: u32| (bucket as usize) < buckets.len().min(1 << 16);
    let mut octaves = Box::new(
        [Octave {
            first: 0,
            shift: 23,
        }; 512],
    );
    for sign in (0..2).filter(|&sign| {
        symmetry.is_none_or(|symmetry| usize::from(symmetry.stores_negative) == sign)
    }) {
        let (small_below, small_bucket, base) = small[sign];
        let (large_from, large_bucket) = large[sign];
        ensure!(
            exists(small_bucket) && exists(large_bucket),
            BadInput,
            "an activation table lacks a bucket"
        );
        // An exponent of 255 has a result of its own.
        for exponent in (0..255).take_while(|exponent| exponent << 23 < large_from) {
            let octave = &mut octaves[sign << 8 | exponent as usize];
            // Below the first octave there can only be subnormals, for which the small bucket
            // stands.
            let position = i64::from(exponent) - 127 - i64::from(p.exp_offset);
            if exponent < small_below || position < 0 {
                octave.first = small_bucket as u16;
                continue;
            }
            let entry = control
                .as_chunks::<ENTRY_BYTES>()
                .0
                .get((i64::from(base) + position) as usize);
            let entry = entry
                .ok_or_else(|| error!(BadInput, "an activation table lacks a control entry"))?;
            let word = u32::from_le_bytes(entry.as_chunks().0[0]);
            let first = word & 0x7ff;
            let shift = word >> 11 & 31;
            let width = word >> 16;
            ensure!(
                width == 0 || shift + width == 23,
                Unsupported,
                "the activation control entry {word:#x}"
            );
            *octave = Octave {
                first: first as u16,
                shift: 23 - width as u16,
            };
        }
    }
    Ok(Function {
        buckets: buckets.clone(),
        octaves,
        large,
        symmetry,
        at_zero: f32::from_bits(p.fzero_result),
        at_nan: f32::from_bits(p.fnan_result),
        at_infinity: [p.fpinf_result, p.fninf_result].map(f32::from_bits),
    })
}
