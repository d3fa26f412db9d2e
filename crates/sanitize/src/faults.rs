//! Instructions that the emulator itself refuses: illegal ones, and accesses out of bounds.

use opentrn_isa::Engine;
use opentrn_sim::{Error, ErrorKind, Place};

use crate::finding::fold;
use crate::{Finding, Kind, Severity, Site, Subject};

pub fn of_error(error: &Error, subject: Option<&Subject>) -> Finding {
    of_error_at(error, error.place, subject)
}

fn of_error_at(error: &Error, place: Option<Place>, subject: Option<&Subject>) -> Finding {
    let (kind, prefix, label) = match error.kind {
        ErrorKind::OutOfBounds => (
            Kind::OutOfBounds,
            "out of bounds: ",
            "reaches outside its memory",
        ),
        ErrorKind::Illegal => (
            Kind::Illegal,
            "illegal instruction: ",
            "the chip would not run this",
        ),
        ErrorKind::Collective => (Kind::Collective, "", "this collective cannot finish"),
        _ => (Kind::Deadlock, "", "stopped here"),
    };
    let text = error.to_string();
    let (cause, instruction) =
        match place.and_then(|place| text.split_once(&format!("\n  at {place}: "))) {
            Some((cause, instruction)) => (cause, instruction),
            None => (text.as_str(), ""),
        };
    let site = place.map(|place| match subject {
        Some(subject) => subject.site(place, label),
        None => Site::new(place, instruction.into(), None, label.into()),
    });
    let mut lines = cause
        .strip_prefix(prefix)
        .unwrap_or(cause)
        .lines()
        .map(|line| line.trim().to_owned());
    let finding = Finding::new(kind, lines.next().unwrap_or_default(), Vec::from_iter(site));
    Finding {
        notes: lines.collect(),
        ..finding
    }
}

/// The faults other than the one that stopped the run. They need no values, so one run shows them
/// all.
pub fn not_reached(subject: &Subject, stop: Option<Place>, finished: bool) -> Vec<Finding> {
    let program = subject.program;
    let streams = (0..program.core_count())
        .flat_map(|core| Engine::ALL.map(|engine| program.places(core, engine)));
    let places = streams.flatten().filter(|&place| Some(place) != stop);
    let faults = places.filter_map(|place| Some((place, program.fault_at(place)?)));
    let describe = |((place, fault), repeats)| {
        let mut finding = Finding {
            repeats,
            ..of_error_at(fault, Some(place), Some(subject))
        };
        finding
            .notes
            .push("the run did not reach this instruction".into());
        if finished && finding.kind == Kind::OutOfBounds {
            finding.severity = Severity::Warning;
        }
        finding
    };
    fold(faults, |(place, fault)| {
        (subject.likeness(*place), fault.kind as u8)
    })
    .into_iter()
    .map(describe)
    .collect()
}
