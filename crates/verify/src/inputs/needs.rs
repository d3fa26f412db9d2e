//! What a graph needs of each input, to give results that mean something.
//!
//! An operation such as `log` or `gather` needs its operand to lie in some span. That need goes
//! back through the operations whose result it can be sure of, and is dropped at any other, such as
//! `exp` or `dot`. Where two needs cannot both be met, the one found first stands. Nothing here is
//! a proof: the comparison says if it showed nothing.

use index_vec::{IndexVec, index_vec};
use opentrn_hlo::{BinaryOp, Direction, IndexDims, KnownCall, Module, Op, UnaryOp};

use crate::flow::{Flow, FlowNodeId, FlowStep, Span};

const POSITIVE: Span = Span::new(0.0, f64::INFINITY);
/// With smaller variances, the 74 batch norms of YOLOX magnify rounding until it hides a fault.
const VARIANCE: Span = Span::new(0.5, f64::INFINITY);
const UNIT: Span = Span::new(0.0, 1.0);
/// What is multiplied by a constant of this size is taken for a mask. BERT's is -10,000.
const MASKING_FACTOR: f64 = 1e4;
/// How deep a product of products is searched for squares. Adam's `(g * c) * g` takes two.
const FACTOR_DEPTH: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Need {
    /// Where its elements must lie.
    pub span: Option<Span>,
    /// For an operand of a product, the magnitude that keeps the sums near 1.
    pub scale: Option<f64>,
    /// Whether it is a matrix to factorize or solve with, whose diagonal must outweigh the rest.
    pub is_inverted: bool,
}

struct Analysis<'a> {
    flow: &'a Flow<'a>,
    /// For each input, its number of elements.
    counts: IndexVec<FlowNodeId, usize>,
    needs: IndexVec<FlowNodeId, Need>,
}

/// One for each of the module's inputs.
pub fn of(module: &Module) -> Vec<Need> {
    let flow = &Flow::of(module);
    let counts = module
        .inputs()
        .iter()
        .map(|port| port.shape.count())
        .collect();
    let mut analysis = Analysis {
        flow,
        counts,
        needs: index_vec![Need::default(); flow.nodes.len()],
    };
    for (id, node) in flow.nodes.iter_enumerated().rev() {
        if let Some(step) = node.step.as_ref().filter(|_| !node.is_constant) {
            analysis.add_own(step);
            analysis.pass_back(step, analysis.needs[id]);
        }
    }
    analysis.needs.truncate(analysis.counts.len());
    analysis.needs.raw
}

/// Up to `last`.
fn index(last: usize) -> Span {
    Span::new(0.0, last as f64)
}

