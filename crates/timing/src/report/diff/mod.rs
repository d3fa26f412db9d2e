//! What changed between two profiles, by line of source.
//!
//! Both sides are read from a profile's JSON, so one that was saved before an edit serves as well as
//! its program. Critical times add up to a run's time, so their changes add up to the change of the
//! whole; what has no line makes a row of its own.

mod pairing;

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::Report;
use super::figures::tidy;
use super::sources::SourceLine;
use super::text::{one_line, time};
use crate::error::{Error, Result};

/// How many lines the text lists: about a screen.
const LISTED: usize = 20;

/// As much of a profile as a diff needs.
#[derive(Deserialize)]
pub struct Summary {
    profile_version: u32,
    chip: String,
    total_ns: f64,
    bound_by: String,
    uncalibrated_share: f64,
    critical_path: Vec<Part>,
    /// Profiles of release 0.1 have only the costliest.
    source_lines: Option<Vec<SourceLine>>,
    costliest_sources: Vec<SourceLine>,
}

#[derive(Deserialize)]
struct Part {
    cause: String,
    ns: f64,
}

impl Summary {
    pub fn from_json(json: &str) -> Result<Summary> {
        let foreign = |cause| {
            Error::BadInput(format!(
                "this is no profile: {cause}; save one with `opentrn profile --json`"
            ))
        };
        let summary: Summary = serde_json::from_str(json).map_err(foreign)?;
        if summary.profile_version != Report::VERSION {
            let version = summary.profile_version;
            return Err(Error::Unsupported(format!("profile version {version}")));
        }
        Ok(summary)
    }

    fn lines(&self) -> &[SourceLine] {
        self.source_lines
            .as_ref()
            .unwrap_or(&self.costliest_sources)
    }

    fn cause_ns(&self, cause: &str) -> f64 {
        let parts = self.critical_path.iter().filter(|it| it.cause == cause);
        parts.map(|it| it.ns).sum()
    }

    /// The critical time that no line has.
    fn unplaced_ns(&self) -> f64 {
        let placed: f64 = self.lines().iter().map(|line| line.critical_ns).sum();
        (self.total_ns - placed).max(0.0)
    }
}

#[derive(Clone, Copy, Serialize)]
struct Both<T> {
    before: T,
    after: T,
}

impl<T> Both<T> {
    fn map<U>(self, each: impl Fn(T) -> U) -> Both<U> {
        Both {
            before: each(self.before),
            after: each(self.after),
        }
    }
}

#[derive(Clone, Copy, Serialize)]
struct Change {
    before: f64,
    after: f64,
    change: f64,
}

impl From<Both<f64>> for Change {
    fn from(Both { before, after }: Both<f64>) -> Change {
        Change {
            before: tidy(before),
            after: tidy(after),
            change: tidy(after - before),
        }
    }
}

#[derive(Serialize)]
struct CauseChange {
    cause: String,
    ns: Change,
}

#[derive(Serialize)]
struct LineChange {
    /// `None` on the side that lacks the line.
    source: Both<Option<String>>,
    operations: Vec<String>,
    instructions: Both<usize>,
    critical_ns: Change,
    busy_ns: Change,
}

/// The fields are described in `docs/timing.md`.
#[derive(Serialize)]
pub struct Diff {
    diff_version: u32,
    chip: Both<String>,
    total_ns: Change,
    bound_by: Both<String>,
    uncalibrated_share: Both<f64>,
    critical_path: Vec<CauseChange>,
    source_lines: Vec<LineChange>,
    unplaced_ns: Change,
}

