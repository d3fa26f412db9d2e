//! The shape that each operation gives.

use super::{indexing, require, windows};
use crate::shape::Joined;
use crate::*;

/// An operation's operands, and the computations that it may call.
pub(super) struct Operands<'a> {
    pub shapes: &'a [&'a Shape],
    computations: &'a [Computation],
}

impl<'a> Operands<'a> {
    pub fn exactly<const N: usize>(&self) -> Result<[&'a Shape; N]> {
        self.shapes.try_into().map_err(|_| {
            Error::malformed(format!(
                "it takes {N} operand(s), not {}",
                self.shapes.len()
            ))
        })
    }

    pub fn arrays<const N: usize>(&self) -> Result<[&'a ArrayShape; N]> {
        let shapes = self.exactly::<N>()?;
        shapes.iter().try_for_each(|shape| array(shape).map(drop))?;
        Ok(shapes.map(|shape| shape.as_array().expect("checked above")))
    }

    /// At least one array.
    pub fn all_arrays(&self) -> Result<Vec<&'a ArrayShape>> {
        require!(!self.shapes.is_empty(), "it needs an operand");
        self.shapes.iter().map(|shape| array(shape)).collect()
    }

    /// Checks a computation's parameters, and returns its result.
    pub fn call(&self, id: ComputationId, arguments: &[&Shape]) -> Result<&'a Shape> {
        let callee = &self.computations[id.index()];
        let parameters = callee.parameters.iter().map(|&id| &callee[id].shape);
        require!(
            parameters.clone().eq(arguments.iter().copied()),
            "`{}` takes ({}), but is given ({})",
            callee.name,
            Joined(parameters, ", "),
            Joined(arguments, ", ")
        );
        Ok(callee.result())
    }

    pub fn expect_call(
        &self,
        id: ComputationId,
        arguments: &[&Shape],
        wanted: &Shape,
    ) -> Result<()> {
        let result = self.call(id, arguments)?;
        require!(
            result == wanted,
            "`{}` must return {wanted}, not {result}",
            self.computations[id.index()].name
        );
        Ok(())
    }

    /// Checks a computation that takes a scalar for each array, twice over, and returns one for
    /// each.
    pub fn expect_reducer(&self, id: ComputationId, arrays: &[&ArrayShape]) -> Result<()> {
        let scalars: Vec<_> = arrays.iter().map(|array| scalar(array.element)).collect();
        let arguments: Vec<_> = scalars.iter().chain(&scalars).collect();
        self.expect_call(id, &arguments, &one_or_tuple(scalars.clone()))
    }
}

pub(super) fn array(shape: &Shape) -> Result<&ArrayShape> {
    shape
        .as_array()
        .ok_or_else(|| Error::malformed(format!("{shape} is not an array")))
}

pub(super) fn scalar(element: ElementType) -> Shape {
    ArrayShape::scalar(element).into()
}

pub(super) fn one_or_tuple(mut shapes: Vec<Shape>) -> Shape {
    if shapes.len() == 1 {
        shapes.remove(0)
    } else {
        Shape::Tuple(shapes)
    }
}

/// Checks that the lists together name no dimension twice and none out of range.
pub(super) fn distinct(lists: &[&[usize]], rank: usize) -> Result<()> {
    let mut seen = vec![false; rank];
    for &dim in lists.iter().copied().flatten() {
        require!(
            dim < rank,
            "dimension {} is out of range for rank {rank}",
            dim as i64
        );
        require!(
            !std::mem::replace(&mut seen[dim], true),
            "dimension {dim} is named twice"
        );
    }
    Ok(())
}

pub(super) fn same_dims(arrays: &[&ArrayShape]) -> Result<()> {
    require!(
        arrays.iter().all(|array| array.dims == arrays[0].dims),
        "the arrays must have the same dimensions"
    );
    Ok(())
}

