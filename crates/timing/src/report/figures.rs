//! A profile's figures, as the JSON has them. `docs/timing.md` describes the fields.

use std::collections::BTreeMap;

use opentrn_isa::{Chip, Engine};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::critical::CAUSES;
use super::{Report, describe, is_calibrated, sbuf};
use crate::plan::Work;
use crate::timeline::united;
use crate::{Event, Needs, Plan, Timeline};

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
    pub critical_path: Vec<Cause>,
    pub uncalibrated_share: f64,
    pub hbm_read_bytes: u64,
    pub hbm_written_bytes: u64,
    pub peak_hbm_bytes_per_ns: f64,
    pub flops: f64,
    pub peak_flops_per_ns: f64,
    pub sbuf_peak_bytes: u32,
    pub sbuf_bytes: u32,
    pub costliest_instructions: Vec<Costly>,
    pub costliest_sources: Vec<Source>,
    pub classes: Vec<Class>,
    pub collectives: Vec<crate::plan::Collective>,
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
pub(super) struct Cause {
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

#[derive(Default, Serialize)]
pub(super) struct Source {
    pub source: String,
    pub instructions: usize,
    pub critical_ns: f64,
    pub busy_ns: f64,
}

#[derive(Default, Serialize)]
pub(super) struct Class {
    pub unit: &'static str,
    pub engine: &'static str,
    pub opcode: &'static str,
    pub calibrated: bool,
    pub count: usize,
    pub mean_ns: f64,
    pub busy_ns: f64,
    pub critical_ns: f64,
    pub trace_count: Option<usize>,
    pub trace_mean_ns: Option<f64>,
    pub error: Option<f64>,
}

/// To a tenth, which is finer than the model.
fn tidy(ns: f64) -> f64 {
    (ns * 10.0).round() / 10.0 + 0.0
}

fn thousandths(share: f64) -> f64 {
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

fn calibrated(plan: &Plan, event: &Event) -> bool {
    is_calibrated(plan.chip.generation, event.engine, event.opcode().name)
}

impl Figures {
    pub fn of(report: &Report) -> Figures {
        let Report { plan, modelled, .. } = report;
        let mut hbm = [0f64; 2];
        let mut flops = 0f64;
        for event in &modelled.events {
            if let Work::Matmul { flops: more, .. } = plan.step(event).work {
                flops += f64::from(more);
            } else if let Some(transfer) = plan.transfer(event).filter(|_| event.is_transfer) {
                hbm[0] += transfer.hbm_read as f64 * f64::from(event.share);
                hbm[1] += transfer.hbm_written as f64 * f64::from(event.share);
            }
        }
        let critical_path = report.causes();
        let classes = report.classes();
        let costs = plan.chip.costs();
        let guessed = report
            .critical_events()
            .filter(|(event, _)| !calibrated(plan, event))
            .map(|(_, ns)| ns);
        let cores = plan.cores() as f64;
        Figures {
            profile_version: Report::VERSION,
            tool_version: env!("CARGO_PKG_VERSION"),
            program: plan.name.clone(),
            chip: plan.chip.name,
            cores: plan.cores(),
            executed: match plan.needs() {
                Needs::Nothing => "nothing",
                Needs::Registers => "registers",
                Needs::Arithmetic => "everything",
            },
            modelled: Run::of("modelled", modelled),
            bound_by: critical_path.first().map_or("control", |cause| cause.cause),
            critical_path,
            uncalibrated_share: thousandths(guessed.sum::<f64>() / modelled.total_ns().max(1.0)),
            hbm_read_bytes: hbm[0].round() as u64,
            hbm_written_bytes: hbm[1].round() as u64,
            peak_hbm_bytes_per_ns: tidy(costs.peak_dma_bytes_per_ns(cores)),
            flops,
            peak_flops_per_ns: tidy(
                2.0 * (Chip::PARTITIONS * Chip::PARTITIONS) as f64 * costs.pe_ghz * cores,
            ),
            sbuf_peak_bytes: sbuf::peak_bytes(plan, modelled),
            sbuf_bytes: plan.chip.sbuf_bytes,
            costliest_instructions: report.costliest_instructions(),
            collectives: plan.collectives.clone(),
            costliest_sources: report.costliest_sources(),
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
    fn critical_events(&self) -> impl Iterator<Item = (&Event, f64)> {
        self.critical
            .iter()
            .map(|segment| (&self.modelled.events[segment.event as usize], segment.ns()))
    }

    fn causes(&self) -> Vec<Cause> {
        let mut causes = Vec::from(CAUSES.map(|(cause, meaning)| Cause {
            cause,
            ns: 0.0,
            meaning,
        }));
        for (segment, (event, _)) in self.critical.iter().zip(self.critical_events()) {
            for (name, ns) in segment.causes(event, &self.plan) {
                causes
                    .iter_mut()
                    .filter(|it| it.cause == name)
                    .for_each(|it| it.ns += ns);
            }
        }
        causes.iter_mut().for_each(|it| it.ns = tidy(it.ns));
        causes.retain(|it| it.ns > 0.0);
        causes.sort_by(|a, b| b.ns.total_cmp(&a.ns));
        causes
    }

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

    fn costliest_sources(&self) -> Vec<Source> {
        let mut totals: Vec<Vec<Source>> = self
            .sources
            .iter()
            .map(|info| info.locations.iter().map(|_| Source::default()).collect())
            .collect();
        let mut add = |event: &Event, count: usize, critical_ns: f64, busy_ns: f64| {
            let of_core = totals.get_mut(usize::from(event.core));
            if let Some(total) =
                of_core.and_then(|totals| totals.get_mut(self.source_number(event)))
            {
                total.add(&Source {
                    instructions: count,
                    critical_ns,
                    busy_ns,
                    source: String::new(),
                });
            }
        };
        self.modelled
            .events
            .iter()
            .for_each(|it| add(it, usize::from(!it.is_transfer), 0.0, it.busy.1 - it.busy.0));
        self.critical_events()
            .for_each(|(event, ns)| add(event, 0, ns, 0.0));
        // The HLO instructions of one line are counted together.
        let mut lines: BTreeMap<(&str, u32, &str), Source> = BTreeMap::new();
        for (at, total) in self
            .sources
            .iter()
            .flat_map(|info| &info.locations)
            .zip(totals.iter().flatten())
        {
            let key = (
                at.file.as_str(),
                at.line,
                if at.file.is_empty() {
                    at.name.as_str()
                } else {
                    ""
                },
            );
            if total.instructions > 0 && key != ("", at.line, "") {
                lines.entry(key).or_default().add(total);
            }
        }
        let mut lines: Vec<_> = lines.into_iter().collect();
        lines.sort_by(|a, b| {
            b.1.critical_ns
                .total_cmp(&a.1.critical_ns)
                .then(b.1.busy_ns.total_cmp(&a.1.busy_ns))
        });
        let named = |((file, line, name), it): ((&str, u32, &str), Source)| Source {
            source: if file.is_empty() {
                name.into()
            } else {
                format!("{file}:{line}")
            },
            critical_ns: tidy(it.critical_ns),
            busy_ns: tidy(it.busy_ns),
            ..it
        };
        lines.into_iter().take(LISTED).map(named).collect()
    }

    fn classes(&self) -> Vec<Class> {
        type Classes = FxHashMap<(bool, Engine, u8), Class>;
        fn class<'a>(classes: &'a mut Classes, plan: &Plan, event: &Event) -> &'a mut Class {
            classes
                .entry((event.is_transfer, event.engine, event.row))
                .or_insert_with(|| Class {
                    unit: event.unit(),
                    engine: event.engine.name(),
                    opcode: event.opcode().name,
                    calibrated: calibrated(plan, event),
                    ..Class::default()
                })
        }
        let mut classes = Classes::default();
        for event in &self.modelled.events {
            let class = class(&mut classes, &self.plan, event);
            class.count += 1;
            class.mean_ns += event.end - event.start;
            class.busy_ns += event.busy.1 - event.busy.0;
        }
        self.critical_events()
            .for_each(|(event, ns)| class(&mut classes, &self.plan, event).critical_ns += ns);
        for event in self
            .traced
            .iter()
            .flat_map(|traced| &traced.timeline.events)
        {
            let class = class(&mut classes, &self.plan, event);
            *class.trace_count.get_or_insert(0) += 1;
            *class.trace_mean_ns.get_or_insert(0.0) += event.end - event.start;
            class.error = event.is_traced_whole().then_some(0.0);
        }
        let finish = |it: Class| {
            let mean_ns = tidy(it.mean_ns / it.count.max(1) as f64);
            let trace_mean_ns = it
                .trace_mean_ns
                .zip(it.trace_count)
                .map(|(ns, count)| tidy(ns / count as f64));
            let error = it
                .error
                .and(trace_mean_ns)
                .map(|traced| thousandths(mean_ns / traced.max(1.0) - 1.0));
            Class {
                mean_ns,
                busy_ns: tidy(it.busy_ns),
                critical_ns: tidy(it.critical_ns),
                trace_mean_ns,
                error,
                ..it
            }
        };
        let mut classes: Vec<_> = classes.into_values().map(finish).collect();
        classes.sort_by(|a, b| {
            b.busy_ns
                .total_cmp(&a.busy_ns)
                .then((a.unit, a.engine, a.opcode).cmp(&(b.unit, b.engine, b.opcode)))
        });
        classes
    }
}

impl Source {
    fn add(&mut self, other: &Source) {
        self.instructions += other.instructions;
        self.critical_ns += other.critical_ns;
        self.busy_ns += other.busy_ns;
    }
}
