//! Collectives, sends, receives and rank numbers.
//!
//! A core collective has one flat operand, whose chunks lie one after another, and its groups list
//! ranks. None is ever folded or dropped: this rank's constants and unused results say nothing of
//! the others'.

use opentrn_hlo::CollectiveKind::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::control;
use super::expand::parts_of;
use super::graph::Graph;
use super::reduce::Combiner;
use super::value::V;

fn rank<'a>(graph: &'a Graph<'a>) -> V<'a> {
    graph.push(Op::ReplicaId, ArrayShape::scalar(U32), &[])
}

/// Applies `exchange` to each of the core arrays that hold `x`, made flat.
fn by_parts<'a>(x: V<'a>, dims: &[usize], exchange: impl Fn(V<'a>) -> V<'a>) -> V<'a> {
    match Vec::from_iter(
        x.parts()
            .into_iter()
            .map(|part| exchange(part.reshape(&[x.count()])).reshape(dims)),
    ) {
        parts if parts[0].element() == x.element() => parts[0],
        parts => x.graph.assemble(x.element(), &parts),
    }
}

/// Where the module does not say how many replicas and partitions there are, either number is the
/// rank's.
pub fn id<'a>(graph: &'a Graph<'a>, op: &Op) -> V<'a> {
    let rank = rank(graph);
    match (graph.context.source.grid, op) {
        (Some([1, _]), Op::ReplicaId) | (Some([_, 1]), Op::PartitionId) => rank.scalar(0),
        (None | Some([1, _] | [_, 1]), _) => rank,
        (Some([_, partitions]), Op::ReplicaId) => rank.binary(BinaryOp::Divide, partitions),
        (Some([_, partitions]), _) => rank.binary(BinaryOp::Remainder, partitions),
    }
}

struct Exchange {
    groups: Vec<Vec<usize>>,
}

impl Exchange {
    /// The core operation, on each part of `x`.
    fn flat<'a>(
        &self,
        kind: CollectiveKind,
        reducer: Option<ComputationId>,
        x: V<'a>,
        dims: &[usize],
    ) -> V<'a> {
        let dimension = matches!(kind, AllGather | ReduceScatter | AllToAll).then_some(0);
        let op = Collective {
            kind,
            scope: Scope::Ranks,
            groups: self.groups.clone(),
            dimension,
            reducer,
        };
        by_parts(x, dims, |part| {
            let shape = ArrayShape::new(part.element(), [dims.iter().product()]);
            x.graph
                .push(Op::Collective(Box::new(op.clone())), shape, &[part])
        })
    }

    /// Where the groups are listed, a permute. Otherwise the greatest of rank 0's bytes and the
    /// others' zeros.
    fn broadcast<'a>(&self, x: V<'a>) -> V<'a> {
        let graph = x.graph;
        if !self.groups.is_empty() {
            return Exchange {
                groups: broadcast_pairs(&self.groups),
            }
            .flat(CollectivePermute, None, x, x.dims());
        }
        by_parts(x, x.dims(), |part| {
            let bytes = if part.element() == Pred {
                part.convert(U8)
            } else {
                part.bitcast(U8)
            };
            let own = bytes.replace(rank(graph).differs(0).broadcast(bytes.dims(), &[]), 0);
            let greatest = graph.context.reducer(Some(BinaryOp::Maximum), U8);
            let first = self.flat(AllReduce, Some(greatest), own, own.dims());
            if part.element() == Pred {
                first.differs(0)
            } else {
                first.bitcast(part.element())
            }
        })
    }

    fn size(&self) -> Option<usize> {
        self.groups
            .first()
            .map(Vec::len)
            .filter(|&size| self.groups.iter().all(|group| group.len() == size))
    }

    /// Chunk by chunk. DMA has only sums, maxima and minima, so any other reducer is applied here
    /// to what all send.
    fn reduce<'a>(
        &self,
        kind: CollectiveKind,
        combiner: Combiner,
        x: V<'a>,
        dims: &[usize],
    ) -> Result<V<'a>> {
        let native = match (combiner, x.element()) {
            (_, Pred) => combiner.core(x),
            (_, element) if parts_of(element).is_some() => None,
            (
                Combiner::Binary(op @ (BinaryOp::Add | BinaryOp::Maximum | BinaryOp::Minimum)),
                element,
            ) => Some(x.graph.context.reducer(Some(op), element)),
            _ => None,
        };
        if native.is_some() {
            return Ok(self.flat(kind, native, x, dims));
        }
        if kind == AllReduce && self.size().is_none() && matches!(x.element(), S64 | U64) {
            match combiner {
                Combiner::Binary(BinaryOp::Add) => return Ok(self.wide_sum(x)),
                Combiner::Binary(op @ (BinaryOp::Maximum | BinaryOp::Minimum)) => {
                    return Ok(self.wide_extreme(op, x));
                }
                _ => {}
            }
        }
        let unknown = || {
            Error::unsupported(
                "this reduction needs `replica_groups` that are listed and of one size",
            )
        };
        let size = self.size().ok_or_else(unknown)?;
        let mover = if kind == AllReduce {
            AllGather
        } else {
            AllToAll
        };
        let all = self.flat(mover, None, x, &[size, dims.iter().product()]);
        let terms = (0..size).map(|n| all.slice(0, n..n + 1).reshape(dims));
        Ok(terms
            .reduce(|total, term| combiner.apply(&[total], &[term])[0])
            .expect("a group has a member"))
    }

    fn all_reduce<'a>(&self, op: BinaryOp, x: V<'a>) -> V<'a> {
        self.flat(
            AllReduce,
            Some(x.graph.context.reducer(Some(op), x.element())),
            x,
            x.dims(),
        )
    }

    /// Of 64-bit integers, among any number of ranks: each byte is summed in a word of its own,
    /// which cannot overflow.
    fn wide_sum<'a>(&self, x: V<'a>) -> V<'a> {
        let sums = self.all_reduce(
            BinaryOp::Add,
            x.reshape(&[x.count()]).bitcast(U8).convert(U32),
        );
        let term = |byte: usize| sums.index(1, byte).convert(x.element()) << (8 * byte);
        (1..8)
            .fold(term(0), |total, byte| total + term(byte))
            .reshape(x.dims())
    }

    /// Of 64-bit integers, among any number of ranks: the high words decide, and the low words
    /// break their ties.
    fn wide_extreme<'a>(&self, op: BinaryOp, x: V<'a>) -> V<'a> {
        let own_high = (x >> 32).convert(if x.element() == S64 { S32 } else { U32 });
        let high = self.all_reduce(op, own_high);
        let losing = if op == BinaryOp::Maximum { 0 } else { u32::MAX };
        let low = self.all_reduce(op, x.convert(U32).replace(own_high.differs(high), losing));
        (high.convert(x.element()) << 32) | low.convert(x.element())
    }
}

