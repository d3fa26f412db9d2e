//! Where the parts of tuples lie among their arrays.

use std::marker::PhantomData;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::Shape;

/// Counts each tuple once, because a model's arguments or a loop's state can have thousands of
/// parts.
#[derive(Default)]
pub struct LeafRanges<'a> {
    /// By the address of the tuple, which is borrowed for as long as this lives.
    starts: FxHashMap<*const Shape, Vec<usize>>,
    shapes: PhantomData<&'a Shape>,
}

impl<'a> LeafRanges<'a> {
    /// The positions in [`Shape::leaves`] of the part that a path of tuple indices leads to.
    pub fn of(&mut self, shape: &'a Shape, path: &[usize]) -> Option<Range<usize>> {
        let Some((&index, rest)) = path.split_first() else {
            return Some(0..shape.leaf_count());
        };
        let Shape::Tuple(parts) = shape else {
            return None;
        };
        let within = self.of(parts.get(index)?, rest)?;
        let starts = self.starts.entry(shape).or_insert_with(|| {
            let start = |count: &mut usize, part: &Shape| {
                Some(std::mem::replace(count, *count + part.leaf_count()))
            };
            parts.iter().scan(0, start).collect()
        });
        Some(starts[index] + within.start..starts[index] + within.end)
    }
}
