//! Replica groups, which XLA has written as lists, as a transposed count, and as axes of a mesh.

use std::mem::take;

use super::messages::{InstructionProto, IotaGroups, MeshGroups};
use super::value::sizes;
use crate::eval::layout;
use crate::*;

/// For a permute, the pairs.
pub fn groups(p: &mut InstructionProto) -> Result<Vec<Vec<usize>>> {
    if let Some(mesh) = p.mesh_groups.take() {
        return mesh_groups(*mesh);
    }
    let list = p.device_list.take().unwrap_or_default();
    if let Some(iota) = p.iota_groups.take().map(|iota| *iota).or(list.iota) {
        return iota_groups(iota);
    }
    let listed = take(&mut p.replica_groups)
        .into_iter()
        .chain(list.groups)
        .map(|group| sizes(group.ids));
    Ok(listed
        .chain(
            p.source_target_pairs
                .iter()
                .map(|pair| sizes(vec![pair.source, pair.target])),
        )
        .collect())
}

fn uncovered() -> Error {
    Error::malformed("the replica groups do not cover their replicas")
}

fn count_of(dims: &[usize]) -> Result<usize> {
    match dims
        .iter()
        .fold(1usize, |count, &size| count.saturating_mul(size))
    {
        0 => Err(uncovered()),
        count if count <= limits::REPLICAS && dims.len() <= limits::RANK => Ok(count),
        _ => Err(Error::unsupported(format!(
            "more than {} replicas",
            limits::REPLICAS
        ))),
    }
}

fn transposed(ids: impl IntoIterator<Item = u64>, dims: Vec<usize>, order: &[usize]) -> Vec<u64> {
    layout::transpose(
        &Literal::from_bits(ArrayShape::new(ElementType::U64, dims), ids),
        order,
    )
    .as_slice()
    .to_vec()
}

/// The numbers from 0, reshaped and transposed.
fn counted(reshape: Vec<u64>, transpose: Vec<u64>) -> Result<Vec<u64>> {
    let dims = sizes(reshape);
    count_of(&dims)?;
    let order = if transpose.is_empty() {
        (0..dims.len()).collect()
    } else {
        sizes(transpose)
    };
    let permutes = order.len() == dims.len() && other_dims(dims.len(), &[&order]).is_empty();
    if permutes {
        Ok(transposed(0.., dims, &order))
    } else {
        Err(uncovered())
    }
}

fn chunks(ids: &[u64], size: usize) -> Vec<Vec<usize>> {
    ids.chunks(size)
        .map(|group| sizes(group.to_vec()))
        .collect()
}

fn iota_groups(iota: IotaGroups) -> Result<Vec<Vec<usize>>> {
    let ids = counted(iota.reshape, iota.transpose)?;
    let covers = iota.count.saturating_mul(iota.size) == ids.len() as u64;
    if covers {
        Ok(chunks(&ids, iota.size as usize))
    } else {
        Err(uncovered())
    }
}

/// A group's devices differ only along the named axes, of which the first varies slowest.
fn mesh_groups(MeshGroups { mesh, axes }: MeshGroups) -> Result<Vec<Vec<usize>>> {
    let axis_sizes = sizes(mesh.axes.iter().map(|axis| axis.size).collect());
    let count = count_of(&axis_sizes)?;
    let ids = match mesh.iota {
        Some(iota) => counted(iota.reshape, iota.transpose)?,
        None if mesh.device_ids.is_empty() => (0..count as u64).collect(),
        None => mesh.device_ids,
    };
    if ids.len() != count {
        return Err(Error::malformed(format!(
            "a mesh of {count} devices lists {}",
            ids.len()
        )));
    }

    // With the mesh as one long axis, each axis or sub-axis spans from the product of the sizes
    // before it to the product that includes its own.
    let misfit =
        || Error::malformed("the axes of the replica groups overlap, or do not divide their mesh");
    let mut spans = Vec::new();
    for axis in &axes {
        let whole = *axis_sizes.get(axis.index as usize).ok_or_else(misfit)?;
        let [before, size] = axis.part.as_ref().map_or([1, whole], |part| {
            [part.before, part.size].map(|n| n as usize)
        });
        if before == 0 || size == 0 || !whole.is_multiple_of(before.saturating_mul(size)) {
            return Err(misfit());
        }
        let start = axis_sizes[..axis.index as usize].iter().product::<usize>() * before;
        spans.push(start..start * size);
    }
    let mut cuts: Vec<_> = spans
        .iter()
        .flat_map(|span| [span.start, span.end])
        .chain([1, count])
        .collect();
    cuts.sort_unstable();
    cuts.dedup();
    let dims: Vec<_> = cuts.windows(2).map(|pair| pair[1] / pair[0]).collect();
    let position = |cut: usize| cuts.partition_point(|&other| other < cut);
    let grouped: Vec<_> = spans
        .iter()
        .flat_map(|span| position(span.start)..position(span.end))
        .collect();
    let order = [&other_dims(dims.len(), &[&grouped])[..], &grouped].concat();
    if order.len() != dims.len() || dims.iter().product::<usize>() != count {
        return Err(misfit());
    }
    let size = pick(&dims, &grouped).iter().product();
    Ok(chunks(&transposed(ids, dims, &order), size))
}
