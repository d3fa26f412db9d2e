//! Evaluation on several ranks, each a thread. Ranks post arrays to each other, and share them
//! without copying.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustc_hash::FxHashMap;

use super::{Evaluator, convert, elementwise, layout};
use crate::CollectiveKind::*;
use crate::*;

/// Evaluates a module on its inputs for each rank, and gives each rank's outputs.
pub fn evaluate_on_ranks(
    ranks: &[(&Module, &[Literal])],
    bf16_products: bool,
) -> Result<Vec<Vec<Literal>>> {
    let mut real = Vec::new();
    for &(module, inputs) in ranks {
        real.push((
            decomposed(module, ElementType::F64)?,
            super::interleaved(inputs),
        ));
    }
    let real = Vec::from_iter(real.iter().map(|(module, inputs)| (&**module, &inputs[..])));
    let outputs = in_threads(&real, bf16_products)?.into_iter().zip(ranks);
    Ok(outputs
        .map(|(outputs, (module, _))| super::as_declared(module, &outputs))
        .collect())
}

fn in_threads(ranks: &[(&Module, &[Literal])], bf16_products: bool) -> Result<Vec<Vec<Literal>>> {
    let count = ranks.len();
    if let Some(grid) = ranks
        .iter()
        .filter_map(|(module, _)| module.grid)
        .find(|grid| grid[0] * grid[1] != count)
    {
        return Err(Error::malformed(format!(
            "its header asks for {} ranks, not {count}",
            grid[0] * grid[1]
        )));
    }
    let state = State {
        queues: FxHashMap::default(),
        awaited: vec![None; count],
        running: count,
    };
    let post = &Post {
        state: Mutex::new(state),
        bells: ranks.iter().map(|_| Condvar::new()).collect(),
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        let spawn = |rank: usize| {
            let (module, inputs) = ranks[rank];
            let member = Member {
                post,
                rank,
                grid: module.grid,
            };
            thread::Builder::new().spawn_scoped(scope, move || {
                let evaluator = Evaluator {
                    bf16_products,
                    member: Some(&member),
                    ..Evaluator::new(&module.computations)
                };
                evaluator.run(module.entry, inputs, &mut |_, _, _| {})
            })
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        let join = |started: std::io::Result<thread::ScopedJoinHandle<_>>| match started {
            Ok(thread) => thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(cause) => Err(Error::unsupported(format!(
                "more ranks than this machine has threads for ({cause})"
            ))),
        };
        threads.into_iter().map(join).collect()
    });
    // A rank that was left waiting is the cause only if no other failed.
    let state = post.lock();
    let failures = outcomes
        .iter()
        .zip(&state.awaited)
        .filter_map(|(outcome, awaited)| {
            outcome
                .as_ref()
                .err()
                .map(|error| (awaited.is_some(), error))
        });
    match failures.min_by_key(|&(was_waiting, _)| was_waiting) {
        Some((_, error)) => Err(error.clone()),
        None => outcomes.into_iter().collect(),
    }
}

/// Arrays arrive in the order of their sending within one of these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Queue {
    from: usize,
    to: usize,
    /// `None` for a send.
    kind: Option<CollectiveKind>,
}

struct State {
    queues: FxHashMap<Queue, VecDeque<Vec<Literal>>>,
    /// By rank.
    awaited: Vec<Option<Queue>>,
    /// The ranks that neither wait nor have ended. Once there is none, nothing more can arrive.
    running: usize,
}

struct Post {
    state: Mutex<State>,
    bells: Vec<Condvar>,
}

impl Post {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop_running(&self, state: &mut State) {
        state.running = state.running.saturating_sub(1);
        if state.running == 0 {
            self.bells.iter().for_each(Condvar::notify_one);
        }
    }
}

pub(super) struct Member<'a> {
    post: &'a Post,
    rank: usize,
    grid: Option<[usize; 2]>,
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.post.stop_running(&mut self.post.lock());
    }
}

