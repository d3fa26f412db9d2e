//! The activation tables that the build script fits, and when to load which.

use opentrn_neff::ActivationSet;

use crate::ir::{Bytes, Function};

struct Set {
    name: &'static str,
    functions: &'static [Function],
    buckets: &'static [u8],
    control: &'static [u8],
    profile: &'static str,
}

// Defines `SETS` and `function_id`.
include!(concat!(env!("OUT_DIR"), "/tables.rs"));

/// The sets that a program uses, as positions in `SETS`.
#[derive(Default)]
pub(crate) struct Tables(Vec<usize>);

impl Tables {
    /// For each function that a block applies, the set to load just before it. Each load serves as
    /// long as any can.
    pub fn loads(&mut self, mut functions: &[Function]) -> Vec<Option<u8>> {
        let mut loads = Vec::with_capacity(functions.len());
        while !functions.is_empty() {
            let served = |set: usize| {
                functions
                    .iter()
                    .take_while(|function| SETS[set].functions.contains(function))
                    .count()
            };
            // Among equals, one that the program has already, or else the first.
            let best = (0..SETS.len())
                .rev()
                .max_by_key(|set| (served(*set), self.0.contains(set)))
                .unwrap_or(0);
            let position = self
                .0
                .iter()
                .position(|&used| used == best)
                .unwrap_or_else(|| {
                    self.0.push(best);
                    self.0.len() - 1
                });
            let run = served(best).max(1);
            loads.extend((0..run).map(|n| (n == 0).then_some(position as u8)));
            functions = &functions[run..];
        }
        loads
    }

    pub fn finish(self) -> Vec<ActivationSet> {
        let set = |Set {
                       name,
                       buckets,
                       control,
                       profile,
                       ..
                   }: &Set| ActivationSet {
            name: (*name).into(),
            buckets: Bytes::from_static(buckets),
            control: Bytes::from_static(control),
            profile: Bytes::from_static(profile.as_bytes()),
        };
        self.0.into_iter().map(|used| set(&SETS[used])).collect()
    }
}
