//! The sanitizer. Internal: no stability promise.
//!
//! It watches one run. `taint` follows uninitialized bytes and NaNs as they move, and `trace`
//! records every access, wait and signal. Afterwards `order` works out which steps come before
//! which in *every* schedule that takes the same branches and addresses, and `race` reports the
//! conflicting accesses that this leaves unordered.
//!
//! Only two things need the values of every write: where a NaN came from, and whether unordered
//! stores are equal. So the first run is a glance on the emulator's fast path, and a second, close
//! one follows if an output is not finite or accesses to HBM are unordered. Where no data chooses
//! an address or a branch, every glance finds the same, so a plain run then stands for it.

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

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use opentrn_num::simd::Simd;
use opentrn_sim::{Error, ErrorKind, Options, Summary};

pub use self::deadlock::describe_wait;
pub use self::finding::{Bytes, Finding, Findings, Fix, Kind, Severity, Site};
pub use self::names::{Names, PlacedTile, TensorName};
use self::order::Order;
pub use self::race::Hazard;
pub use self::source_text::keep_source;
pub use self::subject::{Sources, Subject};
use self::watcher::{Look, Watcher};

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
///
/// `verdict` keeps the program's hazards, once a run has shown that none is an error and that no
/// input could change them.
pub fn check(
    subject: &Subject,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    options: &Options,
    scope: Scope,
    verdict: &OnceLock<Findings>,
) -> Result<Checked, Refusal> {
    // Other ranks would not run twice, and an operator may print.
    if subject.program.has_collective_instructions() || subject.program.calls_operators() {
        return Ok(watch(subject, inputs, outputs, options, Look::Close(scope))?.0);
    }
    // A caller that has stopped the first run has stopped the second too.
    let has_given_up = AtomicBool::new(false);
    let give_up = || {
        let says_yes = options.give_up.is_some_and(|give_up| give_up());
        has_given_up.fetch_or(says_yes, Relaxed) || says_yes
    };
    let options = &Options {
        give_up: Some(&give_up),
        ..*options
    };
    let specs = subject.outputs.iter().zip(&*outputs);
    let first_contents = Vec::from_iter(specs.map(|(spec, output)| {
        let given = inputs[spec.alias?];
        Some(match given.len() == output.len() {
            true => Cow::Borrowed(given),
            false => Cow::Owned(output.to_vec()),
        })
    }));
    let (checked, is_open) = match verdict.get() {
        Some(known) => {
            let outcome = subject.program.run(inputs, outputs, options);
            let has_stopped = outcome.is_err();
            let findings = known.clone();
            (Checked { findings, outcome }, has_stopped)
        }
        None => watch(subject, inputs, outputs, options, Look::Glance)?,
    };
    if checked.findings.for_all_inputs && checked.findings.errors() == 0 {
        verdict.get_or_init(|| checked.findings.clone());
    }
    let simd = Simd::new(options.simd).unwrap_or(Simd::PORTABLE);
    let has_nans = || {
        subject.outputs.iter().zip(&*outputs).any(|(spec, bytes)| {
            let element = spec.dtype.stored_element();
            element.is_some_and(|element| !taint::is_finite(simd, element, bytes))
        })
    };
    if !(is_open || scope == Scope::All && checked.outcome.is_ok() && has_nans()) {
        return Ok(checked);
    }
    for (output, first) in outputs.iter_mut().zip(&first_contents) {
        first.iter().for_each(|first| output.copy_from_slice(first));
    }
    Ok(watch(subject, inputs, outputs, options, Look::Close(scope))?.0)
}

/// One run. Also returns whether a verdict rests on the values that were stored.
fn watch(
    subject: &Subject,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    options: &Options,
    look: Look,
) -> Result<(Checked, bool), Refusal> {
    let mut watcher = Watcher::new(subject, inputs, outputs, options.simd, look);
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
    let rests_on_stores = races.rests_on_values;
    let for_all_inputs =
        !is_steered && !indices.has_gathered && !taint.depends_on_values() && !rests_on_stores;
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
        _ if finished || findings.errors() > 0 => {
            Ok((Checked { findings, outcome }, rests_on_stores))
        }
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
    let mut watcher = Watcher::new(subject, inputs, outputs, options.simd, Look::Glance);
    let summary = subject
        .program
        .run_observed(inputs, outputs, options, Some(&mut watcher))?;
    Ok((
        race::count_hazards(subject, &watcher.trace, &Order::new(&watcher.trace)),
        summary,
    ))
}
