//! The piecewise-cubic tables from which the activation engine evaluates its functions.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Error;
use crate::schema::{parse_json, to_json};

/// The functions that one table load makes available.
#[derive(Clone, Debug, PartialEq)]
pub struct ActivationSet {
    pub name: String,
    /// 32 bytes a bucket: fp32 d0, d1, d2, d3 and x0, then padding.
    pub buckets: Bytes,
    /// 32 bytes an entry: one u32, then padding.
    pub control: Bytes,
    /// JSON, which [`ActivationSet::functions`] parses.
    pub profile: Bytes,
}

/// How one function uses the tables. Fields have the manifest's names; results and bounds are fp32
/// bits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ActivationFunction {
    pub func_name: String,
    pub func_id: u8,
    pub symmetry_point: u32,
    pub sym_invert_sign_point: u8,
    pub symmetry_opt_en: u8,
    pub symmetry_opt_use_neg_region: u8,
    #[serde(default)]
    pub imm_bias: u8,
    pub exp_offset: i32,
    pub pwl_control_base_pos: u32,
    pub pwl_control_base_neg: u32,
    pub small_pos_signal_exp_threshold: u32,
    pub pos_small_signal_pwl_control: u32,
    pub small_neg_signal_exp_threshold: u32,
    pub neg_small_signal_pwl_control: u32,
    pub large_pos_signal_exp_threshold: u32,
    pub large_pos_signal_mantissa_threshold: u32,
    pub pos_large_signal_pwl_control: u32,
    pub large_neg_signal_exp_threshold: u32,
    pub large_neg_signal_mantissa_threshold: u32,
    pub neg_large_signal_pwl_control: u32,
    pub fnan_result: u32,
    pub fpinf_result: u32,
    pub fninf_result: u32,
    pub fzero_result: u32,
    #[serde(default)]
    pub fma_const_0: u32,
    #[serde(default)]
    pub fma_const_1: u32,
    #[serde(default)]
    pub fma_indirection_src_sel: u8,
    #[serde(default)]
    pub use_multipass: bool,
    #[serde(default)]
    pub lower_bound: u32,
    #[serde(default)]
    pub upper_bound: u32,
}

impl ActivationSet {
    pub fn new(
        name: &str,
        functions: &[ActivationFunction],
        buckets: Bytes,
        control: Bytes,
    ) -> ActivationSet {
        let [_, bucket_file, control_file] = ActivationSet::file_names(name);
        let profile = to_json(&json!({
            "bkt_bin": bucket_file,
            "bkt_entry_cnt": buckets.len() / 32,
            "ctl_bin": control_file,
            "ctl_entry_cnt": control.len() / 32,
            "profile_meta_data": functions,
        }));
        ActivationSet {
            name: name.to_owned(),
            buckets,
            control,
            profile: profile.into(),
        }
    }

    pub fn functions(&self) -> Result<Vec<ActivationFunction>, Error> {
        #[derive(Deserialize)]
        struct Profile {
            profile_meta_data: Vec<ActivationFunction>,
        }
        Ok(parse_json::<Profile>(&format!("{}.json", self.name), &self.profile)?.profile_meta_data)
    }

    /// The usual names of a set's profile, bucket and control files.
    pub fn file_names(name: &str) -> [String; 3] {
        [".json", "_bkt.bin", "_ctrl.bin"].map(|ending| format!("{name}{ending}"))
    }
}
