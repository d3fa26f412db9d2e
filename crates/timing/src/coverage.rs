//! What the traces of the fit have shown. All else is uncalibrated.
//!
//! Coverage is a set of facts, one a line of `covered.txt`, which the fit writes from its traces: a
//! class of instruction on a chip, or a number of cores that work at once. Nothing is inferred from
//! a neighbouring fact, but for the sequencers, which are the same on every engine.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::LazyLock;

use opentrn_isa::cost::Launch;
use rustc_hash::FxHashMap;

use crate::workload::Action;
use crate::{Event, Timeline, Workload};

/// A trace covers a class only if the model gives it the traced time to within this factor. Some
/// hold one without telling its cost: their transposing transfers wait 100 us behind others.
const MOST_RATIO: f64 = 2.0;

#[derive(Debug, Default, PartialEq)]
pub struct Coverage(BTreeSet<String>);

impl Coverage {
    /// Of the traces that the table of costs was fitted to.
    pub fn of_fit() -> &'static Coverage {
        static FIT: LazyLock<Coverage> = LazyLock::new(|| {
            let lines = include_str!("covered.txt").lines();
            let facts = lines.filter(|line| !line.starts_with('#'));
            Coverage(facts.map(String::from).collect())
        });
        &FIT
    }

    /// Adds what one trace shows, as far as the fit `weighs` its events. `modelled` is the same run
    /// under the fitted table.
    pub fn add(
        &mut self,
        workload: &Workload,
        traced: &Timeline,
        modelled: &Timeline,
        weighs: impl Fn(&Event) -> bool,
    ) {
        let place = |it: &Event| (it.core, it.engine, it.slot, it.is_transfer);
        let durations = modelled
            .events
            .iter()
            .map(|it| (place(it), it.end - it.start));
        let durations = FxHashMap::from_iter(durations);
        let mut sums: BTreeMap<String, [f64; 2]> = BTreeMap::new();
        for event in traced.events.iter().filter(|event| weighs(event)) {
            if event.computes() || event.is_transfer {
                let [traced, modelled] = sums.entry(class(workload, event)).or_default();
                *traced += event.end - event.start;
                *modelled += durations.get(&place(event)).unwrap_or(&0.0);
            } else if workload.transfer(event).is_none() {
                // A sequencer records only a part of its time. The fit takes it from distances.
                self.0.insert(class(workload, event));
            }
        }
        sums.retain(|_, [a, b]| a.max(*b) <= MOST_RATIO * a.min(*b));
        self.0.extend(sums.into_keys());
        self.0.extend(cores(workload, traced));
    }

    pub(crate) fn has_class(&self, workload: &Workload, event: &Event) -> bool {
        self.0.contains(&class(workload, event))
    }

    pub(crate) fn has_cores(&self, workload: &Workload, timeline: &Timeline) -> bool {
        cores(workload, timeline).is_none_or(|fact| self.0.contains(&fact))
    }
}

/// The text of `covered.txt`.
impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "# What the traces hold. The `fit` example writes this file."
        )?;
        self.0.iter().try_for_each(|fact| writeln!(f, "{fact}"))
    }
}

fn class(workload: &Workload, event: &Event) -> String {
    let task = workload.task(event);
    let depends_on_engine = match task.action {
        Action::Compute(_) => true,
        Action::Transfer(id) => workload.transfers[id].launch != Launch::Trigger,
        Action::Control(_) | Action::Clear(_) | Action::ReturnAndReset => false,
    };
    let engine = Some(event.engine.name()).filter(|_| depends_on_engine);
    let chip = workload.chip.name;
    let opcode = event.opcode().name;
    format!("{chip} {} {opcode}{}", engine.unwrap_or("any"), task.forms)
}

/// `None` unless several cores compute or move data.
fn cores(workload: &Workload, timeline: &Timeline) -> Option<String> {
    let works = |core: &usize| {
        let mut own = (timeline.events.iter()).filter(|event| usize::from(event.core) == *core);
        own.any(|event| event.is_transfer || event.computes())
    };
    let count = (0..workload.cores()).filter(works).count();
    (count > 1).then(|| format!("{} {count} working cores", workload.chip.name))
}
