//! The algorithms: which serves what, which is chosen, and the stages that each consists of.

use std::collections::BTreeMap;

use crate::{Call, Fabric, Kind};

/// The ends of the range in which the SDK prefers recursive doubling and halving.
const SMALL_BYTES: usize = 1 << 20;
const LARGE_BYTES: usize = 56 << 20;
/// The SDK calls mesh fit for "small" groups of nodes, and gives no number.
const FEW_NODES: usize = 16;

/// How a collective moves its data, which fixes the order of its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank passes on to the next.
    Ring,
    /// Each rank sends straight to every other.
    Mesh,
    /// A ring of pairs of ranks.
    KangaRing,
    /// Recursive doubling and halving.
    Rdh,
    /// Within each node, then across nodes.
    Hierarchical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    Direct,
    Ring,
    PairedRing,
    Halving,
}

/// Some ranks, and the chunks that each holds reduced once the stage is over.
#[derive(Clone)]
pub(super) struct Team {
    pub ranks: Vec<u32>,
    pub shares: Vec<Vec<usize>>,
    /// The place of the rank whose schedule this is.
    pub me: usize,
}

pub(super) struct Stage {
    pub pattern: Pattern,
    pub team: Team,
}

/// The places of the ranks on each chip or node, if all hold equally many.
fn rows(ranks: &[u32], home: impl Fn(u32) -> u32) -> Option<Vec<Vec<usize>>> {
    let mut rows = BTreeMap::<u32, Vec<usize>>::new();
    ranks
        .iter()
        .enumerate()
        .for_each(|(place, &rank)| rows.entry(home(rank)).or_default().push(place));
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_unstable_by_key(|row| row[0]);
    rows.iter()
        .all(|row| row.len() == rows[0].len())
        .then_some(rows)
}

impl Team {
    /// This rank's row, in which each member takes the shares of a whole column, and then its
    /// column.
    fn split(&self, rows: &[Vec<usize>]) -> [Team; 2] {
        let find = |(row, places): (usize, &Vec<usize>)| {
            Some((row, places.iter().position(|&at| at == self.me)?))
        };
        let (row, column) = rows
            .iter()
            .enumerate()
            .find_map(find)
            .expect("every member is in a row");
        let down = |column: usize| rows.iter().map(move |row| row[column]);
        let of_column = |column| {
            down(column)
                .flat_map(|place| &self.shares[place])
                .copied()
                .collect()
        };
        let within = Team {
            ranks: rows[row].iter().map(|&place| self.ranks[place]).collect(),
            shares: (0..rows[row].len()).map(of_column).collect(),
            me: column,
        };
        let (ranks, shares) = down(column)
            .map(|place| (self.ranks[place], self.shares[place].clone()))
            .unzip();
        [
            within,
            Team {
                ranks,
                shares,
                me: row,
            },
        ]
    }
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Algorithm] = &[
        Algorithm::Ring,
        Algorithm::Mesh,
        Algorithm::KangaRing,
        Algorithm::Rdh,
        Algorithm::Hierarchical,
    ];

    /// As `--algorithm` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Algorithm::Ring => "ring",
            Algorithm::Mesh => "mesh",
            Algorithm::KangaRing => "kangaring",
            Algorithm::Rdh => "rdh",
            Algorithm::Hierarchical => "hierarchical",
        }
    }

    /// In any letter case.
    pub fn from_name(name: &str) -> Option<Algorithm> {
        Algorithm::ALL
            .iter()
            .copied()
            .find(|algorithm| algorithm.name().eq_ignore_ascii_case(name))
    }

    /// What it lacks to serve the call, if anything.
    pub(crate) fn lacks(self, call: &Call) -> Option<&'static str> {
        let size = call.group.len();
        match self {
            Algorithm::Mesh => None,
            _ if !is_staged(call.kind) => Some("an all-reduce, a reduce-scatter or an all-gather"),
            _ if size == 1 => None,
            Algorithm::Ring => None,
            Algorithm::KangaRing => (size % 2 == 1).then_some("an even number of ranks"),
            Algorithm::Rdh => {
                (!size.is_power_of_two()).then_some("a number of ranks that is a power of two")
            }
            Algorithm::Hierarchical => {
                let fits = rows(call.group, |rank| call.fabric.node(rank))
                    .is_some_and(|nodes| nodes.len() > 1);
                (!fits).then_some("several nodes with equally many ranks on each")
            }
        }
    }

    /// As the SDK describes its own choice.
    pub(crate) fn choose(call: &Call) -> Algorithm {
        if is_staged(call.kind) {
            choose(call.group, larger_side(call), &call.fabric)
        } else {
            Algorithm::Mesh
        }
    }

    pub(super) fn stages(self, call: &Call, position: usize) -> Vec<Stage> {
        let shares = (0..call.group.len()).map(|chunk| vec![chunk]).collect();
        let team = Team {
            ranks: call.group.to_vec(),
            shares,
            me: position,
        };
        let mut stages = Vec::new();
        self.add_stages(team, larger_side(call), &call.fabric, &mut stages);
        stages.retain(|stage| stage.team.ranks.len() > 1);
        stages
    }

    fn add_stages(self, team: Team, bytes: usize, fabric: &Fabric, stages: &mut Vec<Stage>) {
        let pattern = match self {
            Algorithm::Ring => Pattern::Ring,
            Algorithm::KangaRing => Pattern::PairedRing,
            Algorithm::Mesh => Pattern::Direct,
            Algorithm::Rdh => Pattern::Halving,
            Algorithm::Hierarchical => {
                let nodes =
                    rows(&team.ranks, |rank| fabric.node(rank)).expect("it serves the call");
                for (team, bytes) in team
                    .split(&nodes)
                    .into_iter()
                    .zip([bytes, bytes / nodes[0].len()])
                {
                    choose(&team.ranks, bytes, fabric).add_stages(team, bytes, fabric, stages);
                }
                return;
            }
        };
        match rows(&team.ranks, |rank| fabric.chip(rank)) {
            Some(chips) if matches!(self, Algorithm::Mesh | Algorithm::Rdh) => {
                let [on_chip, across] = team.split(&chips);
                stages.extend([
                    Stage {
                        pattern: Pattern::Direct,
                        team: on_chip,
                    },
                    Stage {
                        pattern,
                        team: across,
                    },
                ]);
            }
            _ => stages.push(Stage { pattern, team }),
        }
    }
}

fn is_staged(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::AllReduce(_) | Kind::ReduceScatter(_) | Kind::AllGather
    )
}

fn larger_side(call: &Call) -> usize {
    call.input_bytes().max(call.output_bytes())
}

fn choose(ranks: &[u32], bytes: usize, fabric: &Fabric) -> Algorithm {
    let Some(nodes) = rows(ranks, |rank| fabric.node(rank)) else {
        return Algorithm::Ring;
    };
    let whole_chips = || {
        let chips = rows(ranks, |rank| fabric.chip(rank));
        ranks.len().is_multiple_of(2)
            && chips.is_some_and(|chips| chips[0].len() == fabric.ranks_per_chip as usize)
    };
    if nodes.len() > 1 && nodes[0].len() > 1 {
        Algorithm::Hierarchical
    } else if bytes < SMALL_BYTES && nodes.len() <= FEW_NODES {
        Algorithm::Mesh
    } else if ranks.len().is_power_of_two() && (bytes <= LARGE_BYTES || nodes.len() > FEW_NODES) {
        Algorithm::Rdh
    } else if whole_chips() {
        Algorithm::KangaRing
    } else {
        Algorithm::Ring
    }
}
