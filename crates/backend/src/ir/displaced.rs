//! Memory in HBM whose place only the run decides.
//!
//! [`Builder::displaced`] gives a buffer that stands for it, so a front end writes the same
//! transfers as for any other. Each becomes `dynamic_dma`s on the real buffer as it is pushed. The
//! stand-in has no bytes, so the verifier refuses any other use of it.

use opentrn_isa::rules::{MOST_COUNT, MOST_DGE_LOOPS, MOST_DGE_RUN_BYTES};

use super::*;

/// As the `limit` of a `dynamic_dma`: the index has a sign, and is known to stay in the buffer.
pub const NO_LIMIT: u32 = u32::MAX;

/// The memory from `start`, `index * step` bytes further on.
#[derive(Clone, Copy)]
pub(super) struct Displacement {
    start: Column,
    index: View,
    step: u32,
}

/// One loop of one side.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Elements(i64),
    Partitions(u32),
}

impl Step {
    fn times(self, count: u32) -> Step {
        match self {
            Step::Elements(step) => Step::Elements(step * i64::from(count)),
            Step::Partitions(step) => Step::Partitions(step * count),
        }
    }
}

/// A loop that the destination and the source walk together.
#[derive(Clone, Copy)]
struct Shared {
    count: u32,
    steps: [Step; 2],
}

impl Shared {
    /// The rounds of a loop around the first `inner` of this one's.
    fn around(self, inner: u32) -> Shared {
        Shared {
            count: self.count / inner,
            steps: self.steps.map(|step| step.times(inner)),
        }
    }

    /// Whether an instruction has room for it, with elements of these sizes.
    fn is_describable(&self, sizes: [u64; 2]) -> bool {
        let fits = |side: usize| match self.steps[side] {
            Step::Elements(step) => step.unsigned_abs() * sizes[side] < 1 << 31,
            Step::Partitions(step) => step == 1,
        };
        fits(0) && fits(1)
    }
}

/// A side's loops, outermost first, in as few as can be.
fn loops_of(side: &Region) -> Vec<(u32, Step)> {
    let dims = side.dims.iter();
    let mut loops = vec![(side.partitions.into(), Step::Partitions(1))];
    loops.extend(dims.map(|dim| (dim.count, Step::Elements(dim.step.into()))));
    loops.retain(|&(count, _)| count > 1);
    loops.dedup_by(|inner, outer| {
        let both = outer.0.checked_mul(inner.0);
        let both = both.filter(|_| outer.1 == inner.1.times(inner.0));
        both.map(|count| *outer = (count, inner.1)).is_some()
    });
    loops
}

/// The loops of both sides, innermost first, if theirs can be cut alike.
fn shared_loops(sides: &[Region; 2]) -> Option<Vec<Shared>> {
    let mut own = sides.each_ref().map(loops_of);
    let mut shared = Vec::new();
    while let [Some(dst), Some(src)] = own.each_mut().map(Vec::pop) {
        let count = num_integer::gcd(dst.0, src.0);
        (count > 1).then_some(())?;
        let steps = [dst.1, src.1];
        shared.push(Shared { count, steps });
        for (loops, (whole, step)) in own.iter_mut().zip([dst, src]) {
            loops.extend((whole > count).then(|| (whole / count, step.times(count))));
        }
    }
    Some(shared)
}

fn advanced(sides: &[Column; 2], steps: [Step; 2], rounds: u32) -> [Column; 2] {
    [0, 1].map(|side| match steps[side].times(rounds) {
        Step::Elements(step) => sides[side].advanced(step),
        Step::Partitions(step) => sides[side].rows(step, 1),
    })
}

