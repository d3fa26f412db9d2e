//! Which floats of the source are seen to their last bit.
//!
//! The engines divide with a reciprocal and take functions from tables, so 41 / 41 falls just short
//! of 1. That is lost among a sum's own roundings, but shows in a result of the graph, and is a
//! whole unit once it is compared, rounded or made an integer. This follows the flow of each array
//! backwards from those places, through tuples, calls, loops and branches. A computation with
//! several callers gets the demands of them all.

use opentrn_hlo::*;

use super::simplify::moves;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    None,
    /// It reaches a comparison, a rounding or an integer, by way of some sum.
    Distant,
    /// It reaches one of those, or a result of the graph, with no sum on the way.
    Direct,
}

/// A position among all the arrays of all the module's instructions, or a hub after them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ArrayId(usize);

/// Consecutive arrays.
type Arrays = std::iter::Map<std::ops::Range<usize>, fn(usize) -> ArrayId>;

pub struct Demands {
    /// For each computation, where each instruction's arrays start among all arrays, and last where
    /// they end.
    starts: Vec<Vec<ArrayId>>,
    /// For each array.
    demands: Vec<Demand>,
}

/// `user` is computed from `source`.
#[derive(Clone, Copy)]
struct Edge {
    user: ArrayId,
    source: ArrayId,
    is_sum: bool,
}

/// The arrays are numbered, and an operation with many operands and results has a number of its
/// own, between them.
struct Flow<'a> {
    module: &'a Module,
    starts: Vec<Vec<ArrayId>>,
    count: usize,
    edges: Vec<Edge>,
    /// The operands of comparisons, roundings and conversions to integers.
    decisive: Vec<ArrayId>,
    /// What leaves the graph.
    results: Vec<ArrayId>,
}

impl Demands {
    pub fn of(module: &Module) -> Demands {
        let mut flow = Flow::new(module);
        for id in (0..module.computations.len() as u32).map(ComputationId) {
            let live = module[id].live();
            let mut ranges = LeafRanges::default();
            for (position, _) in module[id]
                .iter()
                .filter(|(position, _)| live[position.index()])
            {
                flow.add(id, position, &mut ranges);
            }
        }
        flow.results.extend(flow.result(module.entry));
        flow.edges.sort_unstable_by_key(|edge| edge.user);

        let mut demands = vec![Demand::None; flow.count];
        flow.spread(Demand::Distant, flow.decisive.clone(), &mut demands);
        flow.spread(
            Demand::Direct,
            [&flow.decisive[..], &flow.results].concat(),
            &mut demands,
        );
        Demands {
            starts: flow.starts,
            demands,
        }
    }

    /// The demand on an instruction that gives one array.
    pub fn on(&self, computation: ComputationId, instruction: InstructionId) -> Demand {
        self.demands[self.starts[computation.index()][instruction.index()].0]
    }
}

impl<'a> Flow<'a> {
    fn new(module: &'a Module) -> Self {
        let mut count = 0;
        let mut starts = Vec::new();
        for computation in &module.computations {
            let mut own = vec![ArrayId(count)];
            for instruction in &computation.instructions {
                count += instruction.shape.leaf_count();
                own.push(ArrayId(count));
            }
            starts.push(own);
        }
        Flow {
            module,
            starts,
            count,
            edges: Vec::new(),
            decisive: Vec::new(),
            results: Vec::new(),
        }
    }

    fn arrays(&self, computation: ComputationId, instruction: InstructionId) -> Arrays {
        let starts = &self.starts[computation.index()];
        (starts[instruction.index()].0..starts[instruction.index() + 1].0).map(ArrayId)
    }

    fn all_arrays(
        &self,
        computation: ComputationId,
        instructions: &[InstructionId],
    ) -> Vec<ArrayId> {
        instructions
            .iter()
            .flat_map(|&id| self.arrays(computation, id))
            .collect()
    }

    fn parameters(&self, computation: ComputationId) -> Vec<ArrayId> {
        self.all_arrays(computation, &self.module[computation].parameters)
    }

    fn result(&self, computation: ComputationId) -> Arrays {
        self.arrays(computation, self.module[computation].root)
    }

    /// Each user is the source at the same position.
    fn pass(
        &mut self,
        users: impl IntoIterator<Item = ArrayId>,
        sources: impl IntoIterator<Item = ArrayId>,
    ) {
        self.edges
            .extend(users.into_iter().zip(sources).map(|(user, source)| Edge {
                user,
                source,
                is_sum: false,
            }));
    }

