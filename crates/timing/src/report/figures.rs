//! A profile's figures, as the JSON has them. `docs/timing.md` describes the fields.

use opentrn_isa::cost::Compute;
use opentrn_isa::{Chip, Engine};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::classes::Class;
use super::sources::SourceLine;
use super::{Report, critical, describe, sbuf};
use crate::timeline::united;
use crate::workload::Action;
use crate::{Coverage, Event, Needs, Timeline};

/// How many instructions and source lines are listed.
const LISTED: usize = 20;

#[derive(Serialize)]
pub(super) struct Figures {
    pub profile_version: u32,
    pub tool_version: &'static str,
    pub program: String,
    pub chip: &'static str,
    pub cores: usize,
    pub executed: &'static str,
    #[serde(flatten)]
    pub modelled: Run,
    pub bound_by: &'static str,
    pub bound_by_meaning: String,
    pub critical_path: Vec<Part>,
    pub uncalibrated_share: f64,
    pub caution: Option<String>,
    pub hbm_read_bytes: u64,
    pub hbm_written_bytes: u64,
    pub peak_hbm_bytes_per_ns: f64,
    pub flops: f64,
    pub peak_flops_per_ns: f64,
    pub sbuf_peak_bytes: u32,
    pub sbuf_bytes: u32,
    pub costliest_instructions: Vec<Costly>,
    pub costliest_sources: Vec<SourceLine>,
    pub source_lines: Vec<SourceLine>,
    pub classes: Vec<Class>,
    pub collectives: Vec<crate::workload::Collective>,
    pub trace: Option<TraceFigures>,
}

#[derive(Serialize)]
pub(super) struct Run {
    pub time: &'static str,
    pub total_ns: f64,
    pub compute_span_ns: f64,
    pub instructions: usize,
    pub units: Vec<Unit>,
}

#[derive(Serialize)]
pub(super) struct TraceFigures {
    pub ntff_version: u8,
    pub instance_type: String,
    #[serde(flatten)]
    pub run: Run,
}

#[derive(Serialize)]
pub(super) struct Unit {
    pub core: usize,
    pub unit: &'static str,
    pub count: usize,
    pub active_ns: f64,
}

#[derive(Serialize)]
pub(super) struct Part {
    pub cause: &'static str,
    pub ns: f64,
    pub meaning: &'static str,
}

#[derive(Serialize)]
pub(super) struct Costly {
    pub core: u8,
    pub engine: &'static str,
    pub index: u32,
    pub text: String,
    pub source: Option<String>,
    pub critical_ns: f64,
}

/// To a tenth, which is finer than the model.
pub(super) fn tidy(ns: f64) -> f64 {
    (ns * 10.0).round() / 10.0 + 0.0
}

pub(super) fn thousandths(share: f64) -> f64 {
    (share * 1e3).round() / 1e3 + 0.0
}

impl Run {
    fn of(time: &'static str, timeline: &Timeline) -> Run {
        let mut units = Vec::new();
        for (core, activity) in timeline.dma_activity.iter().enumerate() {
            let mut stretches: [Vec<_>; 6] = Default::default();
            for event in timeline
                .events
                .iter()
                .filter(|event| usize::from(event.core) == core)
            {
                stretches[if event.is_transfer {
                    5
                } else {
                    event.engine as usize
                }]
                .push((event.start, event.end));
            }
            for (unit, stretches) in Engine::ALL
                .map(Engine::name)
                .into_iter()
                .chain(["dma"])
                .zip(stretches)
            {
                let count = stretches.len();
                let active = united(if unit == "dma" {
                    activity.clone()
                } else {
                    stretches
                });
                units.push(Unit {
                    core,
                    unit,
                    count,
                    active_ns: tidy(active.iter().map(|(from, to)| to - from).sum()),
                });
            }
        }
        let instructions = timeline
            .events
            .iter()
            .filter(|event| !event.is_transfer)
            .count();
        Run {
            time,
            total_ns: tidy(timeline.total_ns()),
            compute_span_ns: tidy(timeline.compute_span_ns()),
            instructions,
            units,
        }
    }
}

/// The share of the critical path that no trace covers, and why, if anything is not covered.
fn uncalibrated(report: &Report, classes: &[Class]) -> (f64, Option<String>) {
    let Report {
        workload, modelled, ..
    } = report;
    let guessed = || classes.iter().filter(|class| !class.calibrated);
    let has_cores = Coverage::of_fit().has_cores(workload, modelled);
    let (share, lack) = if !has_cores {
        (1.0, "has several cores at work")
    } else if guessed().next().is_some() {
        let ns: f64 = guessed().map(|class| class.critical_ns).sum();
        let share = ns / modelled.total_ns().max(1.0);
        (thousandths(share).min(1.0), "covers the classes marked *")
    } else {
        return (0.0, None);
    };
    let caution = format!(
        "{:.0}% of the critical path is uncalibrated: no trace of {} {lack}",
        100.0 * share,
        workload.chip.name
    );
    (share, Some(caution))
}

