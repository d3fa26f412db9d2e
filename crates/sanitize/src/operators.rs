//! Races among the eight GPSIMD cores, which the emulator finds within each call of a custom
//! operator.

use opentrn_sim::Place;
use opentrn_sim::observer::{CoreAccess, CoreRace, OperatorRun};

use crate::shadow::Hull;
use crate::{Finding, Kind, Subject};

/// The first race of each pair of an operator's instructions, with the number of later calls that
/// repeat it.
#[derive(Default)]
pub struct CoreRaces(Vec<(Place, String, CoreRace, u64)>);

impl CoreRaces {
    pub fn note(&mut self, place: Place, run: &OperatorRun) {
        for race in &run.races {
            let has = |known: &CoreRace| {
                race.sides
                    .iter()
                    .all(|side| known.sides.iter().any(|old| old.code == side.code))
            };
            match self
                .0
                .iter_mut()
                .find(|(_, name, known, _)| name == run.name && has(known))
            {
                Some((.., repeats)) => *repeats += 1,
                None => self.0.push((place, run.name.into(), race.clone(), 0)),
            }
        }
    }

    pub fn describe(self, subject: &Subject) -> impl Iterator<Item = Finding> {
        self.0
            .into_iter()
            .map(|(place, name, CoreRace { access, sides }, repeats)| {
                let message = format!(
                    "GpSimd cores {} and {} race in the operator {name:?}",
                    sides[0].core, sides[1].core
                );
                let note = |CoreAccess { core, writes, code }| {
                    format!(
                        "GpSimd core {core} {} at {code}",
                        if writes { "writes" } else { "reads" }
                    )
                };
                let pitch = access.memory.pitch().unwrap_or(usize::MAX);
                let hull = Hull {
                    rows: 1 << (access.start() / pitch),
                    ..Hull::flat(access.start() % pitch, access.run())
                };
                Finding {
                    bytes: Some(subject.bytes(access.memory, hull)),
                    notes: sides.map(note).into(),
                    help: vec![
                        "nothing orders the cores: give each its own part of the outputs, or use \
                     two calls"
                            .into(),
                    ],
                    repeats,
                    ..Finding::new(
                        Kind::Race,
                        message,
                        vec![subject.site(place, "its cores touch the same bytes")],
                    )
                }
            })
    }
}