impl Member<'_> {
    fn count(&self) -> usize {
        self.post.bells.len()
    }

    fn check_exists(&self, rank: usize) -> Result<()> {
        match self.count() {
            count if rank < count => Ok(()),
            count => Err(Error::malformed(format!(
                "it names rank {rank}, but there are {count}"
            ))),
        }
    }

    fn send(&self, to: usize, kind: Option<CollectiveKind>, arrays: Vec<Literal>) -> Result<()> {
        self.check_exists(to)?;
        let queue = Queue {
            from: self.rank,
            to,
            kind,
        };
        let mut state = self.post.lock();
        state.queues.entry(queue).or_default().push_back(arrays);
        if state.awaited[to] == Some(queue) {
            state.awaited[to] = None;
            state.running += 1;
            self.post.bells[to].notify_one();
        }
        Ok(())
    }

    fn receive(
        &self,
        from: usize,
        kind: Option<CollectiveKind>,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        self.check_exists(from)?;
        let rank = self.rank;
        let queue = Queue {
            from,
            to: rank,
            kind,
        };
        let mut state = self.post.lock();
        if state.queues.entry(queue).or_default().is_empty() {
            state.awaited[rank] = Some(queue);
            self.post.stop_running(&mut state);
            let may_arrive = |state: &mut State| state.awaited[rank].is_some() && state.running > 0;
            state = self.post.bells[rank]
                .wait_while(state, may_arrive)
                .unwrap_or_else(PoisonError::into_inner);
        }
        match state.queues.entry(queue).or_default().pop_front() {
            Some(arrays) if arrays.iter().map(Literal::shape).eq(shapes.iter().copied()) => {
                Ok(arrays)
            }
            Some(_) => Err(Error::malformed(format!(
                "ranks {from} and {rank} disagree on the shapes that they exchange"
            ))),
            None => Err(Error::malformed(format!(
                "rank {rank} waits for rank {from}, which never takes part"
            ))),
        }
    }

    fn send_along(
        &self,
        pairs: &[Vec<usize>],
        kind: Option<CollectiveKind>,
        x: &[Literal],
    ) -> Result<()> {
        pairs
            .iter()
            .filter(|pair| pair[0] == self.rank)
            .try_for_each(|pair| self.send(pair[1], kind, x.to_vec()))
    }

    /// A rank that is no pair's target gets zeros.
    fn receive_along(
        &self,
        pairs: &[Vec<usize>],
        kind: Option<CollectiveKind>,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        match pairs.iter().find(|pair| pair[1] == self.rank) {
            Some(pair) => self.receive(pair[0], kind, shapes),
            None => Ok(shapes
                .iter()
                .map(|&shape| Literal::zeros(shape.clone()))
                .collect()),
        }
    }
}

