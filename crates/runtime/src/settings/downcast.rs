//! `--implicit-integer-downcast`: the integer operations that the vendor's compiler may compute in
//! a narrower type.
//!
//! Our compiler computes them all exactly. One that the flag forbids is an error here because it is
//! one there.

use opentrn_hlo::Module;

use super::values::named;
use crate::portability::downcast;
use crate::{Error, Fault};

/// Each as the flag names it, and its portability rule.
const OPERATIONS: [(&str, &str); 5] = [
    ("dot", "integer-dot"),
    ("scatter", "integer-scatter"),
    ("all_reduce", "integer-all-reduce"),
    ("pow", "wide-power"),
    ("reduce_scatter", "integer-reduce-scatter"),
];

/// By default, all are permitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Downcasts {
    forbidden: [bool; OPERATIONS.len()],
}

impl Downcasts {
    pub(super) const FLAG: &str = "--implicit-integer-downcast";

    pub(super) fn parse(text: &str) -> Result<Downcasts, String> {
        let permitted = match &*text.to_lowercase() {
            "default" | "all" => OPERATIONS.to_vec(),
            "none" => Vec::new(),
            list => (list
                .split(',')
                .map(|name| named(name, &OPERATIONS, |(name, _)| name)))
            .collect::<Result<_, _>>()
            .map_err(|cause| format!("{cause}; or give `all` or `none` alone"))?,
        };
        Ok(Downcasts {
            forbidden: OPERATIONS.map(|operation| !permitted.contains(&operation)),
        })
    }

    pub(crate) fn check(self, module: &Module) -> Result<(), Error> {
        if self == Downcasts::default() {
            return Ok(());
        }
        let forbidden_name = |id: &str| {
            OPERATIONS
                .iter()
                .zip(self.forbidden)
                .find(|&(&(_, rule), no)| no && rule == id)
                .map(|((name, _), _)| name)
        };
        for computation in &module.computations {
            for instruction in &computation.instructions {
                if let Some(rule) = downcast(module, computation, instruction)
                    && let Some(name) = forbidden_name(rule.id)
                {
                    let code = rule.code.unwrap_or(rule.id);
                    let message = format!(
                        "{code}: the vendor's compiler has no integer form of this operation, \
                         and {} forbids its downcast. Add `{name}` to that flag, or compute in \
                         floats",
                        Downcasts::FLAG
                    );
                    let located =
                        opentrn_hlo::Error::malformed(message).at(computation, instruction);
                    return Err(Error::new(
                        Fault::Input,
                        [vec![located.message], located.place].concat().join("\n  "),
                    ));
                }
            }
        }
        Ok(())
    }
}
