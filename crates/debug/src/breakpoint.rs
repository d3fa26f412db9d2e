//! The things that stop a run.

use std::collections::HashSet;
use std::ops::Range;

use opentrn_isa::Engine;
use opentrn_sanitize::Subject;
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Memory};

use crate::tile::Tile;
use crate::{Outcome, number};

pub struct Breakpoint {
    pub number: usize,
    /// As the user gave it.
    pub text: String,
    pub trigger: Trigger,
}

pub enum Trigger {
    /// Before the instruction.
    Instruction(Place),
    /// Before the first of an engine's instructions that follow each other in this set.
    Source(HashSet<Place>),
    /// After a change that leaves it at `least` or above. With a threshold, only the change that
    /// crosses it counts.
    Semaphore {
        core: usize,
        number: u8,
        least: Option<u32>,
        seen: u32,
    },
    /// After a write to any of these bytes, which are in order.
    Write(Memory, Vec<Range<usize>>),
}

/// `dve`, or `1.dve` for that of core 1.
pub fn engine(subject: &Subject, core: usize, text: &str) -> Option<(usize, Engine)> {
    let (core, name) = text
        .split_once('.')
        .map_or(Some((core, text)), |(core, name)| {
            Some((core.parse().ok()?, name))
        })?;
    let engine = Engine::ALL
        .into_iter()
        .find(|engine| engine.name().eq_ignore_ascii_case(name))?;
    (core < subject.program.core_count()).then_some((core, engine))
}

/// `s3`
pub fn semaphore(text: &str) -> Option<u8> {
    text.strip_prefix(['s', 'S'])?.parse().ok()
}

impl Trigger {
    /// `ENGINE:INDEX`, `FILE:LINE`, `:LINE`, or the name of an HLO instruction.
    pub fn of_code(subject: &Subject, core: usize, text: &str) -> Outcome<Trigger> {
        let program = subject.program;
        let split = text.rsplit_once(':');
        if let Some(((core, engine), index)) =
            split.and_then(|(name, index)| Some((engine(subject, core, name)?, index)))
        {
            let count = program.places(core, engine).len();
            let place = program.places(core, engine).nth(number(index)?);
            return place.map(Trigger::Instruction).ok_or(format!(
                "{engine} has {count} instructions, numbered from 0"
            ));
        }
        let line = split.and_then(|(file, line)| Some((file, line.parse::<u32>().ok()?)));
        let matches = |place: &Place| {
            subject
                .sources
                .location(*place)
                .is_some_and(|location| match line {
                    Some((file, line)) => {
                        location.line == line
                            && std::path::Path::new(&location.file).ends_with(file)
                    }
                    None => location.name == text.trim_start_matches('%'),
                })
        };
        let streams = (0..program.core_count())
            .flat_map(|core| Engine::ALL.map(|engine| program.places(core, engine)));
        let places: HashSet<_> = streams.flatten().filter(matches).collect();
        if places.is_empty() {
            return Err(format!(
                "no instruction comes from {text:?}; `list` shows where each comes from"
            ));
        }
        Ok(Trigger::Source(places))
    }

    pub fn of_tile(Tile { access, .. }: &Tile) -> Trigger {
        let mut runs = Vec::new();
        access.for_each_run(|at| runs.push(at..at + access.run()));
        runs.sort_unstable_by_key(|run| run.start);
        Trigger::Write(access.memory, runs)
    }

    /// `previous` is the instruction that the engine ran last.
    pub fn stops_before(&self, place: Place, previous: Option<Place>) -> bool {
        match self {
            Trigger::Instruction(own) => *own == place,
            Trigger::Source(places) => {
                places.contains(&place) && !previous.is_some_and(|last| places.contains(&last))
            }
            _ => false,
        }
    }

    pub fn is_hit_by(&self, write: &Access) -> bool {
        let Trigger::Write(memory, runs) = self else {
            return false;
        };
        let mut hit = false;
        if *memory == write.memory && write.run() > 0 {
            write.for_each_run(|at| {
                let next = runs.get(runs.partition_point(|run| run.end <= at));
                hit |= next.is_some_and(|run| run.start < at + write.run());
            });
        }
        hit
    }
}
