use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use opentrn_driver::{Counter, Counters, Process, now_ns};
use opentrn_runtime::{Error, settings};
use serde_json::json;

use super::ls::describe;
use crate::monitor::{machine_name, refused, size, table};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Shows what the cores in use are doing
#[derive(clap::Args)]
pub struct Top {
    /// Seconds between samples
    #[arg(long, short, default_value = "1", value_name = "SECONDS", value_parser = seconds)]
    interval: Duration,
    /// Stop after this many [default: never on a terminal, otherwise 1]
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print one line of JSON for each
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (0.01..=3600.0).contains(number));
    number
        .map(Duration::from_secs_f64)
        .ok_or("it must be from 0.01 to 3600")
}

struct Sample {
    time_ns: u64,
    processes: Vec<Process>,
}

impl Sample {
    fn take() -> Result<Sample, Error> {
        Ok(Sample {
            processes: opentrn_driver::processes(&settings::state_folder()).map_err(refused)?,
            time_ns: now_ns(),
        })
    }

    /// The share of the time since `earlier` for which a core was busy, and its executions each
    /// second.
    fn rates(&self, earlier: &Sample, process: &Process, core: usize) -> (f64, f64) {
        let same = earlier
            .processes
            .iter()
            .find(|other| other.owner.pid == process.owner.pid);
        let before = same
            .and_then(|same| same.counters.get(core))
            .copied()
            .unwrap_or_default();
        let now = &process.counters[core];
        let elapsed = self.time_ns.saturating_sub(earlier.time_ns).max(1) as f64;
        let busy = now
            .busy_ns(self.time_ns)
            .saturating_sub(before.busy_ns(earlier.time_ns));
        let completed = now[Counter::Completed].saturating_sub(before[Counter::Completed]);
        (
            (busy as f64 / elapsed).min(1.0),
            completed as f64 * 1e9 / elapsed,
        )
    }

    fn json(&self, earlier: &Sample) -> String {
        let processes = self.processes.iter().map(|process| {
            let mut described = describe(process);
            for (n, core) in described["cores"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .enumerate()
            {
                let (busy, rate) = self.rates(earlier, process, n);
                core["utilization"] = json!(busy);
                core["executions_per_second"] = json!(rate);
            }
            described
        });
        format!(
            "{}\n",
            json!({
                "top_version": 1,
                "time_ns": self.time_ns,
                "processes": processes.collect::<Vec<_>>(),
            })
        )
    }

    /// Each process shows its first core, and the others that it has used.
    fn text(&self, earlier: &Sample) -> String {
        if self.processes.is_empty() {
            return "No process has cores.\n".into();
        }
        let is_used =
            |core: &Counters| core.sum(Counter::MEMORY) > 0 || core.busy_ns(self.time_ns) > 0;
        let rows = self
            .processes
            .iter()
            .flat_map(|process @ Process { owner, counters }| {
                let shown = counters
                    .iter()
                    .enumerate()
                    .filter(move |(n, core)| *n == 0 || is_used(core));
                shown.map(move |(n, core)| {
                    let (busy, rate) = self.rates(earlier, process, n);
                    [
                        owner.pid.to_string(),
                        machine_name(owner),
                        (owner.cores.start + n).to_string(),
                        format!("{:.0}%", 100.0 * busy),
                        format!("{rate:.1}"),
                        core[Counter::Completed].to_string(),
                        core.sum(Counter::FAILURES).to_string(),
                        core[Counter::Models].to_string(),
                        size(core.sum(Counter::MEMORY)),
                        owner
                            .command
                            .chars()
                            .filter(|letter| !letter.is_control())
                            .take(40)
                            .collect(),
                    ]
                })
            });
        table(
            [
                "PID", "MACHINE", "CORE", "BUSY", "RUNS/S", "RUNS", "FAILED", "MODELS", "MEMORY",
                "COMMAND",
            ],
            rows,
        )
    }
}

impl Top {
    pub fn execute(self) -> Result<(), Error> {
        let watched = io::stdout().is_terminal();
        let mut earlier = Sample::take()?;
        for _ in 0..self.count.unwrap_or(if watched { u64::MAX } else { 1 }) {
            std::thread::sleep(self.interval);
            let sample = Sample::take()?;
            let clear = if watched && self.count.is_none() {
                CLEAR_SCREEN
            } else {
                ""
            };
            let shown = if self.json {
                sample.json(&earlier)
            } else {
                format!("{clear}{}", sample.text(&earlier))
            };
            // Nobody is reading any more.
            if io::stdout().write_all(shown.as_bytes()).is_err() {
                break;
            }
            earlier = sample;
        }
        Ok(())
    }
}
