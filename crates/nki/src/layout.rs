//! Arithmetic on shapes and steps.
//!
//! The numbers come from users, so products saturate: a view that is absurdly large stays so, and is
//! refused where it is used.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::Result;

/// One dimension of a tensor, or one loop of a walk over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub count: i64,
    pub step: i64,
}

impl Axis {
    /// A single element.
    pub const UNIT: Axis = Axis::run(1);

    pub const fn new(count: i64, step: i64) -> Axis {
        Axis { count, step }
    }

    pub const fn run(count: i64) -> Axis {
        Axis::new(count, 1)
    }

    /// The step of a loop around this one that goes on where it ends.
    pub(crate) const fn extent(self) -> i64 {
        self.count.saturating_mul(self.step)
    }
}

/// Outermost first.
pub type Axes = SmallVec<[Axis; 4]>;

/// It displays as a tuple of Python's, and with `{:?}` as a list.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape(pub SmallVec<[i64; 4]>);

impl Shape {
    pub(crate) fn elements(&self) -> i64 {
        product(self.iter().copied())
    }

    /// With a size of -1 filled in, if the sizes then make `total`.
    pub(crate) fn inferred(mut self, total: i64) -> Result<Shape> {
        let is_open = |size: &i64| *size == -1;
        let known = product(self.iter().copied().filter(|size| !is_open(size)));
        if self.iter().filter(|size| is_open(size)).count() == 1 && known > 0 && total % known == 0
        {
            for size in self.0.iter_mut().filter(|size| is_open(size)) {
                *size = total / known;
            }
        }
        ensure!(
            self.iter().all(|&size| size > 0) && self.elements() == total,
            "{total} elements cannot take the shape {self}"
        );
        Ok(self)
    }
}

impl Deref for Shape {
    type Target = [i64];

    fn deref(&self) -> &[i64] {
        &self.0
    }
}

impl FromIterator<i64> for Shape {
    fn from_iter<I: IntoIterator<Item = i64>>(sizes: I) -> Shape {
        Shape(sizes.into_iter().collect())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes: Vec<_> = self.iter().map(i64::to_string).collect();
        let comma = if sizes.len() == 1 { "," } else { "" };
        write!(f, "({}{comma})", sizes.join(", "))
    }
}

pub(crate) fn product(sizes: impl IntoIterator<Item = i64>) -> i64 {
    sizes.into_iter().fold(1, i64::saturating_mul)
}

pub(crate) fn rounds(axes: &[Axis]) -> i64 {
    product(axes.iter().map(|axis| axis.count))
}

/// Row-major, with `innermost` between neighbours.
pub(crate) fn dense(shape: &[i64], innermost: i64) -> Axes {
    let mut axes: Axes = shape.iter().map(|&count| Axis::new(count, 0)).collect();
    let mut step = innermost;
    for axis in axes.iter_mut().rev() {
        axis.step = step;
        step = axis.extent();
    }
    axes
}

/// The same walk in the fewest loops.
pub(crate) fn merged(axes: impl IntoIterator<Item = Axis>) -> Axes {
    let mut loops = Axes::new();
    for axis in axes.into_iter().filter(|axis| axis.count != 1) {
        match loops.last_mut() {
            Some(outer) if outer.step == axis.extent() => {
                *outer = Axis::new(outer.count.saturating_mul(axis.count), axis.step);
            }
            _ => loops.push(axis),
        }
    }
    loops
}

/// The lowest and the highest offset of a walk.
pub(crate) fn reach(axes: impl IntoIterator<Item = Axis>) -> (i64, i64) {
    axes.into_iter().fold((0, 0), |(low, high), axis| {
        let far = (axis.count - 1).saturating_mul(axis.step);
        (
            low.saturating_add(far.min(0)),
            high.saturating_add(far.max(0)),
        )
    })
}

pub(crate) fn largest_factor(count: i64, most: i64) -> i64 {
    if count <= most {
        return count;
    }
    let lows = (1..=count.isqrt().min(most)).filter(|low| count % low == 0);
    let factors = lows.flat_map(|low| [low, count / low]);
    factors.filter(|&factor| factor <= most).max().unwrap_or(1)
}

