//! What a profile shows: figures, and their forms for the terminal, JSON, Perfetto and a web page.

mod calibration;
mod critical;
mod figures;
mod html;
mod perfetto;
mod sbuf;
mod text;

use opentrn_neff::{DebugInfo, Location};
use opentrn_sim::Place;

pub use self::calibration::is_calibrated;
use self::critical::Segment;
use self::figures::Figures;
use crate::error::Result;
use crate::{Event, Needs, Plan, Timeline, Trace};

pub struct Report {
    plan: Plan,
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

    pub fn new(plan: Plan) -> Result<Report> {
        let modelled = plan.time(plan.chip.costs())?;
        Ok(Report {
            critical: critical::path(&modelled),
            plan,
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
        let timeline = trace.join(&self.plan)?;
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
        self.plan.needs()
    }

    pub fn total_ns(&self) -> f64 {
        self.modelled.total_ns()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&Figures::of(self)).expect("figures are plain data") + "\n"
    }

    pub fn to_ntff(&self) -> Vec<u8> {
        self.modelled.to_ntff(&self.plan)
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

    /// The position of an event's source in its core's debug info; 0 for none.
    fn source_number(&self, event: &Event) -> usize {
        let slots = self
            .sources
            .get(usize::from(event.core))
            .map(|info| &info.slots[event.engine as usize]);
        slots
            .and_then(|slots| slots.get(event.slot as usize))
            .map_or(0, |&number| number as usize)
    }

    fn source(&self, event: &Event) -> Option<&Location> {
        self.sources
            .get(usize::from(event.core))?
            .location(event.engine, event.slot as usize)
    }

    fn text_of(&self, event: &Event) -> String {
        self.plan.text(Place {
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
