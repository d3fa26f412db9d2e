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

/// Some of `SETS`, with a bit for each.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Sets(u16);

const _: () = assert!(SETS.len() <= u16::BITS as usize);

impl Sets {
    pub const ALL: Sets = Sets(u16::MAX >> (u16::BITS as usize - SETS.len()));

    /// Those that have the function.
    pub fn with(function: Function) -> Sets {
        const OF_EACH: [Sets; Function::ALL.len()] = {
            let mut all = [Sets(0); Function::ALL.len()];
            let mut set = 0;
            while set < SETS.len() {
                let mut n = 0;
                while n < SETS[set].functions.len() {
                    all[SETS[set].functions[n] as usize].0 |= 1 << set;
                    n += 1;
                }
                set += 1;
            }
            all
        };
        OF_EACH[function as usize]
    }

    /// Those that are in both, if any is.
    pub fn common(self, other: Sets) -> Option<Sets> {
        Some(Sets(self.0 & other.0)).filter(|both| both.0 != 0)
    }
}

/// The sets that a program uses, as positions in `SETS`.
#[derive(Default)]
pub(crate) struct Tables(Vec<usize>);

impl Tables {
    /// For each function that a block applies, the set to load just before it. Each load serves as
    /// long as any can.
    pub fn loads(&mut self, mut functions: &[Function]) -> Vec<Option<u8>> {
        let mut loads = Vec::with_capacity(functions.len());
        while let [first, rest @ ..] = functions {
            let mut serving = Sets::with(*first);
            let narrow = |function: &Function| {
                serving = serving.common(Sets::with(*function))?;
                Some(())
            };
            let run = 1 + rest.iter().map_while(narrow).count();
            // One that the program has already, or else the first.
            let best = (0..SETS.len())
                .filter(|set| serving.0 >> set & 1 == 1)
                .min_by_key(|set| !self.0.contains(set))
                .unwrap_or(0);
            let position = self
                .0
                .iter()
                .position(|&used| used == best)
                .unwrap_or_else(|| {
                    self.0.push(best);
                    self.0.len() - 1
                });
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
