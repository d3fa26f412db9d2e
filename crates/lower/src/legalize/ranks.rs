//! Collectives and rank numbers.
//!
//! A core collective has one flat operand, whose chunks lie one after another, and its groups list ranks. Rank
//! `replica * partitions + partition` runs that partition of that replica. None is ever folded: a constant on this rank
//! says nothing of the others.

use opentrn_hlo::CollectiveKind::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::graph::Graph;
use super::reduce::Combiner;
use super::value::V;

/// Where the module does not say how many replicas and partitions there are, either number is the rank's.
pub fn id<'a>(graph: &'a Graph<'a>, op: &Op) -> V<'a> {
    let rank = graph.push(Op::ReplicaId, ArrayShape::scalar(U32), &[]);
    match (graph.context.source.grid, op) {
        (Some([1, _]), Op::ReplicaId) | (Some([_, 1]), Op::PartitionId) => rank.scalar(0),
        (None | Some([1, _] | [_, 1]), _) => rank,
        (Some([_, partitions]), Op::ReplicaId) => rank.binary(BinaryOp::Divide, partitions),
        (Some([_, partitions]), _) => rank.binary(BinaryOp::Remainder, partitions),
    }
}

/// No number may lie outside the grid, or occur twice: in a permute, as a target.
fn check(Collective { kind, groups, .. }: &Collective, count: usize) -> Result<()> {
    let is_permute = *kind == CollectivePermute;
    if groups.iter().any(|group| if is_permute { group.len() != 2 } else { group.is_empty() && groups.len() > 1 }) {
        return Err(Error::malformed("a group is empty, or a pair is not of two numbers"));
    }
    if let Some(id) = groups.iter().flatten().find(|&&id| id >= count) {
        return Err(Error::malformed(format!("its groups name {id}, but the numbers end at {}", count - 1)));
    }
    let mut seen = vec![false; count];
    let mut ids = groups.iter().flat_map(|group| &group[usize::from(is_permute)..]);
    match ids.find(|&&id| std::mem::replace(&mut seen[id], true)) {
        Some(id) => Err(Error::malformed(format!("its groups name {id} twice"))),
        None => Ok(()),
    }
}

/// Groups or pairs of ranks. No group at all means every rank, however many run.
fn ranks(collective: &Collective, grid: Option<[usize; 2]>) -> Result<Vec<Vec<usize>>> {
    let Collective { kind, scope, groups, .. } = collective;
    let is_all = *kind != CollectivePermute && groups.iter().all(Vec::is_empty);
    let Some([replicas, partitions]) = grid else {
        return check(collective, limits::REPLICAS).map(|()| if is_all { Vec::new() } else { groups.clone() });
    };
    let count = match scope {
        Scope::Replicas | Scope::WholeReplicas => replicas,
        Scope::Partitions => partitions,
        Scope::Ranks => replicas * partitions,
    };
    check(collective, count)?;
    let groups = if is_all { vec![(0..count).collect()] } else { groups.clone() };
    let copies = |count: usize, rank: &dyn Fn(usize, usize) -> usize| {
        let copy = |n| groups.iter().map(move |group| group.iter().map(|&id| rank(n, id)).collect());
        (0..count).flat_map(copy).collect()
    };
    let first = |replica: usize| replica * partitions;
    Ok(match scope {
        Scope::Ranks => groups,
        Scope::Replicas => copies(partitions, &|partition, replica| first(replica) + partition),
        Scope::Partitions => copies(replicas, &|replica, partition| first(replica) + partition),
        Scope::WholeReplicas => {
            let whole = |&replica: &usize| (0..partitions).map(move |partition| first(replica) + partition);
            groups.iter().map(|group| group.iter().flat_map(whole).collect()).collect()
        }
    })
}

struct Exchange {
    groups: Vec<Vec<usize>>,
}