impl Diff {
    pub fn new(before: &Summary, after: &Summary) -> Diff {
        let both = Both { before, after };
        let parts = before.critical_path.iter().chain(&after.critical_path);
        let causes = std::collections::BTreeSet::from_iter(parts.map(|part| &part.cause));
        let mut critical_path = Vec::from_iter(causes.into_iter().map(|cause| CauseChange {
            cause: cause.clone(),
            ns: both.map(|it| it.cause_ns(cause)).into(),
        }));
        critical_path.sort_by(|a, b| b.ns.change.abs().total_cmp(&a.ns.change.abs()));

        let pairs = pairing::pairs(before.lines(), after.lines());
        let mut source_lines = Vec::from_iter(pairs.into_iter().map(LineChange::of));
        source_lines.sort_by(|a, b| b.size().partial_cmp(&a.size()).expect("JSON has no NaN"));
        Diff {
            diff_version: 1,
            chip: both.map(|it| it.chip.clone()),
            total_ns: both.map(|it| it.total_ns).into(),
            bound_by: both.map(|it| it.bound_by.clone()),
            uncalibrated_share: both.map(|it| it.uncalibrated_share),
            critical_path,
            source_lines,
            unplaced_ns: both.map(Summary::unplaced_ns).into(),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a diff is plain data") + "\n"
    }
}

impl LineChange {
    fn of(lines: Both<Option<&SourceLine>>) -> LineChange {
        let either = lines.after.or(lines.before).into_iter();
        LineChange {
            source: lines.map(|line| line.map(|it| it.source.clone())),
            operations: either.flat_map(|it| it.operations.clone()).collect(),
            instructions: lines.map(|line| line.map_or(0, |it| it.instructions)),
            critical_ns: lines
                .map(|line| line.map_or(0.0, |it| it.critical_ns))
                .into(),
            busy_ns: lines.map(|line| line.map_or(0.0, |it| it.busy_ns)).into(),
        }
    }

    fn size(&self) -> [f64; 2] {
        [self.critical_ns.change.abs(), self.busy_ns.change.abs()]
    }

    fn has_changed(&self) -> bool {
        self.size() != [0.0; 2] || self.instructions.before != self.instructions.after
    }

    fn place(&self) -> String {
        match (&self.source.before, &self.source.after) {
            (Some(before), Some(after)) if before == after => after.clone(),
            (Some(before), Some(after)) => format!("{after} (was {before})"),
            (Some(before), None) => format!("{before} (gone)"),
            (None, after) => format!("{} (new)", after.as_deref().unwrap_or_default()),
        }
    }
}

fn signed(ns: f64) -> String {
    let sign = match ns {
        0.0 => "",
        ..0.0 => "-",
        _ => "+",
    };
    format!("{sign}{}", time(ns.abs()))
}

impl<T: fmt::Display + PartialEq> fmt::Display for Both<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = self.before.to_string();
        if self.after != self.before {
            write!(text, " -> {}", self.after)?;
        }
        f.pad(&one_line(&text))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [before, after] = [self.before, self.after].map(time);
        write!(f, "{before:>9} {after:>9} {:>9}", signed(self.change))
    }
}

/// The summary for the terminal.
impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Change {
            before,
            after,
            change,
        } = self.total_ns;
        let percent = 100.0 * change / before.max(1.0);
        let [before, after] = [before, after].map(time);
        writeln!(f, "chip        {}", self.chip)?;
        writeln!(
            f,
            "time        {before} -> {after} modelled ({percent:+.1}%)"
        )?;
        writeln!(f, "bound by    {}", self.bound_by)?;
        if self
            .uncalibrated_share
            .before
            .max(self.uncalibrated_share.after)
            > 0.0
        {
            let shares = self
                .uncalibrated_share
                .map(|it| format!("{:.0}%", 100.0 * it));
            writeln!(
                f,
                "caution     {shares} of the critical path is uncalibrated"
            )?;
        }
        let columns = format!("{:>9} {:>9} {:>9}", "before", "after", "change");
        writeln!(f, "\ncritical path {columns}")?;
        for part in &self.critical_path {
            writeln!(f, "  {:<11} {}", one_line(&part.cause), part.ns)?;
        }
        let changed = Vec::from_iter(self.source_lines.iter().filter(|it| it.has_changed()));
        if changed.is_empty() && self.unplaced_ns.change == 0.0 {
            return writeln!(f, "\nno source line changed");
        }
        writeln!(f, "\nsource lines, by their time on the critical path")?;
        writeln!(f, "  {columns} {:>9} {:>14}", "busy", "instructions")?;
        for line in changed.iter().take(LISTED) {
            let busy = signed(line.busy_ns.change);
            let place = one_line(&format!("{}  {}", line.place(), line.operations.join(" ")));
            let count = line.instructions;
            writeln!(f, "  {} {busy:>9} {count:>14}  {place}", line.critical_ns)?;
        }
        // Each line is rounded, so a few nanoseconds are left over.
        if self.unplaced_ns.change.abs() > 0.1 * self.source_lines.len() as f64 {
            writeln!(f, "  {} {:>24}  (no line)", self.unplaced_ns, "")?;
        }
        if changed.len() > LISTED {
            writeln!(
                f,
                "  and {} more, which the JSON has",
                changed.len() - LISTED
            )?;
        }
        Ok(())
    }
}