/// Cuts a dimension into `count` chunks, and makes the chunk the outermost dimension.
fn split(x: V, dim: usize, count: usize) -> V {
    let before = x.dims()[..dim].iter().product();
    let after = x.dims()[dim..].iter().product::<usize>();
    x.reshape(&[before, count, after / count])
        .transpose(&[1, 0, 2])
}

/// The reverse of [`split`].
fn joined<'a>(chunks: V<'a>, dim: usize, count: usize, dims: &[usize]) -> V<'a> {
    let before: usize = dims[..dim].iter().product();
    chunks
        .reshape(&[count, before, chunks.count() / count / before])
        .transpose(&[1, 0, 2])
        .reshape(dims)
}

pub fn collective<'a>(
    collective: &Collective,
    x: &[V<'a>],
    shapes: &[ArrayShape],
) -> Result<Vec<V<'a>>> {
    let (data, tokens) =
        x.split_at(collective.data_count(&Vec::from_iter(x.iter().map(|x| x.shape()))));
    Ok([&exchange(collective, data, shapes)?, tokens].concat())
}

fn exchange<'a>(collective: &Collective, x: &[V<'a>], shapes: &[ArrayShape]) -> Result<Vec<V<'a>>> {
    let Some(graph) = x.first().map(|x| x.graph) else {
        return Ok(Vec::new());
    };
    let source = graph.context.source;
    let kind = collective.kind;
    let mut exchange = Exchange {
        groups: collective.ranks(source.grid)?,
    };
    let sized = |exchange: &mut Exchange, size: usize| {
        if exchange.groups.is_empty() && size <= limits::REPLICAS {
            exchange.groups.push((0..size).collect());
        }
        let fits = exchange.size() == Some(size);
        fits.then_some(size)
            .ok_or_else(|| Error::malformed(format!("its shapes need groups of {size} ranks each")))
    };
    if kind == AllToAll && collective.dimension.is_none() && x.iter().any(|x| x.count() > 0) {
        let size = sized(&mut exchange, x.len())?;
        let count = x[0].count();
        if x.iter().any(|other| other.shape() != x[0].shape()) {
            return Err(Error::malformed("its operands must have one shape"));
        }
        let sent = graph.concatenate(&Vec::from_iter(x.iter().map(|x| x.reshape(&[1, count]))), 0);
        let received = exchange.flat(kind, None, sent, sent.dims());
        return Ok((0..size)
            .map(|n| received.slice(0, n..n + 1).reshape(x[0].dims()))
            .collect());
    }
    let combiner = || Combiner::of(source, collective.reducer.expect("verified"));
    let one = |(&x, shape): (&V<'a>, &ArrayShape)| {
        let dim = collective.dimension.unwrap_or(0);
        let dims = &shape.dims[..];
        Ok(match kind {
            _ if shape.count() == 0 => graph.splat(shape, 0),
            CollectivePermute if exchange.groups.is_empty() => graph.splat(shape, 0),
            CollectivePermute => exchange.flat(kind, None, x, dims),
            CollectiveBroadcast => exchange.broadcast(x),
            AllReduce => exchange.reduce(kind, combiner(), x, dims)?,
            AllGather => {
                let size = sized(&mut exchange, shape.count() / x.count())?;
                joined(
                    exchange.flat(kind, None, x, &[shape.count()]),
                    dim,
                    size,
                    dims,
                )
            }
            ReduceScatter => {
                let size = sized(&mut exchange, x.count() / shape.count())?;
                exchange.reduce(kind, combiner(), split(x, dim, size), dims)?
            }
            AllToAll => {
                // The finest cut suits any number of ranks that divides the dimension.
                let size = exchange.size().unwrap_or(dims[dim]);
                if let Some(size) = exchange
                    .groups
                    .iter()
                    .map(Vec::len)
                    .find(|&size| !dims[dim].is_multiple_of(size))
                {
                    return Err(Error::malformed(format!(
                        "{} does not split evenly among {size} ranks",
                        dims[dim]
                    )));
                }
                joined(
                    exchange.flat(kind, None, split(x, dim, size), &[x.count()]),
                    dim,
                    size,
                    dims,
                )
            }
        })
    };
    x.iter().zip(shapes).map(one).collect()
}

