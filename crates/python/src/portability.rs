//! The table of portability rules, for `opentrn._portability`.

use opentrn_runtime::portability::RULES;
use pyo3::prelude::*;

/// For each rule: its id, the vendor's code, and the text of its warning.
#[pyfunction]
pub fn portability_rules() -> Vec<(&'static str, Option<&'static str>, String)> {
    RULES
        .iter()
        .map(|rule| (rule.id, rule.code, rule.to_string()))
        .collect()
}
