//! Which ranks an operation joins. Rank `replica * partitions + partition` runs that partition of
//! that replica.

use crate::{ArrayShape, Collective, CollectiveKind, Error, Result, Scope, limits};

impl Collective {
    /// Groups or pairs of ranks, given how many replicas and partitions there are. Where that is
    /// not known, the groups already list ranks, and no group at all means every rank, however many
    /// run.
    pub fn ranks(&self, grid: Option<[usize; 2]>) -> Result<Vec<Vec<usize>>> {
        let is_all =
            self.kind != CollectiveKind::CollectivePermute && self.groups.iter().all(Vec::is_empty);
        let Some([replicas, partitions]) = grid else {
            return self.check(limits::REPLICAS).map(|()| {
                if is_all {
                    Vec::new()
                } else {
                    self.groups.clone()
                }
            });
        };
        let count = match self.scope {
            Scope::Replicas | Scope::WholeReplicas => replicas,
            Scope::Partitions => partitions,
            Scope::Ranks => replicas * partitions,
        };
        self.check(count)?;
        let groups = if is_all {
            vec![(0..count).collect()]
        } else {
            self.groups.clone()
        };
        let copies = |count: usize, rank: &dyn Fn(usize, usize) -> usize| {
            let copy = |n| {
                groups
                    .iter()
                    .map(move |group| group.iter().map(|&id| rank(n, id)).collect())
            };
            (0..count).flat_map(copy).collect()
        };
        let first = |replica: usize| replica * partitions;
        Ok(match self.scope {
            Scope::Ranks => groups,
            Scope::Replicas => copies(partitions, &|partition, replica| first(replica) + partition),
            Scope::Partitions => copies(replicas, &|replica, partition| first(replica) + partition),
            Scope::WholeReplicas => {
                let whole = |&replica: &usize| {
                    (0..partitions).map(move |partition| first(replica) + partition)
                };
                groups
                    .iter()
                    .map(|group| group.iter().flat_map(whole).collect())
                    .collect()
            }
        })
    }

    /// No number may lie outside the grid, or occur twice: in a permute, as a target.
    fn check(&self, count: usize) -> Result<()> {
        let groups = &self.groups;
        let is_permute = self.kind == CollectiveKind::CollectivePermute;
        let is_odd = |group: &Vec<_>| {
            if is_permute {
                group.len() != 2
            } else {
                group.is_empty() && groups.len() > 1
            }
        };
        if groups.iter().any(is_odd) {
            return Err(Error::malformed(
                "a group is empty, or a pair is not of two numbers",
            ));
        }
        if let Some(id) = groups.iter().flatten().find(|&&id| id >= count) {
            return Err(Error::malformed(format!(
                "its groups name {id}, but the numbers end at {}",
                count - 1
            )));
        }
        let mut seen = vec![false; count];
        let mut ids = groups
            .iter()
            .flat_map(|group| &group[usize::from(is_permute)..]);
        match ids.find(|&&id| std::mem::replace(&mut seen[id], true)) {
            Some(id) => Err(Error::malformed(format!("its groups name {id} twice"))),
            None => Ok(()),
        }
    }

    /// How many of the operand's arrays are exchanged. Where a last scalar cannot be, it is
    /// torch-xla's stand-in for a token, and comes out as it went in. In an all-reduce nothing
    /// tells that from data, so it is reduced too.
    pub fn data_count(&self, arrays: &[&ArrayShape]) -> usize {
        let [data @ .., last] = arrays else { return 0 };
        let is_one_for_each_rank =
            self.kind == CollectiveKind::AllToAll && self.dimension.is_none();
        let can_be_data = match data.first() {
            None => true,
            Some(first) if is_one_for_each_rank => {
                first == last
                    && self
                        .groups
                        .first()
                        .is_none_or(|group| group.len() != data.len())
            }
            Some(_) => self.dimension.is_none(),
        };
        if last.rank() == 0 && !can_be_data {
            data.len()
        } else {
            arrays.len()
        }
    }
}

/// The (source, target) pairs by which the first rank of each group reaches the whole group.
pub fn broadcast_pairs(groups: &[Vec<usize>]) -> Vec<Vec<usize>> {
    groups
        .iter()
        .flat_map(|group| group.iter().map(|&rank| vec![group[0], rank]))
        .collect()
}
