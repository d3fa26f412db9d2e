//! What a profile shows: figures, and their forms for the terminal, JSON, Perfetto and a web page.

mod classes;
mod critical;
mod diff;
mod figures;
mod html;
mod perfetto;
mod sbuf;
mod sources;
mod text;

use opentrn_neff::{DebugInfo, Location};
use opentrn_sim::Place;

use self::critical::Segment;
pub use self::diff::{Diff, Summary};
use self::figures::Figures;
use crate::error::Result;
use crate::{Event, Needs, Timeline, Trace, Workload};

pub struct Report {
    workload: Workload,
    /// For each core. May be empty.
    sources: Vec<DebugInfo>,
    modelled: Timeline,
    critical: Vec<Segment>,
    traced: Option<Traced>,
}

struct Traced {
    timeline: Timeline,
    version: u8,
    instance_type: String,
    /// `measured`, unless the trace is one of ours.
    origin: &'static str,
}

impl Report {
    /// Within one version of the JSON, fields are only ever added.
    pub const VERSION: u32 = 1;

    pub fn new(workload: Workload) -> Result<Report> {
        let modelled = workload.time(workload.chip.costs())?;
        Ok(Report {
            critical: critical::path(&modelled),
            workload,
            sources: Vec::new(),
            modelled,
            traced: None,
        })
    }

    pub fn set_sources(&mut self, sources: Vec<DebugInfo>) {
        self.sources = sources;
    }

    pub fn set_trace(&mut self, trace: &Trace) -> Result<()> {
        let origin = if trace.is_modelled() {
            "modelled"
        } else {
            "measured"
        };
        let timeline = trace.join(&self.workload)?;
        let instance_type = trace.instance_type.clone();
        self.traced = Some(Traced {
            timeline,
            version: trace.version,
            instance_type,
            origin,
        });
        Ok(())
    }

    pub fn needs(&self) -> Needs {
        self.workload.needs()
    }

    pub fn total_ns(&self) -> f64 {
        self.modelled.total_ns()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&Figures::of(self)).expect("figures are plain data") + "\n"
    }

    pub fn to_summary(&self) -> Result<Summary> {
        Summary::from_json(&self.to_json())
    }

    pub fn to_ntff(&self) -> Vec<u8> {
        self.modelled.to_ntff(&self.workload)
    }

    /// With a title for each.
    fn timelines(&self) -> impl Iterator<Item = (&'static str, &Timeline)> {
        let traced = self.traced.iter().map(|it| {
            (
                if it.origin == "measured" {
                    "measured"
                } else {
                    "traced"
                },
                &it.timeline,
            )
        });
        std::iter::once(("modelled", &self.modelled)).chain(traced)
    }

    /// With the time that each has on the critical path.
    fn critical_events(&self) -> impl Iterator<Item = (&Event, f64)> {
        let segments = self.critical.iter();
        segments.map(|segment| (&self.modelled.events[segment.event], segment.ns()))
    }

    fn source(&self, event: &Event) -> Option<&Location> {
        self.sources
            .get(usize::from(event.core))?
            .location(event.engine, event.slot as usize)
    }

    fn text_of(&self, event: &Event) -> String {
        self.workload.text(Place {
            core: event.core.into(),
            engine: event.engine,
            index: event.slot as usize,
        })
    }
}

/// `file:line`, the HLO instruction, or both.
fn describe(
    Location {
        name, file, line, ..
    }: &Location,
) -> String {
    match (file.is_empty(), name.is_empty()) {
        (true, _) => name.clone(),
        (false, true) => format!("{file}:{line}"),
        (false, false) => format!("{file}:{line} ({name})"),
    }
}

/// Gives each stretch the lowest lane in which it overlaps no other, up to `most` lanes.
fn lanes(stretches: &[(f64, f64)], most: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..stretches.len()).collect();
    order.sort_by(|&a, &b| stretches[a].0.total_cmp(&stretches[b].0));
    let mut lanes = vec![0; stretches.len()];
    let mut ends = vec![f64::MIN; most];
    for index in order {
        let (start, end) = stretches[index];
        lanes[index] = ends
            .iter()
            .position(|&taken| taken <= start)
            .unwrap_or(most - 1);
        ends[lanes[index]] = ends[lanes[index]].max(end);
    }
    lanes
}