pub fn send<'a>(graph: &'a Graph<'a>, route: &Route, x: &[V<'a>]) -> Result<Vec<V<'a>>> {
    match route {
        Route::Peer(peer) => send_to(*peer, x),
        Route::Pairs(permute) => {
            let pairs = permute.ranks(graph.context.source.grid)?;
            let mut sources: Vec<_> = pairs.iter().map(|pair| pair[0]).collect();
            sources.sort_unstable();
            sources.dedup();
            control::switch(
                position_of_rank(graph, &sources),
                sources.len() + 1,
                x,
                &[],
                |branch, _, x| {
                    let own = pairs
                        .iter()
                        .filter(|pair| Some(&pair[0]) == sources.get(branch));
                    own.for_each(|pair| send_to(pair[1], x));
                    Vec::new()
                },
            );
        }
    }
    Ok(Vec::new())
}

pub fn receive<'a>(
    graph: &'a Graph<'a>,
    route: &Route,
    shapes: &[ArrayShape],
) -> Result<Vec<V<'a>>> {
    let pairs = match route {
        Route::Peer(peer) => return Ok(receive_from(graph, Some(*peer), shapes)),
        Route::Pairs(permute) => permute.ranks(graph.context.source.grid)?,
    };
    let targets: Vec<_> = pairs.iter().map(|pair| pair[1]).collect();
    Ok(control::switch(
        position_of_rank(graph, &targets),
        pairs.len() + 1,
        &[],
        shapes,
        |branch, graph, _| receive_from(graph, pairs.get(branch).map(|pair| pair[0]), shapes),
    ))
}

/// The list's length, for a rank that is not in it.
fn position_of_rank<'a>(graph: &'a Graph<'a>, ranks: &[usize]) -> V<'a> {
    let rank = rank(graph).bitcast(S32);
    let listed = ranks.iter().enumerate();
    listed.fold(rank.scalar(ranks.len()), |found, (position, &other)| {
        found.replace(rank.equals(other), position)
    })
}

fn send_to(peer: usize, x: &[V]) {
    for part in x.iter().filter(|x| x.count() > 0).flat_map(|x| x.parts()) {
        part.graph.push(
            Op::Send(Box::new(Route::Peer(peer))),
            Shape::Token,
            &[part.reshape(&[part.count()])],
        );
    }
}

/// Zeros, if there is no peer.
fn receive_from<'a>(
    graph: &'a Graph<'a>,
    peer: Option<usize>,
    shapes: &[ArrayShape],
) -> Vec<V<'a>> {
    let array = |shape: &ArrayShape| {
        let zeros = graph.splat(shape, 0);
        let Some(peer) = peer.filter(|_| shape.count() > 0) else {
            return zeros;
        };
        let op = Op::Receive(Box::new(Route::Peer(peer)));
        by_parts(zeros, &shape.dims, |part| {
            graph.push(op.clone(), part.shape().clone(), &[])
        })
    };
    shapes.iter().map(array).collect()
}
