//! What can be told of a loop without running it: the arrays that it hands on untouched, its
//! counters, and how many rounds it has.
//!
//! An integer scalar is followed through calls, tuples and sums with constants. Sums wrap, so all
//! numbers here are bits, which only the type of a comparison gives a sign.

use opentrn_hlo::{BinaryOp, ComputationId, Direction, ElementType, LeafRanges, Module, Op};

#[derive(Clone, Copy, PartialEq)]
enum Term {
    Unknown,
    Constant(u64),
    /// A leaf of the loop's state, plus a constant.
    State(usize, u64),
    /// A comparison of such a sum with a constant.
    Test {
        direction: Direction,
        element: ElementType,
        sum: (usize, u64),
        bound: u64,
    },
}

/// The leaves of a computation's result, from those of its parameters.
fn follow(module: &Module, id: ComputationId, mut arguments: &[Term]) -> Vec<Term> {
    use Term::*;
    let computation = &module[id];
    let mut terms = vec![Vec::new(); computation.instructions.len()];
    for &parameter in &computation.parameters {
        let own = arguments.split_off(..computation[parameter].shape.leaf_count());
        terms[parameter.index()] = own.expect("verified").to_vec();
    }
    let mut ranges = LeafRanges::default();
    for (id, instruction) in computation.iter() {
        let operands = || -> Vec<Term> {
            let operands = instruction.operands.iter();
            operands.flat_map(|id| terms[id.index()].clone()).collect()
        };
        let scalar = instruction.shape.as_array().filter(|it| it.rank() == 0);
        let is_number = scalar.is_some_and(|shape| shape.element.is_integer());
        terms[id.index()] = match &instruction.op {
            Op::Parameter(_) => continue,
            Op::Tuple | Op::Copy | Op::OptimizationBarrier => operands(),
            &Op::GetTupleElement(index) => {
                let tuple = instruction.operands[0];
                let leaves = ranges.of(&computation[tuple].shape, &[index]);
                terms[tuple.index()][leaves.expect("verified")].to_vec()
            }
            Op::Call(callee) | Op::Fusion(callee) => follow(module, *callee, &operands()),
            Op::Constant(literal) if is_number => vec![Constant(literal.bits_at(0))],
            Op::Binary(op) if is_number => vec![match (op, &operands()[..]) {
                (
                    BinaryOp::Add,
                    &[State(leaf, a), Constant(b)] | &[Constant(b), State(leaf, a)],
                ) => State(leaf, a.wrapping_add(b)),
                (BinaryOp::Subtract, &[State(leaf, a), Constant(b)]) => {
                    State(leaf, a.wrapping_sub(b))
                }
                _ => Unknown,
            }],
            &Op::Compare { direction, .. } if scalar.is_some() => {
                let element = computation[instruction.operands[0]].array().element;
                let test = |direction, sum, bound| Test {
                    direction,
                    element,
                    sum,
                    bound,
                };
                vec![match operands()[..] {
                    [State(leaf, plus), Constant(bound)] => test(direction, (leaf, plus), bound),
                    [Constant(bound), State(leaf, plus)] => {
                        test(direction.mirrored(), (leaf, plus), bound)
                    }
                    _ => Unknown,
                }]
            }
            _ => vec![Unknown; instruction.shape.leaf_count()],
        };
    }
    terms.swap_remove(computation.root.index())
}

/// For each leaf of a loop's state, the constant that a round adds to it, if that is all that it
/// does. An array that is handed on untouched has 0.
pub fn steps(module: &Module, body: ComputationId) -> Vec<Option<u64>> {
    let leaves = 0..module[body].result().leaf_count();
    let state: Vec<Term> = leaves.map(|leaf| Term::State(leaf, 0)).collect();
    let step = |(own, term)| match term {
        Term::State(leaf, step) if leaf == own => Some(step),
        _ => None,
    };
    let next = follow(module, body, &state);
    next.into_iter().enumerate().map(step).collect()
}

/// A loop that ends when a counter passes a constant.
#[derive(Clone, Copy)]
pub struct Counted {
    pub rounds: u64,
    /// The leaf of the state.
    pub counter: usize,
}

/// `first` has the bits of the leaves that start as constant integer scalars.
pub fn counted(
    module: &Module,
    condition: ComputationId,
    steps: &[Option<u64>],
    first: &[Option<u64>],
) -> Option<Counted> {
    let term = |leaf: usize| match (steps[leaf], first[leaf]) {
        (Some(0), Some(bits)) => Term::Constant(bits),
        (Some(_), Some(_)) => Term::State(leaf, 0),
        _ => Term::Unknown,
    };
    let state: Vec<Term> = (0..steps.len()).map(term).collect();
    let Term::Test {
        direction,
        element,
        sum: (counter, plus),
        bound,
    } = follow(module, condition, &state)[0]
    else {
        return None;
    };
    let start = element.integer(first[counter]?.wrapping_add(plus) & element.mask());
    let step = element.signed().integer(steps[counter]? & element.mask());
    let distance = element.integer(bound) - start;
    let rounds = match direction {
        _ if !direction.holds(Some(0.cmp(&distance))) => 0,
        _ if step == 0 || step.signum() * distance.signum() < 0 => return None,
        Direction::Lt | Direction::Gt => (distance - step.signum()) / step + 1,
        Direction::Le if step > 0 => distance / step + 1,
        Direction::Ge if step < 0 => distance / step + 1,
        Direction::Ne if distance % step == 0 => distance / step,
        _ => return None,
    };
    let (least, greatest) = element.integer_range();
    let wraps = !(least..=greatest).contains(&(start + rounds * step));
    (!wraps && !module[condition].has_effect()).then_some(Counted {
        rounds: rounds as u64,
        counter,
    })
}