/// The shape that `op` gives. `declared` supplies only what operands and attributes leave open,
/// such as the type of a `convert` or the sizes of a `reshape`; other operations ignore it.
pub fn result_shape(
    computations: &[Computation],
    op: &Op,
    shapes: &[&Shape],
    declared: &Shape,
) -> Result<Shape> {
    let operands = Operands {
        shapes,
        computations,
    };
    let given = || array(declared);
    Ok(match op {
        Op::Parameter(_) => operands.exactly::<0>().map(|_| declared.clone())?,
        Op::Constant(literal) => operands
            .exactly::<0>()
            .map(|_| literal.shape().clone().into())?,
        Op::Iota { dimension } => {
            operands.exactly::<0>()?;
            distinct(&[&[*dimension]], given()?.rank()).map(|()| declared.clone())?
        }
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Compare { .. }
        | Op::Select
        | Op::Clamp
        | Op::Fma
        | Op::ReducePrecision { .. } => elementwise(op, &operands)?.into(),
        Op::Convert => operands.arrays::<1>()?[0]
            .with_element(given()?.element)
            .into(),
        Op::BitcastConvert => {
            let [x] = operands.arrays()?;
            let to = given()?.element;
            let from = x.element;
            require!(
                from == to || (from != ElementType::Pred && to != ElementType::Pred),
                "pred has no bit pattern to cast"
            );
            let parts = (to.bits() / from.bits()) as usize;
            require!(
                parts <= 1 || x.dims.last() == Some(&parts),
                "the operand's last dimension must be {parts}"
            );
            infer::bitcast(x, to).into()
        }
        Op::Copy | Op::OptimizationBarrier => operands.exactly::<1>()?[0].clone(),
        Op::AddDependency => operands.exactly::<2>()?[0].clone(),
        Op::AfterAll => Shape::Token,
        Op::Bitcast { .. } => {
            require!(
                operands.arrays::<1>()?[0].bytes() == given()?.bytes(),
                "the operand and result differ in size"
            );
            declared.clone()
        }
        Op::Broadcast { .. }
        | Op::Reshape
        | Op::Transpose { .. }
        | Op::Reverse { .. }
        | Op::Slice(_) => indexing::rearranged(op, operands.arrays::<1>()?[0], declared)?.into(),
        Op::Pad(dims) => indexing::pad(&operands, dims)?.into(),
        Op::Concatenate { dimension } => indexing::concatenate(&operands, *dimension)?.into(),
        Op::DynamicSlice => indexing::dynamic_slice(&operands, Some(given()?))?.into(),
        Op::DynamicUpdateSlice => indexing::dynamic_slice(&operands, None)?.into(),
        Op::Gather(gather) => indexing::gather(&operands, gather)?.into(),
        Op::Scatter(scatter) => indexing::scatter(&operands, scatter)?,
        Op::Dot(dims) => Shape::array(given()?.element, windows::dot(&operands, dims)?),
        Op::Convolution(convolution) => Shape::array(
            given()?.element,
            windows::convolution(&operands, convolution)?,
        ),
        Op::Reduce {
            dimensions,
            reducer,
        } => windows::reduction(&operands, *reducer, |dims| {
            distinct(&[dimensions], dims.len())
                .map(|()| pick(dims, &other_dims(dims.len(), &[dimensions])))
        })?,
        Op::ReduceWindow { window, reducer } => {
            windows::reduction(&operands, *reducer, |dims| windows::slide(dims, window))?
        }
        Op::SelectAndScatter {
            window,
            select,
            scatter,
        } => windows::select_and_scatter(&operands, window, *select, *scatter)?,
        Op::Sort {
            dimension,
            comparator,
            ..
        } => {
            let arrays = operands.all_arrays()?;
            same_dims(&arrays)?;
            distinct(&[&[*dimension]], arrays[0].rank())?;
            let pairs: Vec<_> = arrays
                .iter()
                .flat_map(|array| [scalar(array.element), scalar(array.element)])
                .collect();
            operands.expect_call(
                *comparator,
                &pairs.iter().collect::<Vec<_>>(),
                &scalar(ElementType::Pred),
            )?;
            one_or_tuple(shapes.iter().map(|&shape| shape.clone()).collect())
        }
        Op::TopK { k, .. } => {
            let mut values = operands.arrays::<1>()?[0].clone();
            require!(
                values.dims.pop().is_some_and(|size| *k <= size),
                "k = {k} exceeds the last dimension"
            );
            values.dims.push(*k);
            Shape::Tuple(vec![
                values.clone().into(),
                values.with_element(ElementType::S32).into(),
            ])
        }
        Op::BatchNormTraining(norm) | Op::BatchNormInference(norm) | Op::BatchNormGrad(norm) => {
            batch_norm(op, *norm, &operands)?
        }
        Op::Fft(fft) => windows::fft(operands.arrays::<1>()?[0], fft)?.into(),
        Op::Cholesky { .. } => square(operands.arrays::<1>()?[0]).map(|_| shapes[0].clone())?,
        Op::TriangularSolve(solve) => {
            let [a, b] = operands.arrays()?;
            let size = square(a)?;
            let batch = a.rank() - 2;
            require!(
                a.element == b.element
                    && a.rank() == b.rank()
                    && a.dims[..batch] == b.dims[..batch],
                "the operands differ in type or batch"
            );
            require!(
                b.dims[batch + usize::from(!solve.left_side)] == size,
                "the matrices' sizes do not match"
            );
            b.clone().into()
        }
        Op::Rng(distribution) => {
            let bound = scalar(given()?.element);
            require!(
                *distribution == RngDistribution::Uniform || given()?.element.is_float(),
                "it gives only floats"
            );
            require!(
                operands.exactly::<2>()? == [&bound; 2],
                "both operands must be {bound}"
            );
            declared.clone()
        }
        Op::RngState => {
            operands.exactly::<0>()?;
            let fits = matches!(
                (given()?.element, &given()?.dims[..]),
                (ElementType::U32, [2 | 4]) | (ElementType::U64, [2])
            );
            require!(fits, "the state must be u64[2]");
            declared.clone()
        }
        Op::RngBitGenerator(algorithm) => {
            let [state] = operands.arrays()?;
            let most = if *algorithm == RngAlgorithm::ThreeFry {
                2
            } else {
                3
            };
            let valid = state.element == ElementType::U64
                && state.rank() == 1
                && (2..=most).contains(&state.count());
            require!(valid, "the state must be u64[2] or, for Philox, u64[3]");
            let bits = declared
                .at(&[1])
                .and_then(Shape::as_array)
                .filter(|bits| bits.element != ElementType::Pred);
            let bits = bits.ok_or_else(|| Error::malformed("the result must be (state, bits)"))?;
            Shape::Tuple(vec![state.clone().into(), bits.clone().into()])
        }
        Op::Tuple => Shape::Tuple(shapes.iter().map(|&shape| shape.clone()).collect()),
        Op::GetTupleElement(index) => match operands.exactly::<1>()? {
            [Shape::Tuple(parts)] if *index < parts.len() => parts[*index].clone(),
            _ => {
                return Err(Error::malformed(format!(
                    "the operand is not a tuple with an element {index}"
                )));
            }
        },
        Op::Call(callee) | Op::Fusion(callee) => operands.call(*callee, shapes)?.clone(),
        Op::Map(callee) => {
            let arrays = operands.all_arrays()?;
            same_dims(&arrays)?;
            let scalars: Vec<_> = arrays.iter().map(|array| scalar(array.element)).collect();
            operands.expect_call(
                *callee,
                &scalars.iter().collect::<Vec<_>>(),
                &scalar(given()?.element),
            )?;
            arrays[0].with_element(given()?.element).into()
        }
        Op::While { condition, body } => {
            let [state] = operands.exactly()?;
            operands.expect_call(*condition, shapes, &scalar(ElementType::Pred))?;
            operands
                .expect_call(*body, shapes, state)
                .map(|()| state.clone())?
        }
        Op::Conditional { branches } => {
            require!(
                !branches.is_empty() && shapes.len() == branches.len() + 1,
                "it takes a selector and an operand for each branch"
            );
            let selects = *shapes[0] == scalar(ElementType::S32)
                || (*shapes[0] == scalar(ElementType::Pred) && branches.len() == 2);
            require!(
                selects,
                "the selector must be s32[] or, with two branches, pred[]"
            );
            branches
                .iter()
                .zip(&shapes[1..])
                .try_for_each(|(&branch, argument)| {
                    operands.expect_call(branch, &[argument], declared)
                })?;
            declared.clone()
        }
        // An unknown target is for the compiler or the evaluator to refuse.
        Op::CustomCall(call) => match call.known(shapes, declared) {
            Err(error) if error.fault == Fault::Malformed => return Err(error),
            _ => declared.clone(),
        },
        Op::Collective(collective) => collective_shape(collective, &operands, declared)?,
        Op::Send(_) => operands.exactly::<1>().map(|_| Shape::Token)?,
        Op::Receive(_) => operands.exactly::<0>().map(|_| declared.clone())?,
        Op::ReplicaId | Op::PartitionId => {
            operands.exactly::<0>().map(|_| scalar(ElementType::U32))?
        }
    })
}