impl Analysis<'_> {
    fn known(&self, id: FlowNodeId) -> Option<Span> {
        self.flow.nodes[id].known
    }

    fn is_input(&self, id: FlowNodeId) -> bool {
        id < self.counts.len()
    }

    fn require(&mut self, id: FlowNodeId, span: Span) {
        let earlier = self.needs[id].span.unwrap_or(span);
        let both = Span::new(
            earlier.least.max(span.least),
            earlier.greatest.min(span.greatest),
        );
        if both.least <= both.greatest {
            self.needs[id].span = Some(both);
        }
    }

    /// What the operation itself needs.
    fn add_own(&mut self, step: &FlowStep) {
        let operands = &step.operands[..];
        match &step.instruction.op {
            Op::Unary(op) => domain(*op)
                .into_iter()
                .for_each(|span| self.require(operands[0], span)),
            Op::Binary(op) => self.add_binary(step, *op),
            Op::Compare { direction, .. } if step.shape(0).element.is_integer() => {
                self.add_position(operands[0], *direction, operands[1]);
                self.add_position(operands[1], direction.mirrored(), operands[0]);
            }
            Op::Gather(gather) => self.add_indices(step, 1, &gather.dims, &gather.slice_sizes),
            Op::Scatter(scatter) => {
                let indices = operands.len() / 2;
                let mut window = vec![1; step.shape(0).rank()];
                for (dim, &spanned) in scatter
                    .dims
                    .spanned_dims(window.len())
                    .into_iter()
                    .zip(&scatter.dims.window_dims)
                {
                    window[dim] = step.shape(indices + 1).dims[spanned];
                }
                self.add_indices(step, indices, &scatter.dims, &window);
            }
            Op::DynamicSlice => self.add_starts(step, 1, &step.instruction.array().dims),
            Op::DynamicUpdateSlice => self.add_starts(step, 2, &step.shape(1).dims),
            Op::Conditional { branches } => self.require(operands[0], index(branches.len() - 1)),
            Op::Dot(dims) => {
                let terms: usize = dims
                    .lhs_contracting
                    .iter()
                    .map(|&dim| step.shape(0).dims[dim])
                    .product();
                // Of two float inputs, the second is taken for the weight.
                let are_both_stored = operands.iter().all(|&id| self.flow.nodes[id].is_stored);
                let weights = &operands[usize::from(are_both_stored)..];
                weights
                    .iter()
                    .for_each(|&id| self.scale(id, (terms.max(1) as f64).powf(-0.5)));
            }
            Op::Convolution(convolution) => {
                let kernel = step.shape(1);
                let terms = kernel.count() / kernel.dims[convolution.kernel_output_feature].max(1);
                self.scale(operands[1], (terms.max(1) as f64).powf(-0.5));
            }
            Op::BatchNormInference(_) => self.require(operands[4], VARIANCE),
            Op::BatchNormGrad(_) => self.require(operands[3], VARIANCE),
            Op::Cholesky { .. } | Op::TriangularSolve(_) => {
                self.needs[operands[0]].is_inverted = true
            }
            _ if matches!(step.known_call(), Some(KnownCall::RmsNorm { .. })) => {
                self.require(operands[2], POSITIVE)
            }
            _ => {}
        }
    }

    /// Steps are visited last to first, so a weight is scaled for the forward pass and not for the
    /// backward one.
    fn scale(&mut self, id: FlowNodeId, scale: f64) {
        if self.flow.nodes[id].is_stored || self.is_input(id) {
            self.needs[id].scale = Some(scale);
        }
    }

    fn add_binary(&mut self, step: &FlowStep, op: BinaryOp) {
        let &[left, right] = &step.operands[..] else {
            return;
        };
        let element = step.shape(0).element;
        match op {
            // A float input is never near zero, but a sum of signed values may be.
            BinaryOp::Divide | BinaryOp::Remainder
                if element.is_integer() || !self.is_input(right) =>
            {
                self.require(right, POSITIVE)
            }
            BinaryOp::Power if element.is_integer() => self.require(right, index(3)),
            BinaryOp::Power => match self.known(right).and_then(Span::only_value) {
                Some(exponent) if exponent.fract() == 0.0 => {}
                // torch-xla makes a parameter of the 2 in `x ** 2`.
                None if self.counts.get(right) == Some(&1) => {
                    self.require(right, Span::new(2.0, 2.0))
                }
                _ => self.require(left, POSITIVE),
            },
            BinaryOp::ShiftLeft | BinaryOp::ShiftRightArithmetic | BinaryOp::ShiftRightLogical => {
                self.require(right, index(element.bits() as usize - 1))
            }
            BinaryOp::Multiply if element.is_float() => {
                for (mask, factor) in [(left, right), (right, left)] {
                    if self
                        .known(factor)
                        .is_some_and(|factor| factor.greatest <= -MASKING_FACTOR)
                    {
                        self.require(mask, UNIT);
                    }
                }
            }
            _ => {}
        }
    }

    /// An integer that is compared with an iota is a label, or where a mask starts or ends. A start
    /// is kept low, so that the mask is not empty.
    fn add_position(&mut self, position: FlowNodeId, direction: Direction, iota: FlowNodeId) {
        let Some(mut span) = self.known(iota).filter(|span| span.only_value().is_none()) else {
            return;
        };
        if matches!(direction, Direction::Le | Direction::Lt) {
            span.greatest = span.least + ((span.greatest - span.least) / 4.0).ceil();
        }
        self.require(position, span);
    }

    fn add_starts(&mut self, step: &FlowStep, first: usize, window: &[usize]) {
        for ((&start, size), window) in step.operands[first..]
            .iter()
            .zip(&step.shape(0).dims)
            .zip(window)
        {
            self.require(start, index(size.saturating_sub(*window)));
        }
    }

    fn add_indices(&mut self, step: &FlowStep, operand: usize, dims: &IndexDims, window: &[usize]) {
        let indices = step.operands[operand];
        let lasts = dims
            .index_map
            .iter()
            .map(|&dim| step.shape(0).dims[dim].saturating_sub(window[dim]));
        let lasts = Vec::from_iter(lasts);
        let flow = self.flow;
        // Where the index vectors are put together from parts, each part has a range of its own.
        match flow.nodes[indices]
            .step
            .as_ref()
            .map(|step| (&step.instruction.op, &step.operands[..]))
        {
            Some((Op::Concatenate { .. }, parts)) if parts.len() == lasts.len() => parts
                .iter()
                .zip(lasts)
                .for_each(|(&part, last)| self.require(part, index(last))),
            Some((Op::Pad(edges), &[part, _])) if edges.len() == dims.index_vector_dim + 1 => {
                let edge = edges[dims.index_vector_dim];
                let kept = lasts
                    .iter()
                    .take(lasts.len().saturating_sub(edge.high.max(0) as usize));
                kept.skip(edge.low.max(0) as usize)
                    .min()
                    .into_iter()
                    .for_each(|&last| self.require(part, index(last)));
            }
            _ => lasts
                .iter()
                .min()
                .into_iter()
                .for_each(|&last| self.require(indices, index(last))),
        }
    }

    /// What the operands need for the result to meet `need`.
    fn pass_back(&mut self, step: &FlowStep, need: Need) {
        for &source in step.picked_from() {
            need.scale
                .into_iter()
                .for_each(|scale| self.scale(source, scale));
            need.span
                .into_iter()
                .for_each(|span| self.require(source, span));
        }
        if need.is_inverted {
            step.operands
                .iter()
                .for_each(|&operand| self.needs[operand].is_inverted = true);
        }
        let Some(span) = need.span else { return };
        match (&step.instruction.op, &step.operands[..]) {
            (Op::Unary(UnaryOp::Negate), &[x]) => self.require(x, span.negated()),
            (Op::Unary(UnaryOp::Floor | UnaryOp::Cbrt), &[x]) | (Op::Clamp, &[_, x, _]) => {
                self.require(x, span)
            }
            (Op::Reduce { .. } | Op::ReduceWindow { .. }, &[x, _])
                if span.greatest.is_infinite() =>
            {
                self.require(x, span)
            }
            (Op::Binary(op), &[left, right]) => self.pass_binary(*op, left, right, span),
            _ => {}
        }
    }

    fn pass_binary(&mut self, op: BinaryOp, left: FlowNodeId, right: FlowNodeId, span: Span) {
        // Of an operation that commutes, a known operand is put on the right.
        let (left, right) = if op.commutes() && self.known(left).is_some() {
            (right, left)
        } else {
            (left, right)
        };
        // What must be added to `known`. It stays above the span's own start, so that an index is
        // not made negative.
        let rest = |known: Span| {
            Span::new(
                span.least - known.least.min(0.0),
                span.greatest - known.greatest,
            )
        };
        let factor = self
            .known(right)
            .and_then(Span::only_value)
            .filter(|factor| factor.is_normal());
        match (op, self.known(left), self.known(right), factor) {
            (BinaryOp::Add, _, Some(known), _) => self.require(left, rest(known)),
            (BinaryOp::Add, ..) => [left, right]
                .into_iter()
                .for_each(|term| self.require(term, span.times(0.5))),
            (BinaryOp::Subtract, _, Some(known), _) => self.require(left, rest(known.negated())),
            (BinaryOp::Subtract, Some(known), ..) => {
                let floor = if known.least > span.least {
                    0.0
                } else {
                    f64::NEG_INFINITY
                };
                self.require(
                    right,
                    Span::new(
                        floor.max(known.greatest - span.greatest),
                        known.least - span.least,
                    ),
                );
            }
            (BinaryOp::Multiply, .., Some(factor)) => self.require(left, span.times(1.0 / factor)),
            (BinaryOp::Divide, .., Some(divisor)) => self.require(left, span.times(divisor)),
            (BinaryOp::Multiply | BinaryOp::Divide, ..) if span.least >= 0.0 => {
                let mut factors = Vec::new();
                [left, right]
                    .into_iter()
                    .for_each(|operand| self.add_factors(operand, FACTOR_DEPTH, &mut factors));
                factors
                    .into_iter()
                    .for_each(|factor| self.require(factor, Span::new(0.0, span.greatest)));
            }
            (BinaryOp::Maximum, _, Some(known), _)
                if known.least >= span.least && span.greatest.is_infinite() => {}
            (BinaryOp::Maximum | BinaryOp::Minimum, ..) => [left, right]
                .into_iter()
                .for_each(|x| self.require(x, span)),
            _ => {}
        }
    }

    /// Keeps in `factors` those that occur an odd number of times, which decide the sign.
    fn add_factors(&self, id: FlowNodeId, depth: usize, factors: &mut Vec<FlowNodeId>) {
        match &self.flow.nodes[id].step {
            Some(step) if depth > 0 && step.instruction.op == Op::Binary(BinaryOp::Multiply) => {
                step.operands
                    .iter()
                    .for_each(|&operand| self.add_factors(operand, depth - 1, factors))
            }
            _ if factors.contains(&id) => factors.retain(|&factor| factor != id),
            _ => factors.push(id),
        }
    }
}

/// Where a function is finite and well conditioned, if that is not everywhere.
fn domain(op: UnaryOp) -> Option<Span> {
    match op {
        UnaryOp::Log | UnaryOp::Log2 | UnaryOp::Sqrt | UnaryOp::Rsqrt => Some(POSITIVE),
        UnaryOp::Log1p => Some(Span::new(-1.0, f64::INFINITY)),
        UnaryOp::Asin | UnaryOp::Acos | UnaryOp::Atanh => Some(Span::new(-1.0, 1.0)),
        UnaryOp::Acosh => Some(Span::new(1.0, f64::INFINITY)),
        UnaryOp::Tan => Some(Span::new(-1.5, 1.5)),
        _ => None,
    }
}
