//! A run's time by line of source.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Report;
use super::figures::tidy;
use crate::Event;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SourceLine {
    /// `file:line`, or the name of an HLO instruction that has no line.
    pub source: String,
    /// What it calls for, such as `nc_matmul`; in assembly, its opcode.
    #[serde(default)]
    pub operations: BTreeSet<String>,
    pub instructions: usize,
    pub critical_ns: f64,
    pub busy_ns: f64,
}

#[derive(Clone, Copy, Default)]
struct Total {
    opcode: &'static str,
    instructions: usize,
    critical_ns: f64,
    busy_ns: f64,
}

impl Report {
    /// Every line that ran, in the order of files and lines. The HLO instructions of one line are
    /// counted together.
    pub(super) fn source_lines(&self) -> Vec<SourceLine> {
        let zeros = |count| vec![Total::default(); count];
        let mut totals = Vec::from_iter(self.sources.iter().map(|it| zeros(it.locations.len())));
        let mut add = |event: &Event, change: &dyn Fn(&mut Total)| {
            let of_core = totals.get_mut(usize::from(event.core));
            if let Some(total) = of_core.and_then(|it| it.get_mut(self.source_number(event))) {
                change(total);
            }
        };
        for event in &self.modelled.events {
            add(event, &|total| {
                total.opcode = event.opcode().name;
                total.instructions += usize::from(!event.is_transfer);
                total.busy_ns += event.busy.1 - event.busy.0;
            });
        }
        for (event, ns) in self.critical_events() {
            add(event, &|total| total.critical_ns += ns);
        }
        let mut lines: BTreeMap<(&str, u32, &str), SourceLine> = BTreeMap::new();
        let locations = self.sources.iter().flat_map(|info| &info.locations);
        for (at, total) in locations.zip(totals.iter().flatten()) {
            let key = match (at.file.as_str(), at.name.as_str()) {
                _ if total.instructions == 0 => continue,
                ("", "") => continue,
                ("", name) => ("", 0, name),
                (file, _) => (file, at.line, ""),
            };
            let line = lines.entry(key).or_default();
            let kind = Some(at.kind.as_str()).filter(|kind| !kind.is_empty());
            line.operations.insert(kind.unwrap_or(total.opcode).into());
            line.instructions += total.instructions;
            line.critical_ns += total.critical_ns;
            line.busy_ns += total.busy_ns;
        }
        let named = |((file, line, name), it): ((&str, u32, &str), SourceLine)| SourceLine {
            source: match file {
                "" => name.into(),
                _ => format!("{file}:{line}"),
            },
            critical_ns: tidy(it.critical_ns),
            busy_ns: tidy(it.busy_ns),
            ..it
        };
        lines.into_iter().map(named).collect()
    }

    /// The time on the critical path of each HLO instruction, by its name.
    pub fn critical_ns_by_name(&self) -> BTreeMap<&str, f64> {
        let mut totals = BTreeMap::new();
        for (event, ns) in self.critical_events() {
            if let Some(at) = self.source(event).filter(|at| !at.name.is_empty()) {
                *totals.entry(at.name.as_str()).or_default() += ns;
            }
        }
        totals
    }

    /// The position of an event's source in its core's debug info; 0 for none.
    fn source_number(&self, event: &Event) -> usize {
        let info = self.sources.get(usize::from(event.core));
        let number = info.and_then(|it| it.slots[event.engine as usize].get(event.slot as usize));
        number.map_or(0, |&number| number as usize)
    }
}
