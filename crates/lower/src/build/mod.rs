//! Core HLO to the loop IR: one nest for each operation that computes, and a choice of layout for
//! its result.

mod array;
mod control;
mod dynamic;
mod elementwise;
mod indexed;
mod kernel;
mod microscaled;
mod movement;
mod operator;
mod order;
mod product;
mod ranks;
mod reduce;
mod rows;

use opentrn_backend::ir::{Chip, Origin, OriginId};
use opentrn_hlo::{
    ArrayShape, Computation, ElementType, Error, Instruction, Literal, Module, Op, Port, Result,
    Shape,
};

use rustc_hash::FxHashMap;

use crate::nest::{Access, Buffer, Home, Nest, NestBufferId, NodeOp, Program, ProgramStep};
use array::{Array, Source, factors};
use dynamic::{Calls, Displacement, Terms};

/// A value's arrays, depth first.
type Leaves = Vec<Array>;

struct Builder<'a> {
    module: &'a Module,
    chip: &'static Chip,
    program: Program,
    /// The instruction being built, and its number among the origins once it has one.
    current: Option<&'a Instruction>,
    origin: OriginId,
    windows: FxHashMap<NestBufferId, Displacement>,
    /// The indices of windows that the computation at hand has computed.
    indices: FxHashMap<Terms, Access>,
    /// How many loops and branches are open, and how many of those have `rounds`.
    depth: usize,
    counters: usize,
    calls: Option<Calls>,
    /// The order of dimensions, outermost first, into which its result is next transposed.
    next_order: Option<&'a [usize]>,
}

/// `module` has passed [`crate::core::check`]. `outputs` says which of its results alias an input.
pub fn build(module: &Module, outputs: &[Port], chip: &'static Chip) -> Result<Program> {
    let mut builder = Builder {
        module,
        chip,
        program: Program::default(),
        current: None,
        origin: OriginId::default(),
        windows: FxHashMap::default(),
        indices: FxHashMap::default(),
        depth: 0,
        counters: 0,
        calls: None,
        next_order: None,
    };
    let entry = module.entry();
    let mut homes = Vec::new();
    let leaves = entry
        .parameters
        .iter()
        .flat_map(|&parameter| entry[parameter].shape.leaves());
    homes.extend(
        leaves
            .enumerate()
            .map(|(number, shape)| (Home::Input(number), shape)),
    );
    for (number, port) in outputs.iter().enumerate() {
        if let Some(input) = port.aliased_input {
            homes[input].0 = Home::Aliased(number);
        }
    }
    let inputs: Leaves = homes
        .into_iter()
        .map(|(home, shape)| builder.row_major(home, shape))
        .collect();
    let results = builder.computation(entry, &inputs)?;

    builder.enter(&entry[entry.root]);
    let first_copy = builder.program.steps.len();
    let mut updates = Vec::new();
    for (number, ((result, shape), port)) in results
        .into_iter()
        .zip(entry.result().leaves())
        .zip(outputs)
        .enumerate()
    {
        match port.aliased_input {
            Some(input) => updates.push((
                Array {
                    element: shape.element,
                    ..inputs[input].clone()
                },
                result,
            )),
            None => {
                let output = builder.row_major(Home::Output(number), shape);
                builder.copy(&output, &result);
            }
        }
    }
    builder.assign_all(updates);
    (builder.check_limits(first_copy)).map_err(|error| error.at(entry, &entry[entry.root]))?;
    Ok(builder.program)
}

