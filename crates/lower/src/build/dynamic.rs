//! Slices and updates at run-time places, as [windows](crate::nest::Opening).
//!
//! A slice is a view like any other, of a window on its operand's buffer, so its users read it
//! where it lies. An update is a copy into a window, which then fuses with what computes it.

use num_integer::gcd;
use opentrn_hlo::ElementType::S32;
use opentrn_hlo::{
    ArrayShape, BinaryOp, Computation, Error, Instruction, InstructionId, Op, Result,
};

use super::array::{Array, Source};
use super::{Builder, Leaves};
use crate::nest::{Access, Home, NestBufferId, NodeOp, Opening, Place, ProgramStep};

/// A sum of `s32` scalars, each times a constant.
pub(super) type Terms = Vec<(Array, i64)>;

/// Where a window starts in the buffer under it, in bytes.
#[derive(Clone)]
pub(super) struct Displacement {
    buffer: NestBufferId,
    offset: i64,
    terms: Terms,
}

/// The outermost loop, while its body is built, if its rounds are calls.
pub(super) struct Calls {
    pub counter: Array,
    pub rounds: u32,
    /// The loop writes none of the buffers before this one.
    pub first_own: NestBufferId,
}

/// A start in one dimension: a constant, plus a scalar times another.
pub(super) struct Start {
    plus: i64,
    term: Option<(Array, i64)>,
}

/// The starts of a dynamic slice or update, in the form that legalisation gives them.
pub(super) fn starts(
    computation: &Computation,
    instruction: &Instruction,
    values: &[Leaves],
) -> Vec<Start> {
    let is_update = instruction.op == Op::DynamicUpdateSlice;
    let whole = computation[instruction.operands[0]].array();
    let part = match is_update {
        true => computation[instruction.operands[1]].array(),
        false => instruction.array(),
    };
    let constant = |id: InstructionId| match values[id.index()][0].source {
        Source::Splat(bits) => Some(i64::from(bits as i32)),
        _ => None,
    };
    let peeled = |id: InstructionId, op| {
        let instruction = Some(&computation[id]).filter(|it| it.op == Op::Binary(op))?;
        Some((instruction.operands[0], constant(instruction.operands[1])?))
    };
    let start = |(dim, &id): (usize, &InstructionId)| {
        if let Some(plus) = constant(id) {
            return Start { plus, term: None };
        }
        // The window must lie in its buffer even where the index is 0.
        let last = (whole.dims[dim] - part.dims[dim]) as i64;
        let sum = peeled(id, BinaryOp::Add).filter(|(_, plus)| (0..=last).contains(plus));
        let (id, plus) = sum.unwrap_or((id, 0));
        let (id, times) = peeled(id, BinaryOp::Multiply).unwrap_or((id, 1));
        let term = Some((values[id.index()][0].clone(), times));
        Start { plus, term }
    };
    let starts = &instruction.operands[1 + usize::from(is_update)..];
    starts.iter().enumerate().map(start).collect()
}

/// The part of `x` at the constants of the starts, and the elements that the rest adds. The
/// dimensions that are cut have at most one factor.
fn cut(x: &Array, starts: &[Start], sizes: &[usize]) -> (Array, Terms) {
    let mut part = x.clone();
    let mut terms = Terms::new();
    for (dim, (start, whole)) in starts.iter().zip(x.sizes()).enumerate() {
        if sizes[dim] < whole {
            part = part.part(dim, start.plus as usize, sizes[dim], 1);
            let term = start.term.clone().filter(|_| x.stride(dim) != 0);
            terms.extend(term.map(|(index, times)| (index, times * x.stride(dim))));
        }
    }
    (part, terms)
}