impl Exchange {
    /// The core operation, on each part of `x`.
    fn flat<'a>(&self, kind: CollectiveKind, reducer: Option<ComputationId>, x: V<'a>, dims: &[usize]) -> V<'a> {
        let dimension = matches!(kind, AllGather | ReduceScatter | AllToAll).then_some(0);
        let op = Collective { kind, scope: Scope::Ranks, groups: self.groups.clone(), dimension, reducer };
        let part = |part: V<'a>| {
            let shape = ArrayShape::new(part.element(), [dims.iter().product()]);
            x.graph.push(Op::Collective(Box::new(op.clone())), shape, &[part.reshape(&[x.count()])]).reshape(dims)
        };
        match Vec::from_iter(x.parts().into_iter().map(part)) {
            parts if parts[0].element() == x.element() => parts[0],
            parts => x.graph.assemble(x.element(), &parts),
        }
    }

    fn size(&self) -> Option<usize> {
        self.groups.first().map(Vec::len).filter(|&size| self.groups.iter().all(|group| group.len() == size))
    }

    /// Chunk by chunk. DMA has only sums, maxima and minima, so any other reducer is applied here to what all send.
    fn reduce<'a>(&self, kind: CollectiveKind, combiner: Combiner, x: V<'a>, dims: &[usize]) -> Result<V<'a>> {
        let native = match (combiner, x.element()) {
            (_, Pred) => combiner.core(x),
            (_, element) if element.bytes() > 4 || element.fp8().is_some() => None,
            (Combiner::Binary(op @ (BinaryOp::Add | BinaryOp::Maximum | BinaryOp::Minimum)), element) => {
                Some(x.graph.context.reducer(Some(op), element))
            }
            _ => None,
        };
        if native.is_some() {
            return Ok(self.flat(kind, native, x, dims));
        }
        let unknown = || Error::unsupported("this reduction needs `replica_groups` that are listed and of one size");
        let (size, mover) = (self.size().ok_or_else(unknown)?, if kind == AllReduce { AllGather } else { AllToAll });
        let all = self.flat(mover, None, x, &[size, dims.iter().product()]);
        let terms = (0..size).map(|n| all.slice(0, n..n + 1).reshape(dims));
        Ok(terms.reduce(|total, term| combiner.apply(&[total], &[term])[0]).expect("a group has a member"))
    }
}

/// Cuts a dimension into `count` chunks, and makes the chunk the outermost dimension.
fn split(x: V, dim: usize, count: usize) -> V {
    let (before, after) = (x.dims()[..dim].iter().product(), x.dims()[dim..].iter().product::<usize>());
    x.reshape(&[before, count, after / count]).transpose(&[1, 0, 2])
}

/// The reverse of [`split`].
fn joined<'a>(chunks: V<'a>, dim: usize, count: usize, dims: &[usize]) -> V<'a> {
    let before: usize = dims[..dim].iter().product();
    chunks.reshape(&[count, before, chunks.count() / count / before]).transpose(&[1, 0, 2]).reshape(dims)
}

pub fn collective<'a>(collective: &Collective, x: &[V<'a>], shapes: &[ArrayShape]) -> Result<Vec<V<'a>>> {
    let Some(graph) = x.first().map(|x| x.graph) else { return Ok(Vec::new()) };
    let (source, kind) = (graph.context.source, collective.kind);
    let mut exchange = Exchange { groups: ranks(collective, source.grid)? };
    let sized = |exchange: &mut Exchange, size: usize| {
        if exchange.groups.is_empty() && size <= limits::REPLICAS {
            exchange.groups.push((0..size).collect());
        }
        let fits = exchange.size() == Some(size);
        fits.then_some(size).ok_or_else(|| Error::malformed(format!("its shapes need groups of {size} ranks each")))
    };
    if kind == AllToAll && collective.dimension.is_none() && x.iter().any(|x| x.count() > 0) {
        let (size, count) = (sized(&mut exchange, x.len())?, x[0].count());
        if x.iter().any(|other| other.shape() != x[0].shape()) {
            return Err(Error::malformed("its operands must have one shape"));
        }
        let sent = graph.concatenate(&Vec::from_iter(x.iter().map(|x| x.reshape(&[1, count]))), 0);
        let received = exchange.flat(kind, None, sent, sent.dims());
        return Ok((0..size).map(|n| received.slice(0, n..n + 1).reshape(x[0].dims())).collect());
    }
    let combiner = || Combiner::of(source, collective.reducer.expect("verified"));
    let one = |(&x, shape): (&V<'a>, &ArrayShape)| {
        let (dim, dims) = (collective.dimension.unwrap_or(0), &shape.dims[..]);
        Ok(match kind {
            _ if shape.count() == 0 => graph.splat(shape, 0),
            CollectivePermute if exchange.groups.is_empty() => graph.splat(shape, 0),
            CollectivePermute => exchange.flat(kind, None, x, dims),
            AllReduce => exchange.reduce(kind, combiner(), x, dims)?,
            AllGather => {
                let size = sized(&mut exchange, shape.count() / x.count())?;
                joined(exchange.flat(kind, None, x, &[shape.count()]), dim, size, dims)
            }
            ReduceScatter => {
                let size = sized(&mut exchange, x.count() / shape.count())?;
                exchange.reduce(kind, combiner(), split(x, dim, size), dims)?
            }
            AllToAll => {
                // The finest cut suits any number of ranks that divides the dimension.
                let size = exchange.size().unwrap_or(dims[dim]);
                if let Some(size) = exchange.groups.iter().map(Vec::len).find(|&size| !dims[dim].is_multiple_of(size)) {
                    return Err(Error::malformed(format!("{} does not split evenly among {size} ranks", dims[dim])));
                }
                joined(exchange.flat(kind, None, split(x, dim, size), &[x.count()]), dim, size, dims)
            }
        })
    };
    x.iter().zip(shapes).map(one).collect()
}
