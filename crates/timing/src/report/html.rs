//! One web page that needs no other file. All that comes from a NEFF goes in as JSON, and is shown
//! only as text.

use std::collections::BTreeMap;

use opentrn_isa::cost::Compute;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::figures::Figures;
use super::{Report, describe, lanes};
use crate::workload::Action;
use crate::{Event, Timeline};

/// Instructions after this many are shown without their operands, which keeps the page to a size
/// that opens: each text is about 150 bytes.
const MAX_TEXTS: usize = 100_000;
const DMA_LANES: usize = 3;

#[derive(Serialize)]
struct Page {
    figures: Figures,
    rows: Vec<Row>,
    /// For each instruction: its place, its opcode, its operands and its source, as positions in
    /// `strings`.
    instructions: Vec<[u32; 4]>,
    strings: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    group: String,
    unit: &'static str,
    lanes: usize,
    /// For each event: its start, its end, the two ends of its busy part, its lane, and its place
    /// in `instructions`.
    events: Vec<[u64; 6]>,
}

#[derive(Default)]
struct Tables {
    instructions: Vec<[u32; 4]>,
    positions: FxHashMap<(u8, u8, u32), u64>,
    strings: FxHashMap<String, u32>,
}

impl Tables {
    fn string(&mut self, text: String) -> u32 {
        let next = self.strings.len() as u32;
        *self.strings.entry(text).or_insert(next)
    }

    fn instruction(&mut self, report: &Report, event: &Event) -> u64 {
        let key = (event.core, event.engine as u8, event.slot);
        if let Some(&position) = self.positions.get(&key) {
            return position;
        }
        let text = if self.instructions.len() < MAX_TEXTS {
            report.text_of(event)
        } else {
            String::new()
        };
        let opcode = event.opcode().name.into();
        let source = report.source(event).map(describe).unwrap_or_default();
        let entry = [
            event.slot,
            self.string(opcode),
            self.string(text),
            self.string(source),
        ];
        self.instructions.push(entry);
        *self
            .positions
            .entry(key)
            .or_insert(self.instructions.len() as u64 - 1)
    }
}

impl Report {
    pub fn to_html(&self) -> String {
        let mut tables = Tables::default();
        let critical = self
            .critical
            .iter()
            .filter(|segment| segment.ns() > 0.0)
            .map(|segment| {
                let event = &self.modelled.events[segment.event];
                let [from, to] = [segment.from, segment.to].map(|ns| ns.round() as u64);
                [
                    from,
                    to,
                    from,
                    to,
                    row_of(self, event).0 as u64,
                    tables.instruction(self, event),
                ]
            });
        let mut rows = vec![Row {
            group: "modelled".into(),
            unit: "critical",
            lanes: 1,
            events: critical.collect(),
        }];
        for (title, timeline) in self.timelines() {
            rows.extend(self.rows(title, timeline, &mut tables));
        }
        let mut strings: Vec<_> = tables.strings.into_iter().collect();
        strings.sort_unstable_by_key(|(_, position)| *position);
        let strings = strings.into_iter().map(|(text, _)| text).collect();
        let page = Page {
            figures: Figures::of(self),
            rows,
            instructions: tables.instructions,
            strings,
        };
        // Without a `<`, nothing can end the element that holds the data.
        let data = serde_json::to_string(&page)
            .expect("the page is plain data")
            .replace('<', "\\u003c");
        let style = include_str!("page.css");
        let script = include_str!("page.js");
        format!(
            include_str!("page.html"),
            style = style,
            data = data,
            script = script
        )
    }

    fn rows(&self, title: &str, timeline: &Timeline, tables: &mut Tables) -> Vec<Row> {
        let mut grouped: BTreeMap<_, Vec<&Event>> = BTreeMap::new();
        for event in timeline
            .events
            .iter()
            .filter(|event| event.opcode().name != "set_ordering")
        {
            grouped
                .entry((event.core, row_of(self, event)))
                .or_default()
                .push(event);
        }
        let row = |((core, (_, unit)), events): ((u8, (usize, &'static str)), Vec<&Event>)| {
            let busy: Vec<_> = events.iter().map(|event| event.busy).collect();
            let lanes = lanes(&busy, if unit == "dma" { DMA_LANES } else { 1 });
            let events = events.iter().zip(&lanes).map(|(event, &lane)| {
                let [start, end, from, to] = [event.start, event.end, event.busy.0, event.busy.1]
                    .map(|ns| ns.round() as u64);
                [
                    start,
                    end,
                    from,
                    to,
                    lane as u64,
                    tables.instruction(self, event),
                ]
            });
            let group = if self.workload.cores() > 1 {
                format!("{title}, core {core}")
            } else {
                title.into()
            };
            Row {
                group,
                unit,
                lanes: lanes.iter().max().map_or(1, |last| last + 1),
                events: events.collect(),
            }
        };
        grouped.into_iter().map(row).collect()
    }
}

/// The row's position, which also picks its colour, and its name.
fn row_of(report: &Report, event: &Event) -> (usize, &'static str) {
    match report.workload.task(event).action {
        _ if event.is_transfer => (6, "dma"),
        Action::Compute(Compute::Weights(_)) => (0, "weights"),
        _ => (1 + event.engine as usize, event.unit()),
    }
}
