//! From the labels of a read to those of the write.

use opentrn_sim::observer::{Access, Effect, Flow, Memories};

use super::{CLEAN, Label, Labels};

pub fn highest(labels: &[Label]) -> Label {
    labels.iter().fold(CLEAN, |most, &label| most.max(label))
}

pub fn merge(into: &mut [Label], other: &[Label]) {
    into.iter_mut()
        .zip(other)
        .for_each(|(own, other)| *own = (*own).max(*other));
}

/// The highest of each of `count` equal groups.
fn groups(labels: &[Label], count: usize) -> Vec<Label> {
    labels
        .chunks(labels.len().div_ceil(count))
        .map(highest)
        .collect()
}

/// The highest at each position of any row.
fn columns(labels: &[Label], width: usize) -> Vec<Label> {
    let mut columns = vec![CLEAN; width];
    labels
        .chunks(width)
        .for_each(|row| merge(&mut columns, row));
    columns
}

/// Each label, `times` over.
fn spread(labels: &[Label], times: usize) -> Vec<Label> {
    let mut spread = Vec::with_capacity(labels.len() * times);
    labels
        .iter()
        .for_each(|&label| spread.resize(spread.len() + times, label));
    spread
}

pub fn apply(
    Labels {
        unit,
        values: mut labels,
    }: Labels,
    effect: &Effect,
    (read, flow): (&Access, &Flow),
    write: &Access,
    memories: &Memories,
) -> Labels {
    let count = write.elements();
    let width = write.elements() / write.rows;
    let read_width = (labels.len() / read.rows).max(1);
    let values = match flow {
        Flow::Bytes if effect.reads.len() == 1 && read.bytes() == write.bytes() => {
            return Labels {
                unit,
                values: labels,
            };
        }
        Flow::Bytes | Flow::Each if labels.len() == count => labels,
        Flow::Onward if labels.len() == count => {
            for row in labels.chunks_mut(width) {
                (1..width).for_each(|n| row[n] = row[n].max(row[n - 1]));
            }
            labels
        }
        Flow::Groups if labels.len().is_multiple_of(count) => groups(&labels, count),
        Flow::Row if read.rows == write.rows => spread(&groups(&labels, write.rows), width),
        Flow::Column if read_width == width => columns(&labels, width).repeat(write.rows),
        Flow::Crossed if read_width == write.rows => spread(&columns(&labels, read_width), width),
        Flow::Picked(pick) => {
            let mut taken = vec![CLEAN; pick.elements()];
            effect.picks(read, pick, memories, |to, from| {
                taken[to] = labels.get(from).copied().unwrap_or(CLEAN)
            });
            if taken.len() == count {
                taken
            } else {
                groups(&taken, count)
            }
        }
        _ => vec![highest(&labels); count],
    };
    Labels {
        unit: write.element.bytes(),
        values,
    }
}