fn elementwise(op: &Op, operands: &Operands) -> Result<ArrayShape> {
    use {BinaryOp as B, UnaryOp as U};
    let x = match op {
        Op::Unary(_) | Op::ReducePrecision { .. } => operands.arrays::<1>()?[0],
        Op::Select => {
            let [pred, x, y] = operands.arrays()?;
            require!(x == y, "the two choices must have the same shape");
            require!(
                pred.element == ElementType::Pred && (pred.dims == x.dims || pred.rank() == 0),
                "the predicate must be {} or pred[]",
                x.with_element(ElementType::Pred)
            );
            x
        }
        Op::Clamp => {
            let [low, x, high] = operands.arrays()?;
            require!(
                [low, high]
                    .iter()
                    .all(|&bound| bound == x || *bound == ArrayShape::scalar(x.element)),
                "each bound must be {x} or {}[]",
                x.element
            );
            x
        }
        Op::Fma => {
            let [a, b, c] = operands.arrays()?;
            require!(a == b && b == c, "the operands must have the same shape");
            a
        }
        _ => {
            let [x, y] = operands.arrays()?;
            require!(
                x == y,
                "the operands must have the same shape; add a broadcast or convert"
            );
            x
        }
    };
    let allowed = match op {
        Op::Binary(B::Complex) => x.element.complex().is_some(),
        Op::Unary(U::Ceil | U::Floor | U::RoundNearestAfz | U::RoundNearestEven)
        | Op::Unary(U::Erf | U::IsFinite)
        | Op::Fma => x.element.is_float(),
        Op::Binary(B::Remainder) if x.element.is_complex() => false,
        Op::Unary(U::Not) | Op::Binary(B::And | B::Or | B::Xor) => !x.element.part().is_float(),
        Op::Unary(U::CountLeadingZeros | U::Popcount) => x.element.is_integer(),
        Op::Binary(B::ShiftLeft | B::ShiftRightArithmetic | B::ShiftRightLogical) => {
            x.element.is_integer()
        }
        Op::Unary(U::Abs | U::Negate | U::Sign) => x.element != ElementType::Pred,
        Op::Binary(B::Subtract | B::Divide | B::Remainder | B::Power) => {
            x.element != ElementType::Pred
        }
        Op::ReducePrecision {
            exponent_bits,
            mantissa_bits,
        } => {
            require!(
                (1..=i32::MAX as u32).contains(exponent_bits) && *mantissa_bits <= i32::MAX as u32,
                "the numbers of bits are out of range"
            );
            x.element.is_float()
        }
        Op::Unary(_) | Op::Binary(B::Atan2) => x.element.part().is_float(),
        _ => true,
    };
    require!(allowed, "{} does not take {}", op.name(), x.element);
    Ok(infer::elementwise(op, x))
}

