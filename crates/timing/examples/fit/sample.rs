//! One trace, and how far the model is from it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use opentrn_isa::cost::{Costs, TransferWork};
use opentrn_isa::{Engine, Generation};
use opentrn_neff::Neff;
use opentrn_timing::{Coverage, Event, Timeline, Trace, Workload};

use crate::Result;

/// Added to both times of a ratio, so that a few cycles do not count as a large error.
const GRAIN_NS: f64 = 20.0;
const LONG_RUN_BYTES: u64 = 1024;

pub struct Sample {
    pub repository: &'static str,
    pub program: &'static str,
    workload: Workload,
    /// With its NEFF, and so with times for the whole program.
    whole: bool,
    measured: Timeline,
    /// The trace's events, by class.
    classes: Vec<Vec<Point>>,
    slots: usize,
}

struct Point {
    event: Event,
    /// The one before it in the same unit or sequencer.
    before: Option<Event>,
}

fn blob(clones: &Path, repository: &str, id: &str) -> Result<Vec<u8>> {
    let folders =
        [repository.into(), repository.replace('/', "+") + "/repo"].map(|name| clones.join(name));
    let clone = folders.iter().find(|folder| folder.is_dir());
    let clone = clone.ok_or_else(|| format!("clone {repository} into {}", folders[0].display()))?;
    let git = Command::new("git")
        .arg("-C")
        .arg(clone)
        .args(["cat-file", "blob", id])
        .output()?;
    if git.status.success() {
        Ok(git.stdout)
    } else {
        Err(format!("{} lacks blob {id}", clone.display()).into())
    }
}

/// Each kind of transfer is a class, so that a rare one still counts.
fn kind_of(work: &TransferWork) -> [bool; 4] {
    [
        work.reads_hbm(),
        work.merges > 0,
        work.bytes < LONG_RUN_BYTES * work.runs,
        work.engines > 1,
    ]
}

fn distance(modelled: f64, measured: f64) -> f64 {
    let [modelled, measured] = [modelled, measured].map(|ns| ns.max(0.0) + GRAIN_NS);
    (modelled - measured).abs() / modelled.max(measured)
}

impl Sample {
    pub fn read(clones: &Path, line: &'static str) -> Result<Sample> {
        let [repository, program, neff, ntff] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("not four columns: {line}").into());
        };
        let trace = Trace::parse(blob(clones, repository, ntff)?.into())?;
        let whole = neff != "-";
        let workload = Workload::new(&if whole {
            Neff::parse(&blob(clones, repository, neff)?)?
        } else {
            trace.program()
        })?;
        let measured = trace.join(&workload)?;
        let mut events = measured.events.clone();
        events.sort_by_key(|event| event.slot);
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        let mut latest = BTreeMap::new();
        for event in events {
            let opcode = event.opcode().name;
            let late = event.engine == Engine::Pool && opcode.ends_with("dma");
            let kind = (
                event.is_transfer,
                event.computes(),
                late,
                opcode == "load_weights",
            );
            let before = latest.insert((event.core, event.engine, kind), event);
            let transfer = workload
                .descriptors(&event)
                .first()
                .filter(|_| event.is_transfer)
                .map(kind_of);
            classes
                .entry((event.unit(), opcode, transfer))
                .or_default()
                .push(Point { event, before });
        }
        // Without the NEFF, whatever follows a transfer comes at the wrong time.
        classes.retain(|&(_, opcode, _), points| {
            opcode != "set_ordering" && (whole || points[0].event.computes())
        });
        let slots = workload
            .time(workload.chip.costs())?
            .events
            .iter()
            .map(|event| event.slot as usize + 1)
            .max()
            .unwrap_or(0);
        Ok(Sample {
            repository,
            program,
            workload,
            whole,
            measured,
            classes: classes.into_values().collect(),
            slots,
        })
    }

    pub fn generation(&self) -> Generation {
        self.workload.chip.generation
    }

    pub fn cover(&self, coverage: &mut Coverage, costs: &Costs) {
        let weighs =
            |event: &Event| self.whole || event.computes() || event.opcode().name == "semaphores";
        coverage.add(&self.workload, &self.measured, &self.time(costs), weighs);
    }

    fn time(&self, costs: &Costs) -> Timeline {
        self.workload.time(costs).expect("it ran on a chip")
    }

    fn errors_of(&self, modelled: &Timeline) -> Option<[f64; 2]> {
        let measures = [Timeline::compute_span_ns, Timeline::total_ns];
        self.whole
            .then(|| measures.map(|measure| measure(modelled) / measure(&self.measured) - 1.0))
    }

    /// The relative errors of the compute span and of the total time.
    pub fn errors(&self, costs: &Costs) -> Option<[f64; 2]> {
        self.errors_of(&self.time(costs))
    }

    /// The whole program's errors, and those of each instruction's duration and of its distance
    /// from the one before. Without the latter, one parameter could make up for another.
    pub fn loss(&self, costs: &Costs) -> f64 {
        let position = |it: &Event| {
            ((usize::from(it.core) * 5 + it.engine as usize) * 2 + usize::from(it.is_transfer))
                * self.slots
                + it.slot as usize
        };
        let modelled = self.time(costs);
        let mut times = vec![(0.0, 0.0); self.workload.cores() * 10 * self.slots];
        modelled
            .events
            .iter()
            .for_each(|event| times[position(event)] = (event.start, event.end));
        let miss = |Point { event, before }: &Point| {
            let (start, end) = times[position(event)];
            let duration = match (event.is_traced_whole(), event.is_transfer) {
                (true, _) => distance(end - start, event.end - event.start),
                (false, true) => {
                    distance(end - start - costs.software_dge_ns, event.end - event.start)
                }
                (false, false) => 0.0,
            };
            duration
                + before.map_or(0.0, |before| match times[position(&before)] {
                    (_, earlier) if event.computes() || event.is_transfer => {
                        distance(end - earlier, event.end - before.end)
                    }
                    (earlier, _) => distance(start - earlier, event.start - before.start),
                })
        };
        let by_class = self
            .classes
            .iter()
            .map(|points| points.iter().map(miss).sum::<f64>() / points.len() as f64);
        let whole = self.errors_of(&modelled).map_or(0.0, |errors| {
            errors.iter().map(|it| it.ln_1p().abs() / 2.0).sum()
        });
        whole + 4.0 * by_class.sum::<f64>() / self.classes.len() as f64
    }
}