/// The same walk with no count past `most`, as far as the counts have factors up to `inner_most`.
pub(crate) fn split_long(axes: &mut Axes, most: i64, inner_most: i64) {
    for position in (0..axes.len()).rev() {
        let Axis { count, step } = axes[position];
        if count > most
            && let inner @ 2.. = largest_factor(count, inner_most)
        {
            axes[position].count = inner;
            axes.insert(
                position,
                Axis::new(count / inner, step.saturating_mul(inner)),
            );
        }
    }
}

/// A loop of two walks at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Paired {
    pub count: i64,
    pub steps: [i64; 2],
}

impl Paired {
    pub fn side(self, side: usize) -> Axis {
        Axis::new(self.count, self.steps[side])
    }
}

/// One nest that makes both of two merged walks. `None` if their counts do not divide.
pub(crate) fn matched(first: &[Axis], second: &[Axis]) -> Option<Vec<Paired>> {
    let mut sides = [first, second].map(Axes::from_slice);
    let mut nest = Vec::new();
    while let (Some(&one), Some(&other)) = (sides[0].last(), sides[1].last()) {
        let common = num_integer::gcd(one.count, other.count);
        if common == 1 {
            return None;
        }
        nest.push(Paired {
            count: common,
            steps: [one.step, other.step],
        });
        for (side, axis) in sides.iter_mut().zip([one, other]) {
            side.pop();
            if axis.count > common {
                side.push(Axis::new(
                    axis.count / common,
                    axis.step.saturating_mul(common),
                ));
            }
        }
    }
    nest.reverse();
    Some(nest)
}

/// Both offsets of each round of a nest, in order.
pub(crate) fn offsets(nest: &[Paired]) -> impl Iterator<Item = [i64; 2]> {
    (0..product(nest.iter().map(|each| each.count))).map(move |mut round| {
        let mut offsets = [0i64; 2];
        for each in nest.iter().rev() {
            for (offset, step) in offsets.iter_mut().zip(each.steps) {
                *offset = offset.saturating_add((round % each.count).saturating_mul(step));
            }
            round /= each.count;
        }
        offsets
    })
}

/// Axes of the `wanted` sizes that make the same walk, if there are any.
pub(crate) fn regrouped(axes: &[Axis], wanted: &[i64]) -> Option<Axes> {
    let mut loops = merged(axes.iter().copied());
    let mut result = Axes::new();
    let mut inner = 1;
    for &size in wanted.iter().rev() {
        if size == 1 {
            result.push(Axis::new(1, inner));
            continue;
        }
        let outer = loops
            .pop()
            .filter(|outer| outer.count.checked_rem(size) == Some(0))?;
        let axis = Axis::new(size, outer.step);
        result.push(axis);
        inner = axis.extent();
        if outer.count > size {
            loops.push(Axis::new(outer.count / size, inner));
        }
    }
    result.reverse();
    Some(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walk(axes: &[Axis]) -> Vec<i64> {
        axes.iter().fold(vec![0], |starts, axis| {
            let from = |start| (0..axis.count).map(move |n| start + n * axis.step);
            starts.into_iter().flat_map(from).collect()
        })
    }

    /// Every nest of three loops with small counts and steps.
    fn nests() -> impl Iterator<Item = Axes> {
        let axes =
            || (1..=4).flat_map(|count| [-2, 0, 1, 2, 4, 6].map(|step| Axis::new(count, step)));
        axes().flat_map(move |a| {
            axes().flat_map(move |b| axes().map(move |c| [a, b, c].into_iter().collect()))
        })
    }

    #[test]
    fn merging_splitting_and_regrouping_keep_the_walk() {
        for axes in nests() {
            let mut loops = merged(axes.iter().copied());
            assert_eq!(walk(&loops), walk(&axes));
            split_long(&mut loops, 5, 4);
            assert_eq!(walk(&loops), walk(&axes));
            let wanted = [axes[2].count, 1, axes[0].count * axes[1].count];
            if let Some(regrouped) = regrouped(&axes, &wanted) {
                assert_eq!(walk(&regrouped), walk(&axes));
            }
        }
    }

    #[test]
    fn a_matched_nest_makes_both_walks() {
        for axes in nests() {
            let first = merged(axes.iter().copied());
            let second = merged([Axis::new(axes[2].count, 100), Axis::run(rounds(&axes[..2]))]);
            if let Some(nest) = matched(&first, &second) {
                let both: (Vec<_>, Vec<_>) = offsets(&nest).map(|[a, b]| (a, b)).unzip();
                assert_eq!(both, (walk(&first), walk(&second)));
            }
        }
    }
}