fn batch_norm(op: &Op, norm: BatchNorm, operands: &Operands) -> Result<Shape> {
    let arrays = match op {
        Op::BatchNormTraining(_) => operands.arrays::<3>()?.to_vec(),
        _ => operands.arrays::<5>()?.to_vec(),
    };
    let x = arrays[0];
    distinct(&[&[norm.feature_index]], x.rank())?;
    let features = [x.dims[norm.feature_index]];
    for (position, array) in arrays.iter().enumerate() {
        let whole = position == 0 || (position == 4 && matches!(op, Op::BatchNormGrad(_)));
        let dims = if whole { &x.dims[..] } else { &features };
        require!(
            array.element.is_float() && array.dims == dims,
            "operand {position} must be floats with dimensions {dims:?}"
        );
    }
    Ok(match op {
        Op::BatchNormInference(_) => x.clone().into(),
        _ => Shape::Tuple(vec![
            x.clone().into(),
            Shape::array(x.element, features),
            Shape::array(x.element, features),
        ]),
    })
}

/// The side of a batch of square matrices.
fn square(a: &ArrayShape) -> Result<usize> {
    match a.dims[..] {
        [.., rows, columns] if rows == columns && a.element.part().is_float() => Ok(rows),
        _ => Err(Error::malformed(format!(
            "{a} is not a batch of square matrices of floats"
        ))),
    }
}

