//! Finds where a NEFF parts from what the compiler makes of the graph today: it was edited, or has
//! another origin.
//!
//! Both programs run, and what each instruction writes is put down to the HLO operation that its
//! debug info names.

use std::hash::BuildHasher;

use opentrn_hlo::Module;
use opentrn_neff::DebugInfo;
use opentrn_runtime::{Error, JobOptions, Model, Tensors};
use opentrn_sim::observer::{Effect, Memories, Observer};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Divergence, on_ranks};

/// Sums of hashes, so that the schedule does not matter.
#[derive(Clone, Copy, Default, PartialEq)]
struct Digest {
    /// Of each element that an engine wrote. The size of the tiles does not change it.
    values: u64,
    /// Of each whole write, DMA included, which tells if elements changed places.
    writes: u64,
}

struct Recorder {
    info: DebugInfo,
    digests: Vec<Digest>,
}

impl Observer for Recorder {
    fn after(&mut self, effect: &Effect, memories: &Memories) {
        let Some((write, bytes)) = effect
            .write
            .and_then(|write| Some((write, memories.bytes(&write)?)))
        else {
            return;
        };
        let location = self.info.slots[effect.place.engine as usize]
            .get(effect.place.index)
            .copied()
            .unwrap_or(0);
        let digest = &mut self.digests[location as usize];
        digest.writes = digest.writes.wrapping_add(FxBuildHasher.hash_one(&bytes));
        if effect.queue.is_none() {
            let hashes = bytes
                .chunks(write.element.bytes())
                .map(|element| FxBuildHasher.hash_one(element));
            digest.values = hashes.fold(digest.values, u64::wrapping_add);
        }
    }
}

/// Summed over the ranks, which all run one model.
fn digests(
    runs: &[(&Model, &Tensors)],
    job: &JobOptions,
) -> Result<FxHashMap<String, Digest>, Error> {
    let recorders = on_ranks(runs, job, |model, inputs, options| {
        let info = model.neff().origin.provenance.decode(0)?;
        let mut recorder = Recorder {
            digests: vec![Digest::default(); info.locations.len()],
            info,
        };
        model
            .run_observed(inputs, options, &mut recorder)
            .map(|_| recorder)
    })?;
    let mut named = FxHashMap::<String, Digest>::default();
    for (location, digest) in recorders
        .into_iter()
        .flat_map(|each| each.info.locations.into_iter().zip(each.digests))
    {
        let sum = named.entry(location.name).or_default();
        sum.values = sum.values.wrapping_add(digest.values);
        sum.writes = sum.writes.wrapping_add(digest.writes);
    }
    Ok(named)
}

/// `None` where the two compute the same.
pub fn first_difference(
    module: &Module,
    [given, fresh]: [&[(&Model, &Tensors)]; 2],
    job: &JobOptions,
) -> Result<Option<Divergence>, Error> {
    let given = digests(given, job)?;
    let fresh = digests(fresh, job)?;
    let first = |part: fn(&Digest) -> u64| {
        let differs =
            |name: &str| given.get(name).map_or(0, part) != fresh.get(name).map_or(0, part);
        first_named(
            module,
            module.entry,
            &differs,
            &mut vec![false; module.computations.len()],
        )
    };
    Ok(first(|digest| digest.values).or_else(|| first(|digest| digest.writes)))
}

/// In the order of execution.
fn first_named(
    module: &Module,
    id: opentrn_hlo::ComputationId,
    differs: &dyn Fn(&str) -> bool,
    seen: &mut [bool],
) -> Option<Divergence> {
    if std::mem::replace(&mut seen[id.index()], true) {
        return None;
    }
    let computation = &module[id];
    computation.instructions.iter().find_map(|instruction| {
        let within = instruction
            .op
            .called()
            .into_iter()
            .find_map(|id| first_named(module, id, differs, seen));
        within.or_else(|| {
            differs(&instruction.name).then(|| Divergence::new(computation, instruction, false))
        })
    })
}
