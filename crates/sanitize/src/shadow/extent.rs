//! The bytes of an access, without their order.

use opentrn_sim::observer::Access;

/// As many as the emulator's accesses have.
const MAX_LOOPS: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loop {
    pub count: usize,
    pub step: usize,
}

/// A run repeated by loops of rising steps, merged where possible. A transposing walk over a solid
/// area is one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub start: usize,
    pub run: usize,
    loops: [Loop; MAX_LOOPS],
    depth: usize,
}

impl Extent {
    #[inline]
    pub fn new(start: usize, run: usize, loops: &[Loop]) -> Extent {
        let mut extent = Extent {
            start,
            run,
            ..Extent::default()
        };
        loops.iter().for_each(|&each| extent.push(each));
        extent
    }

    #[inline]
    pub fn of(access: &Access) -> Extent {
        let mut start = access.start();
        let mut loops = [Loop::default(); MAX_LOOPS];
        let mut depth = 0;
        for (count, step) in access.loops().filter(|&(_, step)| step != 0) {
            start = start.wrapping_add_signed(step.min(0) * (count as isize - 1));
            loops[depth] = Loop {
                count,
                step: step.unsigned_abs(),
            };
            depth += 1;
        }
        loops[..depth].sort_unstable_by_key(|each| each.step);
        Extent::new(start, access.run(), &loops[..depth])
    }

    #[inline]
    pub fn push(&mut self, next: Loop) {
        match self.loops[..self.depth].last_mut() {
            _ if next.step <= self.run => self.run += next.step * (next.count - 1),
            Some(last)
                if next.step.is_multiple_of(last.step) && next.step <= last.step * last.count =>
            {
                last.count += next.step / last.step * (next.count - 1);
            }
            _ => {
                self.loops[self.depth] = next;
                self.depth += 1;
            }
        }
    }

    pub fn loops(&self) -> &[Loop] {
        &self.loops[..self.depth]
    }

    /// Past the last byte.
    pub fn end(&self) -> usize {
        self.loops()
            .iter()
            .fold(self.start + self.run, |end, each| {
                end + each.step * (each.count - 1)
            })
    }

    /// The same bytes as an access like `model`.
    pub fn as_access(&self, model: &Access) -> Access {
        let loops = self.loops.map(|each| (each.count, each.step as isize));
        Access::new(
            model.memory,
            model.element,
            self.start,
            self.run,
            &loops[..self.depth],
        )
    }

    #[inline]
    pub fn for_each_run(&self, mut visit: impl FnMut(usize)) {
        let Some((inner, outer)) = self.loops().split_first() else {
            return visit(self.start);
        };
        let mut at = self.start;
        let mut indices = [0; MAX_LOOPS];
        'runs: loop {
            (0..inner.count).for_each(|n| visit(at + n * inner.step));
            for (index, each) in indices.iter_mut().zip(outer) {
                if *index + 1 < each.count {
                    *index += 1;
                    at += each.step;
                    continue 'runs;
                }
                at -= each.step * *index;
                *index = 0;
            }
            return;
        }
    }
}
