//! The timelines in the Trace Event Format, the JSON that Perfetto and `chrome://tracing` open.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::{Report, describe, lanes};
use crate::Event;

/// Slices of one track must not overlap, so a unit has as many tracks as it has work in flight, up
/// to this.
const MAX_TRACKS: usize = 256;

impl Report {
    pub fn write_perfetto(&self, out: &mut dyn Write) -> io::Result<()> {
        let about = json!({"profile_version": Report::VERSION, "program": self.workload.name, "chip": self.workload.chip.name});
        write!(
            out,
            "{{\"displayTimeUnit\":\"ns\",\"otherData\":{about},\"traceEvents\":["
        )?;
        let mut separator = "";
        let mut emit =
            |entry: Value| write!(out, "{}\n{entry}", std::mem::replace(&mut separator, ","));
        let mut process = 0;
        let mut track = 0;
        for (title, timeline) in self.timelines() {
            for core in 0..self.workload.cores() {
                process += 1;
                let name = format!("core {core} ({title})");
                emit(
                    json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}),
                )?;
                let mut units: BTreeMap<_, Vec<&Event>> = BTreeMap::new();
                for event in timeline
                    .events
                    .iter()
                    .filter(|event| usize::from(event.core) == core)
                {
                    units.entry(event.unit()).or_default().push(event);
                }
                for (unit, events) in units {
                    // Viewers count in whole nanoseconds.
                    let stretches: Vec<_> = events
                        .iter()
                        .map(|it| (it.start.round(), it.end.round()))
                        .collect();
                    let lanes = lanes(&stretches, MAX_TRACKS);
                    let first = track + 1;
                    for _ in 0..lanes.iter().max().map_or(0, |last| last + 1) {
                        track += 1;
                        emit(
                            json!({"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": unit}}),
                        )?;
                    }
                    for ((event, (start, end)), lane) in
                        events.into_iter().zip(stretches).zip(lanes)
                    {
                        let text = self.text_of(event);
                        let source = self.source(event).map(describe);
                        emit(json!({
                            "ph": "X", "name": event.opcode().name, "cat": title, "pid": process, "tid": first + lane,
                            "ts": start / 1e3, "dur": (end - start) / 1e3,
                            "args": {"engine": event.engine.name(), "index": event.slot, "text": text, "source": source},
                        }))?;
                    }
                }
            }
        }
        if !self.critical.is_empty() {
            (process, track) = (process + 1, track + 1);
            emit(
                json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": "critical path (modelled)"}}),
            )?;
        }
        for segment in self
            .critical
            .iter()
            .filter(|segment| segment.to.round() > segment.from.round())
        {
            let event = &self.modelled.events[segment.event];
            let from = segment.from.round();
            emit(json!({
                "ph": "X", "name": format!("{} {}", event.unit(), event.opcode().name), "cat": "critical", "pid": process,
                "tid": track, "ts": from / 1e3, "dur": (segment.to.round() - from) / 1e3,
                "args": {"core": event.core, "engine": event.engine.name(), "index": event.slot},
            }))?;
        }
        writeln!(out, "\n]}}")
    }
}