/// Calls `emit` with transfers that DGE can describe, and that together walk `loops` from `starts`.
/// The first loop is the run.
fn describe(starts: [Column; 2], loops: &[Shared], emit: &mut impl FnMut([Region; 2])) {
    let sizes = starts.map(|start| bytes_of(start.dtype));
    let most = |place: usize| match place {
        0 => MOST_DGE_RUN_BYTES / sizes[0].max(sizes[1]) as u32,
        _ => MOST_COUNT,
    };
    let outer = 1..loops.len();
    let awkward = (outer.clone()).find(|&place| !loops[place].is_describable(sizes));
    let shortest = outer.min_by_key(|&place| loops[place].count);
    if let Some(place) = awkward.or(shortest.filter(|_| loops.len() > 1 + MOST_DGE_LOOPS)) {
        let mut rest = loops.to_vec();
        let Shared { count, steps } = rest.remove(place);
        return (0..count).for_each(|round| describe(advanced(&starts, steps, round), &rest, emit));
    }
    if let Some(place) = (0..loops.len()).find(|&place| loops[place].count > most(place)) {
        // As many whole pieces as there are, in one more loop, and then the rest.
        let long = loops[place];
        let piece = most(place);
        let mut parts = loops.to_vec();
        parts[place].count = piece;
        parts.extend(Some(long.around(piece)).filter(|pieces| pieces.count > 1));
        describe(starts, &parts, emit);
        parts.truncate(loops.len());
        parts[place].count = long.count % piece;
        if parts[place].count > 0 {
            let done = long.count - parts[place].count;
            describe(advanced(&starts, long.steps, done), &parts, emit);
        }
        return;
    }
    emit([0, 1].map(|side| {
        let mut region: Region = starts[side].with_dims(Vec::new());
        for one in loops.iter().rev() {
            match one.steps[side] {
                Step::Elements(step) => region.dims.push(Dim::new(one.count, step as i32)),
                Step::Partitions(_) => region.partitions = one.count as u8,
            }
        }
        region
    }));
}

impl Builder {
    /// A buffer for the memory from `start`, `index * step` bytes further on. `index` is one i32
    /// in SBUF, which keeps every transfer within `start`'s buffer. Only `dma` and `dma_transpose`
    /// can reach the result.
    pub fn displaced(&mut self, start: Column, index: View, step: u32) -> View {
        let stand_in = self.scratch(Dtype::U8, 0);
        let displacement = Displacement { start, index, step };
        self.displaced.insert(stand_in.buffer, displacement);
        stand_in
    }

    fn is_displaced(&self, side: &Region) -> bool {
        self.displaced.contains_key(&side.buffer)
    }

    /// Adds what does the work of `op`, and returns true, if it reaches a displaced buffer.
    pub(super) fn add_if_displaced(&mut self, engine: Option<Engine>, op: &Op) -> bool {
        let (Op::Dma { dst, src } | Op::DmaTranspose { dst, src }) = op else {
            return false;
        };
        let on_dst = self.is_displaced(dst);
        if !on_dst && !self.is_displaced(src) {
            return false;
        }
        let sides = [dst.clone(), src.clone()];
        let other = &sides[usize::from(on_dst)];
        // The other side's offset is in the instruction, in 32 bits, and is the same for each call.
        let is_plain = !self.is_displaced(other)
            && self.kernel.places(other.buffer).is_none()
            && other.span().1 <= u32::MAX.into();
        let loops = shared_loops(&sides).filter(|_| is_plain && matches!(op, Op::Dma { .. }));
        match loops {
            Some(loops) => self.add_dynamic(engine, &sides, loops, on_dst),
            None => self.add_staged(engine, op.clone(), on_dst),
        }
        true
    }

    fn add_dynamic(
        &mut self,
        engine: Option<Engine>,
        sides: &[Region; 2],
        mut loops: Vec<Shared>,
        on_dst: bool,
    ) {
        let mut starts = sides.each_ref().map(|side| side.column(0).rows(0, 1));
        let moved = &mut starts[usize::from(!on_dst)];
        let Displacement { start, index, step } = self.displaced[&moved.buffer];
        moved.buffer = start.buffer;
        moved.offset += start.offset;
        let steps = [Step::Elements(1); 2];
        if loops.first().is_none_or(|first| first.steps != steps) {
            loops.insert(0, Shared { count: 1, steps });
        }
        describe(starts, &loops, &mut |[dst, src]| {
            let op = Op::DynamicDma {
                dst,
                src,
                index,
                step,
                limit: NO_LIMIT,
                on_dst,
                skip: false,
            };
            self.add(engine, op);
        });
    }

    /// Takes the displaced side through scratch memory, whose one run matches any loops.
    fn add_staged(&mut self, engine: Option<Engine>, mut op: Op, on_dst: bool) {
        let (Op::Dma { dst, src } | Op::DmaTranspose { dst, src }) = &mut op else {
            return;
        };
        let side = if on_dst { dst } else { src };
        let mut dims = side.dims.clone();
        let mut elements = 1;
        for dim in dims.iter_mut().rev() {
            dim.step = elements as i32;
            elements *= u64::from(dim.count);
        }
        let staged = self.scratch(side.dtype, elements).with_dims(dims);
        let far = std::mem::replace(side, staged.clone());
        if on_dst {
            self.add(engine, op);
            self.dma(far, staged);
        } else {
            self.dma(staged, far);
            self.add(engine, op);
        }
    }
}
