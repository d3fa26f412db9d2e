//! The sanitizer. Internal: no stability promise.
//!
//! It watches one run. `taint` follows uninitialized bytes and NaNs as they move, and `trace`
//! records every access, wait and signal. Afterwards `order` works out which steps come before
//! which in *every* schedule that takes the same branches and addresses, and `race` reports the
//! conflicting accesses that this leaves unordered.

mod collectives;
mod deadlock;
mod faults;
mod finding;
mod indices;
mod names;
mod operators;
mod order;
mod race;
mod render;
mod rules;
mod shadow;
mod source_text;
mod stores;
mod subject;
mod taint;
mod trace;
mod watcher;

use opentrn_sim::{Error, ErrorKind, Options, Summary};

pub use self::deadlock::describe_wait;
pub use self::finding::{Bytes, Finding, Findings, Fix, Kind, Severity, Site};
pub use self::names::{Names, PlacedTile, TensorName};
use self::order::Order;
pub use self::race::Hazard;
pub use self::source_text::keep_source;
pub use self::subject::{Sources, Subject};
use self::watcher::Watcher;

pub struct Checked {
    pub findings: Findings,
    /// What stopped the emulator is among the findings too.
    pub outcome: Result<Summary, Error>,
}

/// What to look for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// What would go wrong on a chip.
    Hazards,
    /// Also the origins of NaNs and infinities.
    All,
}

/// Why a program could not be checked.
pub enum Refusal {
    Emulator(Error),
    TooLong(String),
}

/// Runs a program as [`opentrn_sim::Program::run`] does, and says what is wrong with it.
pub fn check(
    subject: &Subject,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    options: &Options,
    scope: Scope,
) -> Result<Checked, Refusal> {
    let mut watcher = Watcher::new(subject, inputs, outputs, options.simd, scope);
    let outcome = subject
        .program
        .run_observed(inputs, outputs, options, Some(&mut watcher));
    let Watcher {
        trace,
        taint,
        rules,
        standstill,
        core_races,
        collectives,
        stores,
        indices,
        is_steered,
        ..
    } = watcher;
    let order = Order::new(&trace);
    let races = race::find(&trace, &order, &stores);
    let for_all_inputs = !is_steered
        && !indices.has_gathered
        && !taint.depends_on_values()
        && !races.rests_on_values;
    // What a racing read finds depends on the schedule, so the race is the thing to report.
    let racing = races.readers(&trace);
    let finished = outcome.is_ok() && !trace.is_full();
    let mut found = races.describe(subject, &trace, &order, &taint.fresh_readers());
    found.extend(core_races.describe(subject));
    found.extend(collectives.describe(subject, &trace, &order));
    found.extend(order.describe_fragile_signals(subject));
    found.extend(taint.describe(subject, finished.then_some(outputs), &racing));
    found.extend(rules.describe(subject));
    found.extend(indices.describe(subject));
    let stop = outcome.as_ref().err();
    match stop {
        Some(error) if matches!(error.kind, ErrorKind::BadInput | ErrorKind::Unsupported) => {}
        Some(error) if error.kind == ErrorKind::Deadlock => {
            found.extend(standstill.describe(subject))
        }
        Some(error) => found.push(faults::of_error(error, Some(subject))),
        None => {}
    }
    found.extend(faults::not_reached(
        subject,
        stop.and_then(|error| error.place),
        finished,
    ));
    for finding in &mut found {
        finding.tensors = subject.tensors_of(finding);
    }
    let findings = Findings {
        for_all_inputs: for_all_inputs && finished,
        ..Findings::new(found, finished)
    };
    match outcome {
        _ if finished || findings.errors() > 0 => Ok(Checked { findings, outcome }),
        Ok(_) => Err(Refusal::TooLong(format!(
            "not supported: checking a run of more than {} instructions, transfers and \
             operands together; if it should be shorter, look for an endless loop with \
             `opentrn debug`",
            trace::MAX_ENTRIES
        ))),
        Err(error) => Err(Refusal::Emulator(error)),
    }
}

/// The findings for a program that cannot even be loaded, if the fault is its own.
pub fn of_refusal(error: &Error) -> Option<Findings> {
    let own = matches!(error.kind, ErrorKind::Illegal | ErrorKind::OutOfBounds);
    own.then(|| Findings::new(vec![faults::of_error(error, None)], false))
}

/// Runs a program, and counts the conflicts within each engine and queue by whether a wait orders
/// them.
pub fn count_hazards(
    subject: &Subject,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    options: &Options,
) -> Result<(Vec<Hazard>, Summary), Error> {
    let mut watcher = Watcher::new(subject, inputs, outputs, options.simd, Scope::Hazards);
    let summary = subject
        .program
        .run_observed(inputs, outputs, options, Some(&mut watcher))?;
    Ok((
        race::count_hazards(subject, &watcher.trace, &Order::new(&watcher.trace)),
        summary,
    ))
}
