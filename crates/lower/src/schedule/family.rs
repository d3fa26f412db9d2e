//! Finds the nests that work on the same large values, and the order in which they can run.
//!
//! From a nest that sums along a long axis, the steps after it are taken in turn. One that reads a
//! value of the graph joins the present group if it fits. Any other runs before the group or, if it
//! depends on the group, after it; and those are then searched for the next group. So attention is
//! one group and its gradient another, which computes the scores again.

use std::ops::Range;

use opentrn_backend::ir::SharedId;
use rustc_hash::FxHashSet;

use super::graph::{AxisSet, Graph};
use super::import::{Importer, Source, Writer};
use crate::nest::{Affine, Home, Nest, NestBufferId, NodeOp, ProgramStep, SharedHome, Store};

pub struct Family {
    /// It has no stores of its own.
    pub graph: Graph,
    pub groups: Vec<Group>,
    /// The steps that `order` replaces.
    pub window: Range<usize>,
    pub order: Vec<Turn>,
    /// The nests that are no longer needed: the members, and what was pulled for them alone.
    pub replaced: Vec<usize>,
    /// The nests that make large values both for the graph and for others.
    pub shared: Vec<usize>,
}

impl Family {
    /// How many places in the window are left for fusions.
    pub fn members(&self) -> usize {
        let replaced = self.replaced.iter();
        replaced.filter(|at| self.window.contains(*at)).count()
    }
}

#[derive(Default)]
pub struct Group {
    /// Those that something outside the graph needs.
    pub stores: Vec<Store>,
    /// How many nodes the graph had when the group was complete.
    pub nodes: usize,
}

#[derive(Clone, Copy)]
pub enum Turn {
    Step(usize),
    Group(usize),
}

/// What two steps may have in common that keeps them in order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    Buffer(NestBufferId),
    Slot(SharedId),
    /// A barrier writes it, and each access to memory that the cores share reads it.
    Meeting,
    /// Each step that does more than compute writes it.
    World,
}

/// What some steps read, and what they write.
#[derive(Default)]
struct Reach([FxHashSet<Resource>; 2]);

fn for_each_resource(source: Source, step: &ProgramStep, mut visit: impl FnMut(Resource, bool)) {
    step.for_each_access(|access, writes| {
        let home = &source.buffers[access.buffer].home;
        match *home {
            Home::Shared(SharedHome::Slot(slot)) => visit(Resource::Slot(slot), writes),
            _ => visit(Resource::Buffer(access.buffer), writes),
        }
        if matches!(home, Home::Shared(_) | Home::Window) {
            visit(Resource::Meeting, false);
        }
    });
    match step {
        ProgramStep::Nest(_) | ProgramStep::Fusion(_) => {}
        ProgramStep::Gather(_) | ProgramStep::Scatter(_) => {}
        ProgramStep::Barrier => [Resource::Meeting, Resource::World]
            .into_iter()
            .for_each(|it| visit(it, true)),
        _ => visit(Resource::World, true),
    }
}

impl Reach {
    fn add(&mut self, source: Source, step: &ProgramStep) {
        for_each_resource(source, step, |it, writes| {
            self.0[usize::from(writes)].insert(it);
        });
    }

    /// Whether a step must stay behind these.
    fn precedes(&self, source: Source, step: &ProgramStep) -> bool {
        let mut precedes = false;
        for_each_resource(source, step, |it, writes| {
            precedes |= self.0[1].contains(&it) || writes && self.0[0].contains(&it);
        });
        precedes
    }
}

struct Walk<'a> {
    source: Source<'a>,
    importer: Importer<'a>,
    /// For each group, its members.
    members: Vec<Vec<usize>>,
    /// How many of the graph's stores and nodes the earlier groups have.
    earlier_stores: usize,
    earlier_nodes: usize,
}

/// `large` is an access of the nest at `seed`, which moves along its one reduced axis.
pub fn find(source: Source, seed: usize, large: &Affine) -> Option<Family> {
    let mut walk = Walk {
        source,
        importer: Importer::seeded(source, seed, large)?,
        members: vec![vec![seed]],
        earlier_stores: 0,
        earlier_nodes: 0,
    };
    walk.keeps_its_results().then_some(())?;
    let mut order = Vec::new();
    let mut groups = Vec::new();
    let mut waiting = Vec::new();
    let mut end = seed + 1;
    loop {
        let (before, after) = walk.group(&waiting, end);
        let members = &walk.members[groups.len()];
        let Some(&last) = members.last() else { break };
        end = end.max(last + 1);
        let is_early = |at: &usize| *at < last;
        order.extend(before.iter().copied().filter(is_early).map(Turn::Step));
        order.push(Turn::Group(groups.len()));
        waiting = after;
        waiting.extend(before.into_iter().filter(|at| !is_early(at)));
        waiting.retain(|&at| at < end);
        waiting.sort_unstable();
        walk.earlier_stores = walk.importer.writers.len();
        walk.earlier_nodes = walk.importer.graph.traits.len();
        groups.push(Group {
            nodes: walk.earlier_nodes,
            ..Group::default()
        });
        walk.members.push(Vec::new());
        walk.importer.begin_group();
    }
    order.extend(waiting.into_iter().map(Turn::Step));
    Some(walk.finish(groups, seed..end, order))
}

