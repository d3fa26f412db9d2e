//! The machine's state as text.

use opentrn_isa::Engine;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};
use opentrn_sanitize::{Subject, describe_wait};
use opentrn_sim::Place;
use opentrn_sim::observer::{Barrier, State};

pub fn values(element: Element, bytes: &[u8]) -> Vec<String> {
    fn widened<L: Lane>(element: Element, bytes: &[u8]) -> Vec<L> {
        let mut values = vec![L::default(); bytes.len() / element.bytes()];
        L::widen(Simd::PORTABLE, element, bytes, &mut values);
        values
    }
    match element {
        _ if element.is_float() => widened::<f32>(element, bytes)
            .iter()
            .map(|value| format!("{value:?}"))
            .collect(),
        Element::U64 => widened::<i64>(element, bytes)
            .iter()
            .map(|&value| (value as u64).to_string())
            .collect(),
        _ => widened::<i64>(element, bytes)
            .iter()
            .map(i64::to_string)
            .collect(),
    }
}

/// As commands take it: with its core only if there are several.
pub fn engine_name(subject: &Subject, core: usize, engine: Engine) -> String {
    if subject.program.core_count() > 1 {
        format!("{core}.{engine}")
    } else {
        engine.to_string()
    }
}

pub fn place_name(subject: &Subject, place: Place) -> String {
    format!(
        "{}:{}",
        engine_name(subject, place.core, place.engine),
        place.index
    )
}

pub fn instruction(subject: &Subject, place: Place) -> String {
    let site = subject.site(place, "");
    let origin = site
        .origin()
        .map(|origin| format!("  # {origin}"))
        .unwrap_or_default();
    format!(
        "{}  {}{origin}",
        place_name(subject, place),
        site.instruction
    )
}

/// Its next instruction, and what keeps it from that.
pub fn engine(subject: &Subject, state: &State, core: usize, engine: Engine) -> String {
    let Some(next) = state.next(core, engine) else {
        return format!("{}  finished", engine_name(subject, core, engine));
    };
    let waits = Vec::from_iter(
        state
            .unmet(core, engine)
            .into_iter()
            .map(|wait| describe_wait(state, core, wait)),
    );
    let status = match state.barrier(core, engine) {
        Some(Barrier::Engines) => "waits for the other engines".into(),
        Some(Barrier::Cores(_)) => "waits for the other core".into(),
        None if waits.is_empty() => "ready".into(),
        None => format!("waits for {}", waits.join("; and for ")),
    };
    format!("{}\n    {status}", instruction(subject, next))
}

/// Every engine that has instructions.
pub fn engines(subject: &Subject, state: &State) -> Vec<String> {
    let all =
        (0..subject.program.core_count()).flat_map(|core| Engine::ALL.map(|each| (core, each)));
    let used = all.filter(|&(core, each)| subject.program.places(core, each).len() > 0);
    used.map(|(core, each)| engine(subject, state, core, each))
        .collect()
}

/// Such as `s3=1 s8=16`.
pub fn nonzero(letter: char, values: impl Iterator<Item = u32>) -> String {
    let set = Vec::from_iter(
        values
            .enumerate()
            .filter(|(_, value)| *value != 0)
            .map(|(n, value)| format!("{letter}{n}={value}")),
    );
    if set.is_empty() {
        "all are 0".into()
    } else {
        set.join(" ")
    }
}