impl<'a> Builder<'a> {
    /// `arguments` holds the leaves of all parameters.
    fn computation(
        &mut self,
        computation: &'a Computation,
        mut arguments: &[Array],
    ) -> Result<Leaves> {
        let mut values: Vec<Leaves> = vec![Vec::new(); computation.instructions.len()];
        for &parameter in &computation.parameters {
            let (own, rest) = arguments.split_at(computation[parameter].shape.leaf_count());
            values[parameter.index()] = own.to_vec();
            arguments = rest;
        }
        let live = computation.live();
        let next_orders = product::next_orders(computation);
        let mut is_second_used = vec![false; live.len()];
        for (id, instruction) in computation.iter() {
            if live[id.index()] && instruction.op == Op::GetTupleElement(1) {
                is_second_used[instruction.operands[0].index()] = true;
            }
        }
        let mut ranges = opentrn_hlo::LeafRanges::default();
        let outer_indices = std::mem::take(&mut self.indices);
        for order::Turn { id, is_copied } in order::order(self.module, computation) {
            let instruction = &computation[id];
            let first_step = self.program.steps.len();
            self.enter(instruction);
            self.next_order = next_orders[id.index()];
            let operands: Vec<&Leaves> = instruction
                .operands
                .iter()
                .map(|operand| &values[operand.index()])
                .collect();
            let value = match (&instruction.op, &instruction.shape) {
                (Op::Parameter(_), _) => continue,
                (Op::Tuple, _) => Ok(operands.into_iter().flatten().cloned().collect()),
                (&Op::GetTupleElement(index), _) => {
                    let leaves = ranges
                        .of(&computation[instruction.operands[0]].shape, &[index])
                        .expect("verified");
                    Ok(operands[0][leaves].to_vec())
                }
                (Op::While { condition, body }, _) => {
                    self.while_loop(*condition, *body, operands[0])
                }
                (Op::Conditional { branches }, shape) => {
                    self.conditional(branches, &operands, shape)
                }
                (Op::CustomCall(call), shape)
                    if call.target == crate::legalize::OPERATOR_TARGET =>
                {
                    self.operator(call, &operands, shape)
                }
                (Op::CustomCall(call), Shape::Array(shape))
                    if call.target == crate::legalize::microscaled::TARGET =>
                {
                    self.microscaled(call, &operands, shape)
                }
                (Op::CustomCall(call), shape) => self.kernel(call, &operands, shape),
                (Op::TopK { k, .. }, _) => {
                    Ok(self.top_k(&operands[0][0], *k, is_second_used[id.index()]))
                }
                (Op::Send(route), _) => self.send(route, &operands[0][0]).map(|()| Vec::new()),
                (_, Shape::Array(shape)) if shape.count() == 0 => {
                    Ok(vec![Array::splat(shape.element, 0, &shape.dims)])
                }
                (Op::DynamicSlice, Shape::Array(shape)) => {
                    let starts = dynamic::starts(computation, instruction, &values);
                    (self.dynamic_slice(&operands[0][0], &starts, shape)).map(|array| vec![array])
                }
                (Op::DynamicUpdateSlice, _) => {
                    let starts = dynamic::starts(computation, instruction, &values);
                    (self.dynamic_update(&operands[0][0], &operands[1][0], &starts))
                        .map(|array| vec![array])
                }
                (op, Shape::Array(shape)) => {
                    let operands: Vec<&Array> = operands
                        .iter()
                        .filter_map(|leaves| leaves.first())
                        .collect();
                    self.array(op, shape, &operands).map(|array| vec![array])
                }
                (op, _) => Err(not_core(op)),
            };
            let value = value.and_then(|value| self.check_limits(first_step).map(|()| value));
            let mut value = value.map_err(|error| error.at(computation, instruction))?;
            if is_copied {
                value[0] = self.pack(&value[0], &value[0].order());
            }
            values[id.index()] = value;
        }
        self.indices = outer_indices;
        Ok(std::mem::take(&mut values[computation.root.index()]))
    }