impl Walk<'_> {
    /// The buffers by reading which a nest may join: the large values, and the group's own results.
    fn lures(&self) -> Vec<NestBufferId> {
        let graph = &self.importer.graph;
        let stores = graph.nest.stores.iter().zip(&self.importer.writers);
        let lures = stores.enumerate().filter(|(n, (store, writer))| {
            let is_own = *n >= self.earlier_stores && matches!(writer, Writer::Member(_));
            is_own || AxisSet::of(&store.to.at) == graph.field
        });
        let buffers = lures.map(|(_, (store, _))| store.to.buffer);
        buffers
            .filter(|&it| self.source.only_writer(it).is_some())
            .collect()
    }

    /// Gathers the last group, from the steps that are `waiting` and those from `next` on. Returns
    /// the others that it has seen: those that can run before the group, and those that cannot.
    fn group(&mut self, waiting: &[usize], next: usize) -> (Vec<usize>, Vec<usize>) {
        let source = self.source;
        let steps = source.steps;
        let number = self.members.len() - 1;
        let mut own = Reach::default();
        for step in self.members[number].iter().filter_map(|&at| steps.get(at)) {
            own.add(source, step);
        }
        let mut behind = Reach::default();
        let mut before = Vec::new();
        let mut after = Vec::new();
        let mut lures = self.lures();
        let horizon = |lures: &[NestBufferId]| {
            let readers = lures.iter().filter_map(|&it| steps.readers(it).last());
            readers.max().map_or(0, |&last| last)
        };
        let mut last_reader = horizon(&lures);
        // Whether nothing has had to wait for the group since its last member.
        let mut is_fresh = true;
        for at in waiting.iter().copied().chain(next..steps.count()) {
            if at >= next && (at > last_reader || at >= self.importer.deadline()) {
                break;
            }
            let Some(step) = steps.get(at) else { continue };
            let is_behind = behind.precedes(source, step);
            let is_lured = |nest: &Nest| nest.loads().any(|load| lures.contains(&load.buffer));
            if !is_behind && steps.nest(at).is_some_and(is_lured) && self.join(at, is_fresh) {
                self.members[number].push(at);
                own.add(source, step);
                lures = self.lures();
                last_reader = horizon(&lures);
                is_fresh = true;
            } else if is_behind || own.precedes(source, step) {
                behind.add(source, step);
                after.push(at);
                is_fresh = false;
            } else {
                before.push(at);
            }
        }
        (before, after)
    }

    /// A nest that works only on results for rows joins while they are fresh.
    fn join(&mut self, at: usize, is_fresh: bool) -> bool {
        let Some(joined) = self.importer.joined(at) else {
            return false;
        };
        let graph = &joined.graph;
        let is_large = |id| graph.is_long(id) && !graph.traits[id].is_of_columns;
        let mut new = graph
            .traits
            .indices()
            .skip(self.importer.graph.traits.len());
        let last = self.members.iter().flatten().max().map_or(at, |&it| it);
        if joined.deadline() <= last
            || !is_fresh && !new.any(|id| is_large(id) || !graph.traits[id].summed.is_empty())
        {
            return false;
        }
        let before = std::mem::replace(&mut self.importer, joined);
        let fits = self.keeps_its_results();
        if !fits {
            self.importer = before;
        }
        fits
    }

    /// Whether the group loads nothing that it stores, and stores in no buffer twice.
    fn keeps_its_results(&self) -> bool {
        let nest = &self.importer.graph.nest;
        let stores = nest.stores.iter().zip(&self.importer.writers);
        let own = stores.skip(self.earlier_stores);
        let own = own.filter(|(_, writer)| matches!(writer, Writer::Member(_)));
        let mut reached: Vec<NestBufferId> = nest.loads().map(|load| load.buffer).collect();
        own.map(|(store, _)| store.to.buffer).all(|buffer| {
            let is_new = !reached.contains(&buffer);
            reached.push(buffer);
            is_new
        })
    }

    fn finish(self, mut groups: Vec<Group>, window: Range<usize>, order: Vec<Turn>) -> Family {
        let Importer {
            mut graph, writers, ..
        } = self.importer;
        let steps = self.source.steps;
        let stores = std::mem::take(&mut graph.nest.stores);
        let is_needed = |buffer: NestBufferId, replaced: &[usize]| {
            let is_loaded = |op: &NodeOp| matches!(op, NodeOp::Load(it) if it.buffer == buffer);
            self.source.only_writer(buffer).is_none()
                || steps
                    .readers(buffer)
                    .iter()
                    .any(|it| !replaced.contains(it))
                || graph.nest.nodes.iter().any(|node| is_loaded(&node.op))
        };
        let mut replaced: Vec<usize> = self.members.concat();
        let mut shared = Vec::new();
        let mut pulled = Vec::new();
        for (store, writer) in stores.iter().zip(&writers) {
            if let Writer::Pulled(at) = *writer {
                let is_large = AxisSet::of(&store.to.at) == graph.field;
                pulled.push((at, is_large && !graph.traits[store.value].is_fixed));
            }
        }
        pulled.sort_unstable();
        while let Some((at, is_large)) = pulled.pop() {
            pulled.retain(|&(other, _)| other != at);
            let mut own = steps.nest(at).into_iter().flat_map(|nest| &nest.stores);
            if !own.any(|store| is_needed(store.to.buffer, &replaced)) {
                replaced.push(at);
            } else if is_large {
                shared.push(at);
            }
        }
        for (store, writer) in stores.into_iter().zip(writers) {
            let group = self
                .members
                .iter()
                .position(|members| matches!(writer, Writer::Member(at) if members.contains(&at)));
            if let Some(group) = group.filter(|_| is_needed(store.to.buffer, &replaced)) {
                groups[group].stores.push(store);
            }
        }
        Family {
            graph,
            groups,
            window,
            order,
            replaced,
            shared,
        }
    }
}