fn collective_shape(
    collective: &Collective,
    operands: &Operands,
    declared: &Shape,
) -> Result<Shape> {
    use CollectiveKind::*;
    let (inputs, outputs): (Vec<_>, _) = (
        operands
            .shapes
            .iter()
            .flat_map(|shape| shape.leaves())
            .collect(),
        declared.leaves(),
    );
    require!(
        inputs.len() == outputs.len(),
        "it must give one array for each operand"
    );
    require!(
        matches!(collective.kind, AllReduce | ReduceScatter) == collective.reducer.is_some(),
        "only reductions take `to_apply`, and they need it"
    );
    let data = collective.data_count(&inputs);
    require!(
        inputs[data..] == outputs[data..],
        "a scalar that stands for a token must come out as it went in"
    );
    for (x, y) in inputs.into_iter().zip(outputs).take(data) {
        if let Some(reducer) = collective.reducer {
            // torch-xla gives arrays of several types one reducer.
            match operands.computations[reducer.index()].as_binary() {
                Some(op) => {
                    let element = scalar(x.element);
                    elementwise(
                        &Op::Binary(op),
                        &Operands {
                            shapes: &[&element; 2],
                            ..*operands
                        },
                    )?;
                }
                None => operands.expect_reducer(reducer, &[x])?,
            }
        }
        distinct(&[collective.dimension.as_slice()], x.rank())?;
        let (mut small, large) = if collective.kind == ReduceScatter {
            (y.clone(), x)
        } else {
            (x.clone(), y)
        };
        if let AllGather | ReduceScatter = collective.kind {
            let dim = collective
                .dimension
                .filter(|&dim| dim < small.rank().min(large.rank()));
            let dim = dim.ok_or_else(|| {
                Error::malformed("it needs a dimension that its operand and result have")
            })?;
            let listed = collective
                .groups
                .first()
                .filter(|group| !group.is_empty() && collective.scope != Scope::WholeReplicas);
            let ranks = listed.map_or(large.dims[dim] / small.dims[dim].max(1), Vec::len);
            small.dims[dim] = small.dims[dim].saturating_mul(ranks);
        }
        require!(small == *large, "{x} cannot give {y} with these groups");
    }
    Ok(declared.clone())
}
