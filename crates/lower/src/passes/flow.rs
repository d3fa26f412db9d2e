//! The paths through a program's loops and branches, and where along them a buffer is alive.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::nest::ProgramStep;

/// The straight runs of steps, each of which ends with its control step.
pub struct Flow {
    /// Of each block, and then the program's length.
    starts: Vec<usize>,
    predecessors: Vec<Vec<usize>>,
    /// For each step, the loops and branches around it: the innermost, as a place in `constructs`.
    innermost: Vec<Option<usize>>,
    constructs: Vec<Construct>,
}

struct Construct {
    first: usize,
    last: usize,
    outer: Option<usize>,
    /// The loops among it and those around it.
    loops: usize,
}

impl Flow {
    pub fn of(steps: &[ProgramStep]) -> Flow {
        let mut flow = Flow {
            starts: vec![0],
            predecessors: vec![Vec::new()],
            innermost: Vec::with_capacity(steps.len()),
            constructs: Vec::new(),
        };
        // For each open construct: its number, its first block, and the block that jumps past it.
        let mut open: Vec<(usize, usize, usize)> = Vec::new();
        for (at, step) in steps.iter().enumerate() {
            let outer = open.last().map(|&(construct, ..)| construct);
            flow.innermost.push(outer);
            let block = flow.starts.len() - 1;
            let predecessors = match (step, open.last_mut()) {
                (ProgramStep::Loop | ProgramStep::If(_), _) => {
                    open.push((flow.constructs.len(), block + 1, block));
                    flow.constructs.push(Construct {
                        first: at,
                        last: at,
                        outer,
                        loops: flow.loops_around(at) + usize::from(*step == ProgramStep::Loop),
                    });
                    vec![block]
                }
                (ProgramStep::While(_) | ProgramStep::Rounds(_), Some((.., jumper))) => {
                    *jumper = block;
                    vec![block]
                }
                (ProgramStep::Else, Some((.., jumper))) => vec![std::mem::replace(jumper, block)],
                (ProgramStep::End, Some(&mut (construct, first, jumper))) => {
                    open.pop();
                    flow.constructs[construct].last = at;
                    if steps[flow.constructs[construct].first] == ProgramStep::Loop {
                        flow.predecessors[first].push(block);
                        vec![jumper]
                    } else {
                        vec![jumper, block]
                    }
                }
                _ => continue,
            };
            flow.starts.push(at + 1);
            flow.predecessors.push(predecessors);
        }
        flow.starts.push(steps.len());
        flow
    }

    pub fn loops_around(&self, at: usize) -> usize {
        self.innermost[at].map_or(0, |construct| self.constructs[construct].loops)
    }

    /// Whether a step lies in no loop or branch. One that opens a construct lies outside it.
    pub fn is_outermost(&self, at: usize) -> bool {
        self.innermost.get(at).is_none_or(Option::is_none)
    }

    /// The `end` of the outermost construct that holds the step `at` and opens after `earlier`.
    pub fn end_around(&self, at: usize, earlier: usize) -> Option<usize> {
        let find = |construct: Option<usize>| Some(&self.constructs[construct?]);
        let around = std::iter::successors(find(self.innermost[at]), |inner| find(inner.outer));
        let later = around.take_while(|construct| construct.first > earlier);
        later.last().map(|construct| construct.last)
    }

    /// The steps after which a buffer is alive, in ranges that may overlap. It is needed just
    /// before each of `reads`, and `kills`, which are in order, leave nothing of its contents.
    pub fn alive(&self, reads: &[usize], kills: &[usize]) -> Vec<Range<usize>> {
        let blocks = &self.starts[..self.predecessors.len()];
        let in_block = |&at: &usize| (blocks.partition_point(|&start| start <= at) - 1, at);
        let mut pending: Vec<(usize, usize)> = reads.iter().map(in_block).collect();
        let mut seen = FxHashSet::default();
        let mut alive = Vec::new();
        while let Some((block, end)) = pending.pop() {
            let start = self.starts[block];
            let kill = kills[..kills.partition_point(|&at| at < end)].last();
            let kill = kill.filter(|&&at| at >= start);
            alive.push(kill.map_or(start, |&at| at)..end);
            if kill.is_none() {
                let new = self.predecessors[block]
                    .iter()
                    .filter(|&&it| seen.insert(it));
                pending.extend(new.map(|&before| (before, self.starts[before + 1])));
            }
        }
        alive
    }
}