    fn add(&mut self, id: ComputationId, position: InstructionId, ranges: &mut LeafRanges<'a>) {
        let computation = &self.module[id];
        let instruction = &computation[position];
        let own = self.arrays(id, position);
        if let Op::GetTupleElement(index) = instruction.op {
            let tuple = instruction.operands[0];
            let part = ranges
                .of(&computation[tuple].shape, &[index])
                .expect("verified");
            return self.pass(own, self.arrays(id, tuple).skip(part.start));
        }
        let operands = self.all_arrays(id, &instruction.operands);
        match &instruction.op {
            Op::Parameter(_) | Op::Constant(_) => {}
            Op::Tuple | Op::Copy | Op::OptimizationBarrier | Op::AddDependency => {
                self.pass(own, operands)
            }
            Op::Call(callee) | Op::Fusion(callee) => {
                self.pass(own, self.result(*callee));
                self.pass(self.parameters(*callee), operands);
            }
            Op::While { condition, body } => {
                self.pass(own.clone(), operands);
                self.pass(own.clone(), self.result(*body));
                self.pass(self.parameters(*body), own.clone());
                self.pass(self.parameters(*condition), own);
            }
            Op::Conditional { branches } => {
                for (&branch, &argument) in branches.iter().zip(&instruction.operands[1..]) {
                    self.pass(own.clone(), self.result(branch));
                    self.pass(self.parameters(branch), self.arrays(id, argument));
                }
            }
            _ => self.mix(computation, instruction, own, operands),
        }
    }

    /// An operation all of whose results, and what it calls, may depend on all of its operands.
    fn mix(
        &mut self,
        computation: &Computation,
        instruction: &Instruction,
        own: Arrays,
        mut sources: Vec<ArrayId>,
    ) {
        if decides(computation, instruction) {
            self.decisive.extend(&sources);
        } else if matches!(instruction.op, Op::CustomCall(_) | Op::Send(_)) {
            self.results.extend(&sources);
        }
        let hub = ArrayId(self.count);
        self.count += 1;
        self.pass(own, std::iter::repeat(hub));
        for callee in instruction.op.called() {
            self.pass(self.parameters(callee), std::iter::repeat(hub));
            sources.extend(self.result(callee));
        }
        let is_sum = self.sums(&instruction.op) && !is_shift(computation, instruction);
        self.edges.extend(sources.into_iter().map(|source| Edge {
            user: hub,
            source,
            is_sum,
        }));
    }

    /// Whether the result has roundings of its own to hide an operand's last bit, as a sum or a
    /// series has.
    fn sums(&self, op: &Op) -> bool {
        use UnaryOp::*;
        match op {
            Op::Unary(op) => !matches!(op, Abs | Negate | Real | Sqrt | Rsqrt | Cbrt | Log | Log2),
            Op::Binary(op) => matches!(op, BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Atan2),
            Op::Reduce { reducer, .. } | Op::ReduceWindow { reducer, .. } => {
                self.module[*reducer].as_binary() == Some(BinaryOp::Add)
            }
            Op::Select
            | Op::Clamp
            | Op::Convert
            | Op::Bitcast { .. }
            | Op::Map(_)
            | Op::Collective(_) => false,
            Op::DynamicSlice
            | Op::DynamicUpdateSlice
            | Op::Gather(_)
            | Op::Scatter(_)
            | Op::Sort { .. } => false,
            _ => !moves(op),
        }
    }

    /// Gives `demand` to the arrays in `pending`, and to all that it passes back to from them.
    fn spread(&self, demand: Demand, mut pending: Vec<ArrayId>, demands: &mut [Demand]) {
        while let Some(user) = pending.pop() {
            if std::mem::replace(&mut demands[user.0], demand) != demand {
                let edges =
                    self.edges[self.edges.partition_point(|edge| edge.user < user)..].iter();
                let edges = edges.take_while(|edge| edge.user == user);
                pending.extend(
                    edges
                        .filter(|edge| demand == Demand::Distant || !edge.is_sum)
                        .map(|edge| edge.source),
                );
            }
        }
    }
}

/// Whether it only adds or subtracts one number, as in `2**bits - 1`. That is often exact, and so
/// hides nothing.
fn is_shift(computation: &Computation, instruction: &Instruction) -> bool {
    let is_one_number = |&(mut id): &InstructionId| {
        while matches!(
            computation[id].op,
            Op::Broadcast { .. } | Op::Reshape | Op::Convert
        ) {
            id = computation[id].operands[0];
        }
        computation[id].array().count() == 1
    };
    matches!(
        instruction.op,
        Op::Binary(BinaryOp::Add | BinaryOp::Subtract)
    ) && instruction.operands.iter().any(is_one_number)
}

/// Whether the last bit of a float operand can change the result by a whole step.
fn decides(computation: &Computation, instruction: &Instruction) -> bool {
    use UnaryOp::*;
    let is_float = |shape: &&ArrayShape| shape.element.is_float();
    let has_float = |id: &InstructionId| computation[*id].shape.leaves().iter().any(is_float);
    let decides = match instruction.op {
        Op::Unary(Floor | Ceil | RoundNearestAfz | RoundNearestEven | Sign)
        | Op::Binary(BinaryOp::Remainder) => true,
        // Both only look for NaN and infinity.
        Op::Unary(IsFinite) => false,
        Op::Compare { .. } => instruction.operands[0] != instruction.operands[1],
        _ => !instruction.shape.leaves().iter().all(is_float),
    };
    decides && instruction.operands.iter().any(has_float)
}