    /// An operation whose result is one array, and not empty.
    fn array(&mut self, op: &Op, shape: &ArrayShape, operands: &[&Array]) -> Result<Array> {
        let element = shape.element;
        let sizes = &shape.dims[..];
        Ok(match (op, operands) {
            (Op::Constant(literal), []) => self.constant(literal),
            (Op::Iota { dimension }, []) => {
                let mut dims = Array::splat(element, 0, sizes).dims;
                dims[*dimension] = factors(sizes[*dimension], 1);
                Array {
                    source: Source::Iota,
                    element,
                    offset: 0,
                    dims,
                }
            }
            (Op::Unary(op), _) => self.elementwise(NodeOp::Unary(*op), shape, operands),
            (Op::Binary(op), _) => self.elementwise(NodeOp::Binary(*op), shape, operands),
            (Op::Compare { direction, .. }, _) => {
                self.elementwise(NodeOp::Compare(*direction), shape, operands)
            }
            (Op::Select, _) => self.elementwise(NodeOp::Select, shape, operands),
            (Op::Convert, &[x]) => self.convert(x, element),
            (Op::BitcastConvert, [x]) => self.bitcast(x, element),
            (Op::Broadcast { dimensions }, [x]) => x.broadcast(sizes, dimensions),
            (Op::Transpose { permutation }, [x]) => x.transpose(permutation),
            (Op::Reverse { dimensions }, &[x]) => x.clone().reverse(dimensions),
            (Op::Reshape, [x]) => self.view(x, |x| x.reshape(sizes)),
            (Op::Slice(slices), [x]) => self.view(x, |x| x.slice(slices)),
            (Op::Pad(edges), [x, fill]) => self.pad(x, fill, edges),
            (Op::Concatenate { dimension }, _) => self.concatenate(operands, *dimension),
            (Op::Dot(dims), [lhs, rhs]) => self.dot(lhs, rhs, dims, shape),
            (Op::Convolution(convolution), [input, kernel]) => {
                self.convolution(input, kernel, convolution, shape)
            }
            (
                Op::Reduce {
                    dimensions,
                    reducer,
                },
                [x, init],
            ) => self.reduce(x, init, dimensions, self.reducer(*reducer)?),
            (Op::ReduceWindow { window, reducer }, [x, init]) => {
                self.reduce_window(x, init, window, self.reducer(*reducer)?, sizes)
            }
            (Op::Collective(collective), [x]) => self.collective(collective, x, shape)?,
            (Op::Receive(route), []) => self.receive(route, shape)?,
            (Op::RngState, []) => self.random_words(shape),
            (Op::ReplicaId, []) => self.rank(shape),
            (Op::Gather(gather), [table, positions])
                if gather.dims.operand_batching_dims == [0] =>
            {
                self.lookup(table, positions)
            }
            (Op::Gather(_), [table, starts]) => self.gather(table, starts, shape),
            (Op::Scatter(_), [table, starts, updates]) => self.scatter(table, starts, updates),
            _ => return Err(not_core(op)),
        })
    }

    /// Refuses the steps from this one on, if they are too large.
    fn check_limits(&self, first_step: usize) -> Result<()> {
        match self.program.steps[first_step..]
            .iter()
            .find_map(ProgramStep::excess)
        {
            Some(what) => Err(Error::unsupported(format!("{what}: split the array"))),
            None => Ok(()),
        }
    }

    fn constant(&mut self, literal: &Literal) -> Array {
        let shape = literal.shape();
        match literal.splat() {
            Some(scalar) => Array::splat(shape.element, scalar.bits_at(0) as u32, &shape.dims),
            None => self.row_major(Home::Constant(literal.clone()), shape),
        }
    }

    fn random_words(&mut self, shape: &ArrayShape) -> Array {
        let result = self.row_major(Home::Temporary, shape);
        let dst = self.strided(&result);
        self.program
            .steps
            .push(ProgramStep::Random(dst, shape.count()));
        result
    }

    fn enter(&mut self, instruction: &'a Instruction) {
        self.current = Some(instruction);
        self.origin = OriginId::default();
    }

    fn origin(&mut self) -> OriginId {
        if self.origin == OriginId::default()
            && let Some(instruction) = self.current
        {
            let source = instruction.metadata.as_deref();
            self.program.origins.push(Origin {
                name: instruction.name.to_string(),
                kind: instruction.op.name().to_owned(),
                file: source
                    .map(|source| source.source_file.clone())
                    .unwrap_or_default(),
                line: source.map_or(0, |source| source.source_line),
            });
            self.origin = OriginId::new(self.program.origins.len());
        }
        self.origin
    }

    fn buffer(&mut self, home: Home, bytes: usize) -> NestBufferId {
        self.program.buffers.push(Buffer { home, bytes })
    }

    fn row_major(&mut self, home: Home, shape: &ArrayShape) -> Array {
        let order: Vec<usize> = (0..shape.rank()).collect();
        Array::packed(
            self.buffer(home, shape.bytes()),
            shape.element,
            &shape.dims,
            &order,
        )
    }

    /// A new array that is packed in `order`, outermost dimension first.
    fn temporary(&mut self, element: ElementType, sizes: &[usize], order: &[usize]) -> Array {
        let buffer = self.buffer(
            Home::Temporary,
            sizes.iter().product::<usize>() * element.bytes(),
        );
        Array::packed(buffer, element, sizes, order)
    }

    fn emit(&mut self, mut nest: Nest) {
        nest.simplify_axes();
        nest.split_long_axes();
        self.program.steps.push(ProgramStep::Nest(nest));
    }
}

fn not_core(op: &Op) -> Error {
    Error::unsupported(format!("this form of {} cannot be compiled", op.name()))
}
