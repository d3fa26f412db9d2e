//! Fits the activation tables, and writes them in the vendor's format for `src/tables.rs` to
//! include.
//!
//! The format is described in GrigoryEvko/crucible-notes,
//! `neuronx-cc/wiki/src/activation/bkt-ctrl-blob.md`.

mod fit;
mod functions;

use std::fmt::Write;
use std::path::PathBuf;

use fit::Bucket;
use functions::{Function, SETS, SIMPLE, Side};

const RECORD_BYTES: usize = 32;
/// The vendor's largest sets have about as many.
const MOST_BUCKETS: usize = 1536;

#[derive(Default)]
struct Set {
    buckets: Vec<Bucket>,
    control: Vec<u32>,
    profiles: Vec<String>,
}

impl Set {
    /// Adds a control entry and buckets for each octave. Returns the position of the first entry.
    fn octaves(&mut self, function: &Function, sign: f64, side: Side) -> usize {
        let first = self.control.len();
        for octave in (side.first_octave..128)
            .take_while(|&octave| libm::ldexp(1.0, octave) < side.end.into())
        {
            let (buckets, bits) = fit::octave(function, sign, octave, side.end.into());
            self.control
                .push(bits << 16 | (23 - bits) << 11 | self.buckets.len() as u32);
            self.buckets.extend(buckets);
        }
        if self.control.len() == first {
            self.control.push(23 << 11 | self.buckets.len() as u32);
        }
        first
    }

    fn add(&mut self, function: &Function) {
        let Function {
            name,
            id,
            positive,
            negative,
            special,
            ..
        } = *function;
        let negative_base = negative.map(|side| self.octaves(function, -1.0, side));
        let positive_base = self.octaves(function, 1.0, positive);
        let sides = [
            ("pos", 1.0, positive),
            ("neg", -1.0, negative.unwrap_or(positive)),
        ];
        let odd = u8::from(negative.is_none());
        let mut profile = format!(
            "{{\"func_name\":\"{name}\",\"func_id\":{id},\"symmetry_point\":0,\"sym_invert_sign_point\":{odd},\
             \"symmetry_opt_en\":{odd},\"symmetry_opt_use_neg_region\":0,\"imm_bias\":{},\"use_multipass\":false",
            u8::from(name == "copy"),
        );
        let mut field = |key: &str, value: i64| {
            write!(profile, ",\"{key}\":{value}").expect("a string takes any text")
        };
        field("exp_offset", positive.first_octave.into());
        field("pwl_control_base_pos", positive_base as i64);
        field(
            "pwl_control_base_neg",
            negative_base.unwrap_or(positive_base) as i64,
        );
        for (key, sign, side) in sides {
            field(
                &format!("small_{key}_signal_exp_threshold"),
                (side.first_octave + 127).into(),
            );
            field(
                &format!("{key}_small_signal_pwl_control"),
                self.buckets.len() as i64,
            );
            self.buckets.push(match (side.below, side.first_octave) {
                (Some(value), _) => Bucket::about_zero([value, 0.0, 0.0]),
                (None, -127) => side.beyond,
                (None, octave) => fit::bucket(function, 0.0, sign * libm::ldexp(1.0, octave)).0,
            });
        }
        for (key, _, side) in sides {
            field(
                &format!("large_{key}_signal_exp_threshold"),
                (side.end.to_bits() >> 23).into(),
            );
            field(
                &format!("large_{key}_signal_mantissa_threshold"),
                (side.end.to_bits() & 0x7f_ffff).into(),
            );
            field(
                &format!("{key}_large_signal_pwl_control"),
                self.buckets.len() as i64,
            );
            self.buckets.push(side.beyond);
        }
        let lower_bound = if negative.is_some() { f32::MIN } else { 0.0 };
        let keys = [
            "fzero_result",
            "fpinf_result",
            "fninf_result",
            "fnan_result",
            "lower_bound",
            "upper_bound",
        ];
        for (key, value) in
            keys.into_iter()
                .zip(special.into_iter().chain([f32::NAN, lower_bound, f32::MAX]))
        {
            field(key, bits(value).into());
        }
        ["fma_const_0", "fma_const_1", "fma_indirection_src_sel"]
            .into_iter()
            .for_each(|key| field(key, 0));
        self.profiles.push(profile + "}");
    }
}

/// The sign and payload of a computed NaN differ between hosts.
fn bits(value: f32) -> u32 {
    if value.is_nan() {
        0x7fc0_0000
    } else {
        value.to_bits()
    }
}

fn record(words: &[u32]) -> impl Iterator<Item = u8> + use<> {
    let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    bytes.resize(RECORD_BYTES, 0);
    bytes.into_iter()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let mut sets = String::new();
    let mut ids = std::collections::BTreeMap::new();
    for (name, own) in SETS {
        let mut set = Set::default();
        let mut variants = String::new();
        for function in own.iter().chain(&SIMPLE) {
            set.add(function);
            write!(variants, "Function::{},", function.variant)?;
            ids.insert(function.variant, function.id);
        }
        let buckets = set.buckets.len();
        let entries = set.control.len();
        if buckets > MOST_BUCKETS {
            return Err(format!("{name} has {buckets} buckets, more than {MOST_BUCKETS}").into());
        }
        let words = |Bucket { d, x0 }: &Bucket| record(&[d[0], d[1], d[2], d[3], *x0].map(bits));
        std::fs::write(
            folder.join(format!("{name}.buckets")),
            set.buckets.iter().flat_map(words).collect::<Vec<_>>(),
        )?;
        let control: Vec<u8> = set
            .control
            .iter()
            .flat_map(|&word| record(&[word]))
            .collect();
        std::fs::write(folder.join(format!("{name}.control")), control)?;
        let profile = format!(
            "{{\"bkt_bin\":\"{name}_bkt.bin\",\"bkt_entry_cnt\":{buckets},\"ctl_bin\":\"{name}_ctrl.bin\",\
             \"ctl_entry_cnt\":{entries},\"profile_meta_data\":[{}]}}",
            set.profiles.join(",")
        );
        writeln!(
            sets,
            "Set {{ name: {name:?}, functions: &[{variants}], buckets: \
             include_bytes!(\"{name}.buckets\"), control: include_bytes!(\"{name}.control\"), \
             profile: {profile:?} }},"
        )?;
    }
    let arms: String = ids
        .iter()
        .map(|(variant, id)| format!("Function::{variant} => {id},\n"))
        .collect();
    let source = format!(
        "static SETS: &[Set] = &[\n{sets}];\n\
         pub(crate) const fn function_id(function: Function) -> u8 {{\nmatch function {{\n{arms}}}\n}}\n"
    );
    Ok(std::fs::write(folder.join("tables.rs"), source)?)
}