impl Builder<'_> {
    pub(super) fn dynamic_slice(
        &mut self,
        x: &Array,
        starts: &[Start],
        shape: &ArrayShape,
    ) -> Result<Array> {
        let is_split = |dim: usize| x.dims[dim].len() > 1 && shape.dims[dim] < x.sizes()[dim];
        let x = match (0..starts.len()).any(is_split) {
            true => self.unsplit(x),
            false => x.clone(),
        };
        let (part, terms) = cut(&x, starts, &shape.dims);
        match part.source {
            Source::Buffer(buffer) if !terms.is_empty() => {
                let (part, opening) = self.window(buffer, part, terms, false)?;
                self.program.steps.push(ProgramStep::Open(opening.into()));
                Ok(part)
            }
            Source::Iota if !terms.is_empty() => {
                let shift = self.sum(&terms, 1);
                let shift = self.convert(&shift, shape.element);
                Ok(self.elementwise(NodeOp::Binary(BinaryOp::Add), shape, &[&part, &shift]))
            }
            _ => Ok(part),
        }
    }

    pub(super) fn dynamic_update(
        &mut self,
        x: &Array,
        update: &Array,
        starts: &[Start],
    ) -> Result<Array> {
        let result = self.pack(x, &x.order());
        let (part, terms) = cut(&result, starts, &update.sizes());
        match part.source {
            Source::Buffer(buffer) if !terms.is_empty() => {
                let (part, opening) = self.window(buffer, part, terms, true)?;
                let opening = Box::new(opening);
                self.program.steps.push(ProgramStep::Open(opening.clone()));
                self.copy(&part, update);
                self.program.steps.push(ProgramStep::Close(opening));
            }
            _ => self.copy(&part, update),
        }
        Ok(result)
    }

    pub(super) fn is_window(&self, x: &Array) -> bool {
        matches!(x.source, Source::Buffer(buffer) if self.windows.contains_key(&buffer))
    }

    /// A flat table that lies in a window, as the buffer under that, and the starts in that buffer.
    pub(super) fn under_window(&mut self, table: &Array, starts: &Array) -> Option<[Array; 2]> {
        let Source::Buffer(window) = table.source else {
            return None;
        };
        let under = self.windows.get(&window)?.clone();
        let width = table.element.bytes() as i64;
        let steps = under.terms.iter().map(|(_, step)| *step);
        let is_aligned = steps.chain([under.offset]).all(|bytes| bytes % width == 0);
        let elements = self.program.buffers[under.buffer].bytes as i64 / width;
        (is_aligned && starts.element == S32 && elements <= i32::MAX.into()).then_some(())?;
        let shift = self.sum(&under.terms, width);
        let shape = ArrayShape::new(S32, starts.sizes());
        let first = Array::splat(S32, (under.offset / width + table.offset) as u32, &[]);
        let add = NodeOp::Binary(BinaryOp::Add);
        let shift = self.elementwise(add.clone(), &ArrayShape::scalar(S32), &[&shift, &first]);
        Some([
            Array::packed(under.buffer, table.element, &[elements as usize], &[0]),
            self.elementwise(add, &shape, &[starts, &shift]),
        ])
    }

    /// A window for the elements of `part`, so many elements further on, and the part within it.
    fn window(
        &mut self,
        buffer: NestBufferId,
        part: Array,
        terms: Terms,
        is_written: bool,
    ) -> Result<(Array, Opening)> {
        let width = part.element.bytes() as i64;
        let reaches = || {
            let factors = part.dims.iter().flatten();
            factors.map(|factor| (factor.size as i64 - 1) * factor.stride)
        };
        let before: i64 = reaches().map(|reach| -reach.min(0)).sum();
        let extent = 1 + reaches().map(i64::abs).sum::<i64>();
        let outer = self.windows.get(&buffer).cloned();
        let mut place = outer.unwrap_or(Displacement {
            buffer,
            offset: 0,
            terms: Terms::new(),
        });
        place.offset += (part.offset - before) * width;
        let in_bytes = terms.into_iter().map(|(index, step)| (index, step * width));
        place.terms.extend(in_bytes);

        let window = self.buffer(Home::Window, (extent * width) as usize);
        let by_round = self.by_round(&place).filter(|_| !is_written);
        let opening = match by_round {
            Some(starts) => Opening::new(window, Place::ByRound(starts), false),
            None => Opening::new(window, self.displaced(&place)?, is_written),
        };
        self.windows.insert(window, place);
        let part = Array {
            source: Source::Buffer(window),
            offset: before,
            ..part
        };
        Ok((part, opening))
    }

    /// The place in each round, if it follows from the number of the call. The transfers then have
    /// their descriptors in the NEFF, like any others.
    fn by_round(&self, place: &Displacement) -> Option<Vec<Access>> {
        let calls = self.calls.as_ref()?;
        let step = |(index, step): &(Array, i64)| (*index == calls.counter).then_some(*step);
        let step: i64 = place.terms.iter().map(step).sum::<Option<_>>()?;
        let start = |round| Access::byte(place.buffer, place.offset + i64::from(round) * step);
        (place.buffer < calls.first_own).then(|| (0..calls.rounds).map(start).collect())
    }

    fn displaced(&mut self, place: &Displacement) -> Result<Place> {
        let mut step = place.terms.iter().fold(0, |all, (_, own)| gcd(all, *own));
        if step > u32::MAX.into() {
            step = gcd(step, 1 << 31);
        }
        let bytes = self.program.buffers[place.buffer].bytes as i64;
        let is_as_given = matches!(place.terms[..], [(_, own)] if own.abs() == step);
        if !is_as_given && bytes / step > i32::MAX.into() {
            return Err(Error::unsupported(
                "a slice that can start at more than 2^31 places: slice one dimension at a time",
            ));
        }
        let terms = place.terms.iter();
        let terms: Terms = terms.map(|(x, own)| (x.clone(), own / step)).collect();
        if !self.indices.contains_key(&terms) {
            // A buffer of its own, since a loop's variable may change while the window is open.
            let sum = self.sum(&terms, 1);
            let own = self.pack_row_major(&sum);
            let index = self.strided(&own);
            self.indices.insert(terms.clone(), index);
        }
        Ok(Place::Displaced {
            start: Access::byte(place.buffer, place.offset),
            index: self.indices[&terms].clone(),
            step: step as u32,
        })
    }

    /// In multiples of `unit`, which divides each term's constant.
    fn sum(&mut self, terms: &Terms, unit: i64) -> Array {
        let shape = ArrayShape::scalar(S32);
        let mut sum = None;
        for (index, step) in terms {
            let mut term = index.clone();
            if *step != unit {
                let times = Array::splat(S32, (step / unit) as u32, &[]);
                let multiply = NodeOp::Binary(BinaryOp::Multiply);
                term = self.elementwise(multiply, &shape, &[index, &times]);
            }
            sum = Some(match sum {
                Some(sum) => {
                    self.elementwise(NodeOp::Binary(BinaryOp::Add), &shape, &[&sum, &term])
                }
                None => term,
            });
        }
        sum.unwrap_or(Array::splat(S32, 0, &[]))
    }
}
