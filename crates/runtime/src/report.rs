//! What ran, and how far it can be trusted. `docs/commands.md` describes the fields.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{Execution, Model, Simd, TensorSpec};

/// An account of one execution. Within one `report_version`, fields are only ever added.
#[derive(Clone, Debug)]
pub struct Report(Value);

impl Report {
    /// The `report_version` that this library writes.
    pub const VERSION: u32 = 1;

    /// As `opentrn run --report` writes it.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", self.0)
    }
}

impl Model {
    /// Describes an execution of this model.
    pub fn report(&self, execution: &Execution) -> Report {
        let Execution {
            selection,
            summary,
            elapsed,
            job,
            ..
        } = execution;
        let types = |specs: &[TensorSpec]| {
            specs
                .iter()
                .map(|spec| spec.dtype.name())
                .collect::<BTreeSet<_>>()
        };
        let transport = job.as_ref().map(|job| job.transport);
        let evidence = self.program.evidence();
        let rules: Vec<_> = evidence
            .iter()
            .map(|(level, rule)| json!({"evidence": level.name(), "rule": rule}))
            .collect();
        let stream = selection.stochastic_rounding;
        let rounding = if stream.is_some() {
            "stochastically to narrower floats"
        } else {
            "to nearest even"
        };
        Report(json!({
            "report_version": Report::VERSION,
            "tool": {"name": "opentrn", "version": env!("CARGO_PKG_VERSION"), "abi": null},
            "program": {
                "name": self.neff.origin.name,
                "compiler": self.neff.origin.compiler,
                "digest": self.neff.origin.digest,
            },
            "chip": self.chip(),
            "cores": self.cores(),
            "simd": {
                "requested": selection.requested_simd.map(Simd::name),
                "selected": selection.simd.name(),
                "executed": selection.simd.name(),
            },
            "threads": {
                "requested": selection.requested_threads,
                "selected": selection.threads,
                "executed": summary.threads,
            },
            "transport": {"requested": transport, "selected": transport, "executed": transport},
            "collectives": job.as_ref().map(|job| &job.account),
            "schedule_seed": selection.schedule_seed,
            "strict": selection.strict,
            "fallbacks": selection.fallbacks,
            "precision": {
                "inputs": types(self.inputs()),
                "outputs": types(self.outputs()),
                "auto_cast": crate::compile::auto_cast_of(&self.neff.origin.compiler),
                "arithmetic": format!("as each instruction declares: \
                    float32 inside, rounded {rounding}"),
                "stochastic_rounding": stream.map(|stream| json!({
                    "seed": stream.seed,
                    "execution": stream.execution,
                })),
            },
            "evidence": {
                "weakest": evidence.iter().map(|(level, _)| *level).min().map(|level| level.name()),
                "rules": rules,
            },
            "instructions": summary.instructions,
            "gpsimd": {
                "instructions": summary.gpsimd_instructions,
                "substituted": [],
            },
            "seconds": elapsed.as_secs_f64(),
        }))
    }
}