impl Figures {
    pub fn of(report: &Report) -> Figures {
        let Report {
            workload, modelled, ..
        } = report;
        let mut hbm_read_bytes = 0.0;
        let mut hbm_written_bytes = 0.0;
        let mut flops = 0.0;
        for event in &modelled.events {
            if event.is_transfer {
                for work in workload.descriptors(event) {
                    hbm_read_bytes += work.hbm_read_bytes as f64 * f64::from(event.share);
                    hbm_written_bytes += work.hbm_written_bytes as f64 * f64::from(event.share);
                }
            } else if let Action::Compute(Compute::Matmul(work)) = workload.task(event).action {
                flops += f64::from(work.flops);
            }
        }
        let parts = critical::parts(&report.critical, modelled, workload);
        let bound = critical::bound(&parts, modelled);
        let critical_path = parts.iter().map(|part| Part {
            cause: part.cause.name(),
            ns: tidy(part.ns),
            meaning: part.cause.meaning(),
        });
        let classes = report.classes();
        let (uncalibrated_share, caution) = uncalibrated(report, &classes);
        let source_lines = report.source_lines();
        let costs = workload.chip.costs();
        let cores = workload.cores() as f64;
        Figures {
            profile_version: Report::VERSION,
            tool_version: env!("CARGO_PKG_VERSION"),
            program: workload.name.clone(),
            chip: workload.chip.name,
            cores: workload.cores(),
            executed: match workload.needs() {
                Needs::Nothing => "nothing",
                Needs::Registers => "registers",
                Needs::Arithmetic => "everything",
            },
            modelled: Run::of("modelled", modelled),
            bound_by: bound.name,
            bound_by_meaning: bound.meaning,
            critical_path: critical_path.filter(|part| part.ns > 0.0).collect(),
            uncalibrated_share,
            caution,
            hbm_read_bytes: hbm_read_bytes.round() as u64,
            hbm_written_bytes: hbm_written_bytes.round() as u64,
            peak_hbm_bytes_per_ns: tidy(costs.peak_dma_bytes_per_ns(cores)),
            flops,
            peak_flops_per_ns: tidy(
                2.0 * (Chip::PARTITIONS * Chip::PARTITIONS) as f64 * costs.pe_ghz * cores,
            ),
            sbuf_peak_bytes: sbuf::peak_bytes(workload, modelled),
            sbuf_bytes: workload.chip.sbuf_bytes,
            costliest_instructions: report.costliest_instructions(),
            collectives: workload.collectives.clone(),
            costliest_sources: costliest(&source_lines),
            source_lines,
            classes,
            trace: report.traced.as_ref().map(|traced| TraceFigures {
                ntff_version: traced.version,
                instance_type: traced.instance_type.clone(),
                run: Run::of(traced.origin, &traced.timeline),
            }),
        }
    }
}

impl Report {
    fn costliest_instructions(&self) -> Vec<Costly> {
        let mut totals: FxHashMap<_, (&Event, f64)> = FxHashMap::default();
        for (event, ns) in self.critical_events() {
            totals
                .entry((event.core, event.engine, event.slot))
                .or_insert((event, 0.0))
                .1 += ns;
        }
        let mut totals: Vec<_> = totals.into_iter().collect();
        totals.sort_unstable_by(|a, b| b.1.1.total_cmp(&a.1.1).then(a.0.cmp(&b.0)));
        let costly = |((core, engine, index), (event, ns)): ((u8, Engine, u32), (&Event, f64))| {
            let text = self.text_of(event);
            let source = self.source(event).map(describe);
            Costly {
                core,
                engine: engine.name(),
                index,
                text,
                source,
                critical_ns: tidy(ns),
            }
        };
        totals.into_iter().take(LISTED).map(costly).collect()
    }
}

fn costliest(lines: &[SourceLine]) -> Vec<SourceLine> {
    let mut lines = Vec::from_iter(lines);
    lines.sort_by(|a, b| {
        let by_critical = b.critical_ns.total_cmp(&a.critical_ns);
        by_critical.then(b.busy_ns.total_cmp(&a.busy_ns))
    });
    lines.into_iter().take(LISTED).cloned().collect()
}