impl Evaluator<'_> {
    pub(super) fn among_ranks(
        &self,
        op: &Op,
        mut x: Vec<Literal>,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        let member = self
            .member
            .ok_or_else(|| Error::unsupported("an operation between ranks, with no ranks"))?;
        let Member { rank, grid, .. } = *member;
        let number = |id: usize| Ok(vec![Literal::scalar(ElementType::U32, id as f64)]);
        match op {
            Op::ReplicaId => number(grid.map_or(rank, |[_, partitions]| rank / partitions)),
            Op::PartitionId => number(grid.map_or(rank, |[_, partitions]| rank % partitions)),
            Op::Send(route) => match &**route {
                Route::Peer(peer) => member.send(*peer, None, x),
                Route::Pairs(permute) => member.send_along(&permute.ranks(grid)?, None, &x),
            }
            .map(|()| Vec::new()),
            Op::Receive(route) => match &**route {
                Route::Peer(peer) => member.receive(*peer, None, shapes),
                Route::Pairs(permute) => member.receive_along(&permute.ranks(grid)?, None, shapes),
            },
            Op::Collective(collective) => {
                let tokens = x.split_off(
                    collective.data_count(&Vec::from_iter(x.iter().map(Literal::shape))),
                );
                let shapes = &shapes[..x.len()];
                Ok([self.collective(member, collective, x, shapes)?, tokens].concat())
            }
            _ => unreachable!("only operations between ranks come here"),
        }
    }

    /// The first rank of a group does the work for all.
    fn collective(
        &self,
        member: &Member,
        collective: &Collective,
        x: Vec<Literal>,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        let kind = Some(collective.kind);
        let mut groups = collective.ranks(member.grid)?;
        if groups.is_empty() && collective.kind != CollectivePermute {
            groups.push((0..member.count()).collect());
        }
        if let CollectivePermute | CollectiveBroadcast = collective.kind {
            let pairs = if collective.kind == CollectivePermute {
                groups
            } else {
                broadcast_pairs(&groups)
            };
            member.send_along(&pairs, kind, &x)?;
            return member.receive_along(&pairs, kind, shapes);
        }
        let group = groups.iter().find(|group| group.contains(&member.rank));
        let group = group.ok_or_else(|| {
            Error::malformed(format!("rank {} is in none of its groups", member.rank))
        })?;
        if group[0] != member.rank {
            member.send(group[0], kind, x)?;
            return member.receive(group[0], kind, shapes);
        }
        let given: Vec<_> = x.iter().map(Literal::shape).collect();
        let others = group[1..]
            .iter()
            .map(|&rank| member.receive(rank, kind, &given));
        let operands = [Ok(x.clone())]
            .into_iter()
            .chain(others)
            .collect::<Result<Vec<_>>>()?;
        let mut results = self.exchange(collective, &operands, shapes)?;
        let others = results.split_off(1);
        group[1..]
            .iter()
            .zip(others)
            .try_for_each(|(&rank, arrays)| member.send(rank, kind, arrays))?;
        Ok(results.remove(0))
    }

    /// From the operands of each rank of a group to its results.
    fn exchange(
        &self,
        collective: &Collective,
        operands: &[Vec<Literal>],
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Vec<Literal>>> {
        let size = operands.len();
        let misfit = || Error::malformed(format!("its shapes do not fit a group of {size} ranks"));
        let of_all =
            |position: usize| Vec::from_iter(operands.iter().map(|own| own[position].clone()));
        if collective.kind == AllToAll && collective.dimension.is_none() {
            let fits = shapes.len() == size && shapes.iter().all(|shape| *shape == shapes[0]);
            return if fits {
                Ok((0..size).map(of_all).collect())
            } else {
                Err(misfit())
            };
        }
        let dimension = collective.dimension.unwrap_or(0);
        let mut results = vec![Vec::new(); size];
        for (position, &shape) in shapes.iter().enumerate() {
            let parts = of_all(position);
            let length = |shape: &ArrayShape| shape.dims[dimension];
            let fits = match collective.kind {
                AllGather => length(parts[0].shape()) * size == length(shape),
                ReduceScatter => length(parts[0].shape()) == length(shape) * size,
                AllToAll => length(shape).is_multiple_of(size),
                _ => true,
            };
            if !fits {
                return Err(misfit());
            }
            let chunk = |x: &Literal, n: usize| layout::chunk(x, dimension, n, size);
            let shared = match (collective.kind, collective.reducer) {
                (AllGather, _) => Some(layout::concatenate(&parts, dimension, shape)),
                (_, Some(reducer)) => Some(self.combined(&parts, reducer)?),
                _ => None,
            };
            for (n, own) in results.iter_mut().enumerate() {
                own.push(match &shared {
                    Some(whole) if collective.kind == ReduceScatter => chunk(whole, n),
                    Some(whole) => whole.clone(),
                    None => layout::concatenate(
                        &Vec::from_iter(parts.iter().map(|x| chunk(x, n))),
                        dimension,
                        shape,
                    ),
                });
            }
        }
        Ok(results)
    }

    /// In the group's order. As in `reduce`, floats are summed in f64 and rounded once.
    fn combined(&self, parts: &[Literal], reducer: ComputationId) -> Result<Literal> {
        let shape = parts[0].shape();
        let mut rest = parts[1..].iter().cloned();
        match self.computations[reducer.index()].as_binary() {
            Some(BinaryOp::Add) if shape.element.is_float() => {
                let mut sum = convert(&parts[0], ElementType::F64);
                let sums = sum.as_mut_slice::<f64>();
                rest.for_each(|part| {
                    sums.iter_mut()
                        .enumerate()
                        .for_each(|(at, sum)| *sum += part.f64_at(at))
                });
                Ok(convert(&sum, shape.element))
            }
            Some(op) => Ok(rest.fold(parts[0].clone(), |all, x| {
                elementwise::apply(&Op::Binary(op), vec![all, x], shape)
            })),
            None => rest.try_fold(parts[0].clone(), |all, x| {
                self.map(&[all, x], reducer, shape)
            }),
        }
    }
}
