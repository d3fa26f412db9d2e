//! A run's time by class of instruction: an opcode on an engine, in one of its forms.

use opentrn_isa::Engine;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Report;
use super::figures::{thousandths, tidy};
use crate::ids::Row;
use crate::workload::Forms;
use crate::{Coverage, Event, Workload};

#[derive(Default, Serialize)]
pub(super) struct Class {
    pub unit: &'static str,
    pub engine: &'static str,
    pub opcode: &'static str,
    pub forms: Vec<&'static str>,
    pub calibrated: bool,
    pub count: usize,
    pub mean_ns: f64,
    pub busy_ns: f64,
    pub critical_ns: f64,
    pub trace_count: Option<usize>,
    pub trace_mean_ns: Option<f64>,
    pub error: Option<f64>,
}

/// While events are added, the means hold sums.
struct Classes<'a> {
    workload: &'a Workload,
    by_key: FxHashMap<(bool, Engine, Row, Forms), Class>,
}

impl Classes<'_> {
    fn of(&mut self, event: &Event) -> &mut Class {
        let forms = self.workload.task(event).forms;
        let key = (event.is_transfer, event.engine, event.row, forms);
        self.by_key.entry(key).or_insert_with(|| Class {
            unit: event.unit(),
            engine: event.engine.name(),
            opcode: event.opcode().name,
            forms: forms.names().collect(),
            calibrated: Coverage::of_fit().has_class(self.workload, event),
            ..Class::default()
        })
    }
}

impl Class {
    fn finished(self) -> Class {
        let mean_ns = tidy(self.mean_ns / self.count.max(1) as f64);
        let traced = self.trace_mean_ns.zip(self.trace_count);
        let trace_mean_ns = traced.map(|(ns, count)| tidy(ns / count as f64));
        let comparable = self.error.and(trace_mean_ns);
        Class {
            mean_ns,
            busy_ns: tidy(self.busy_ns),
            critical_ns: tidy(self.critical_ns),
            trace_mean_ns,
            error: comparable.map(|traced| thousandths(mean_ns / traced.max(1.0) - 1.0)),
            ..self
        }
    }
}

impl Report {
    /// From the busiest.
    pub(super) fn classes(&self) -> Vec<Class> {
        let mut classes = Classes {
            workload: &self.workload,
            by_key: FxHashMap::default(),
        };
        for event in &self.modelled.events {
            let class = classes.of(event);
            class.count += 1;
            class.mean_ns += event.end - event.start;
            class.busy_ns += event.busy.1 - event.busy.0;
        }
        for (event, ns) in self.critical_events() {
            classes.of(event).critical_ns += ns;
        }
        for event in self.traced.iter().flat_map(|it| &it.timeline.events) {
            let class = classes.of(event);
            *class.trace_count.get_or_insert(0) += 1;
            *class.trace_mean_ns.get_or_insert(0.0) += event.end - event.start;
            class.error = event.is_traced_whole().then_some(0.0);
        }
        let mut classes = Vec::from_iter(classes.by_key.into_values().map(Class::finished));
        classes.sort_by_cached_key(|it| (it.unit, it.engine, it.opcode, it.forms.clone()));
        classes.sort_by(|a, b| b.busy_ns.total_cmp(&a.busy_ns));
        classes
    }
}
