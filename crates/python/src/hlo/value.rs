//! `Value`: an array in a graph, with PyTorch's conventions. The second operand of an operator is
//! converted and broadcast to match the first, and an operation that changes nothing gives the
//! same object back.

use opentrn_hlo::builder::Value;
use opentrn_hlo::{
    ArrayValue, BinaryOp, Direction, ElementType, Emit, InstructionId, Literal, Op, PadDim, Shape,
    UnaryOp, pick,
};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods, PyString, PyTuple};

use super::arguments::{element_named, scalar};
use super::graph::{Callee, Graph};
use super::{malformed, refused};

#[pyclass(frozen, name = "Value", module = "opentrn._native")]
pub struct Array {
    graph: Py<Graph>,
    id: InstructionId,
}

type This<'py> = Bound<'py, Array>;

impl Array {
    pub fn new(graph: &Bound<Graph>, result: Value) -> PyResult<Self> {
        let value = graph.get().0.checked(result).map_err(refused)?;
        if value.shape().as_array().is_none() {
            return Err(malformed(format!("{} is not an array", value.shape())));
        }
        Ok(Self {
            graph: graph.clone().unbind(),
            id: value.id(),
        })
    }

    pub fn value(&self) -> Value<'_> {
        self.graph.get().0.value(self.id)
    }
}

/// The result of a formula on `this`.
fn derived<'py>(
    this: &This<'py>,
    formula: impl for<'a> FnOnce(Value<'a>) -> PyResult<Value<'a>>,
) -> PyResult<This<'py>> {
    let own = this.get();
    let result = formula(own.value());
    // This clears a refusal even if the formula then failed in another way.
    own.graph.get().0.checked(own.value()).map_err(refused)?;
    match result?.id() {
        id if id == own.id => Ok(this.clone()),
        id => {
            let graph = own.graph.clone_ref(this.py());
            Bound::new(this.py(), Array { graph, id })
        }
    }
}

/// A dimension of size 1 may grow.
fn broadcast<'a>(x: Value<'a>, dims: &[usize], dimensions: &[usize]) -> PyResult<Value<'a>> {
    let own = &x.array_shape().dims;
    if own[..] == *dims {
        return Ok(x);
    }
    if dimensions.len() != own.len() {
        let shape = x.shape();
        return Err(malformed(format!(
            "{shape} cannot be broadcast to {dims:?}"
        )));
    }
    let is_kept = |&dim: &usize| dims.get(dimensions[dim]) == Some(&own[dim]);
    let kept: Vec<_> = (0..own.len()).filter(is_kept).collect();
    Ok(x.reshape(&pick(own, &kept))
        .broadcast(dims, &pick(dimensions, &kept)))
}

fn expand<'a>(x: Value<'a>, dims: &[usize]) -> PyResult<Value<'a>> {
    let last = dims.len().saturating_sub(x.rank())..dims.len();
    broadcast(x, dims, &Vec::from_iter(last))
}

/// `array` as a value of the graph that `x` is in.
fn beside<'a>(x: Value<'a>, array: &Array) -> PyResult<Value<'a>> {
    match std::ptr::eq(x.graph(), &array.graph.get().0) {
        true => Ok(x.graph().value(array.id)),
        false => Err(malformed("a value belongs to another computation")),
    }
}

/// An array or a number, with the shape of `x`.
fn like<'a>(x: Value<'a>, other: &Bound<PyAny>) -> PyResult<Value<'a>> {
    let other = match other.cast::<Array>() {
        Ok(array) => beside(x, array.get())?.convert(x.element()),
        Err(_) => x.graph().constant(scalar(other, x.element())?),
    };
    expand(other, &x.array_shape().dims)
}

fn binary_named(name: &str) -> PyResult<BinaryOp> {
    BinaryOp::from_name(name).ok_or_else(|| malformed(format!("{name:?} is no binary operation")))
}

/// The operation that means `op` for this type.
fn spelt(op: BinaryOp, element: ElementType) -> BinaryOp {
    match (element, op) {
        (ElementType::Pred, BinaryOp::Add | BinaryOp::Maximum) => BinaryOp::Or,
        (ElementType::Pred, BinaryOp::Multiply | BinaryOp::Minimum) => BinaryOp::And,
        _ => op,
    }
}

fn combined<'a>(op: BinaryOp, x: Value<'a>, y: Value<'a>) -> Value<'a> {
    x.binary(spelt(op, x.element()), y)
}

fn binary<'py>(this: &This<'py>, op: BinaryOp, other: &Bound<PyAny>) -> PyResult<This<'py>> {
    derived(this, |x| Ok(combined(op, x, like(x, other)?)))
}

fn reflected<'py>(this: &This<'py>, op: BinaryOp, other: &Bound<PyAny>) -> PyResult<This<'py>> {
    derived(this, |x| Ok(combined(op, like(x, other)?, x)))
}

fn compare<'py>(this: &This<'py>, how: Direction, other: &Bound<PyAny>) -> PyResult<This<'py>> {
    derived(this, |x| Ok(x.compare(how, like(x, other)?)))
}

/// The scalar that `op` leaves any element of `x` unchanged with.
fn identity(x: Value, op: BinaryOp) -> PyResult<Value> {
    // `Literal::scalar` takes an infinity to an integer type's bound.
    let number = match op {
        BinaryOp::Add => 0.0,
        BinaryOp::Multiply => 1.0,
        BinaryOp::Maximum if x.element() == ElementType::Pred => 0.0,
        BinaryOp::Maximum => f64::NEG_INFINITY,
        BinaryOp::Minimum => f64::INFINITY,
        _ => return Err(malformed(format!("{op} is no reduction"))),
    };
    Ok(x.graph().constant(Literal::scalar(x.element(), number)))
}

/// The dimensions stay, with size 1.
fn reduce<'a>(x: Value<'a>, op: BinaryOp, dimensions: &[usize]) -> PyResult<Value<'a>> {
    Ok(match dimensions {
        [] => x,
        _ => x.reduced(spelt(op, x.element()), identity(x, op)?, dimensions),
    })
}

fn size_of_dimension(x: Value, dimension: usize) -> PyResult<usize> {
    let size = x.array_shape().dims.get(dimension).copied();
    size.ok_or_else(|| malformed(format!("{} has no dimension {dimension}", x.shape())))
}

#[pymethods]
impl Array {
    fn __add__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Add, other)
    }

    fn __sub__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Subtract, other)
    }

    fn __mul__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Multiply, other)
    }

    fn __truediv__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Divide, other)
    }

    fn __and__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::And, other)
    }

    fn __or__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Or, other)
    }

    fn __xor__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Xor, other)
    }

    fn maximum<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Maximum, other)
    }

    fn minimum<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        binary(slf, BinaryOp::Minimum, other)
    }

    fn __radd__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        reflected(slf, BinaryOp::Add, other)
    }

    fn __rsub__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        reflected(slf, BinaryOp::Subtract, other)
    }

    fn __rmul__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        reflected(slf, BinaryOp::Multiply, other)
    }

    fn __rtruediv__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        reflected(slf, BinaryOp::Divide, other)
    }

    fn __lt__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Lt, other)
    }

    fn __le__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Le, other)
    }

    fn __gt__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Gt, other)
    }

    fn __ge__<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Ge, other)
    }

    fn eq<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Eq, other)
    }

    fn ne<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        compare(slf, Direction::Ne, other)
    }

    fn __hash__(slf: &Bound<Self>) -> usize {
        slf.as_ptr().addr()
    }

    fn __repr__(&self) -> String {
        format!("<Value {}: {}>", self.id.index(), self.value().shape())
    }

    #[getter]
    fn graph(&self, py: Python) -> Py<Graph> {
        self.graph.clone_ref(py)
    }

    #[getter]
    fn element<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        PyString::intern(py, self.value().element().name())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.value().array_shape().dims)
    }

    #[getter]
    fn rank(&self) -> usize {
        self.value().rank()
    }

    /// The shape, with another size in one dimension.
    fn resized<'py>(
        &self,
        py: Python<'py>,
        dimension: usize,
        size: usize,
    ) -> PyResult<Bound<'py, PyTuple>> {
        size_of_dimension(self.value(), dimension)?;
        let mut dims = self.value().array_shape().dims.clone();
        dims[dimension] = size;
        PyTuple::new(py, dims)
    }

    fn like<'py>(slf: &Bound<'py, Self>, other: &Bound<'py, PyAny>) -> PyResult<This<'py>> {
        derived(slf, |x| like(x, other))
    }

    fn to<'py>(slf: &Bound<'py, Self>, element: &str) -> PyResult<This<'py>> {
        derived(slf, |x| Ok(x.convert(element_named(element)?)))
    }

    /// In the type that PyTorch computes in.
    fn widened<'py>(slf: &Bound<'py, Self>) -> PyResult<This<'py>> {
        derived(slf, |x| {
            let is_narrow = x.element().is_float() && x.element().bytes() < 4;
            Ok(if is_narrow { x.f32() } else { x })
        })
    }

    fn unary<'py>(slf: &Bound<'py, Self>, op: &str) -> PyResult<This<'py>> {
        let unknown = || malformed(format!("{op:?} is no unary operation"));
        let op = UnaryOp::from_name(op).ok_or_else(unknown)?;
        derived(slf, |x| Ok(x.unary(op)))
    }

    fn binary<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        other: &Bound<'py, PyAny>,
    ) -> PyResult<This<'py>> {
        binary(slf, binary_named(op)?, other)
    }

    fn __neg__<'py>(slf: &Bound<'py, Self>) -> PyResult<This<'py>> {
        derived(slf, |x| Ok(x.unary(UnaryOp::Negate)))
    }

    fn __invert__<'py>(slf: &Bound<'py, Self>) -> PyResult<This<'py>> {
        derived(slf, |x| Ok(x.unary(UnaryOp::Not)))
    }

    /// This array where `condition` holds.
    #[pyo3(name = "where")]
    fn select<'py>(
        slf: &Bound<'py, Self>,
        condition: &Bound<'py, Self>,
        otherwise: &Bound<'py, PyAny>,
    ) -> PyResult<This<'py>> {
        derived(slf, |x| {
            let condition = expand(beside(x, condition.get())?, &x.array_shape().dims)?;
            Ok(like(x, otherwise)?.replace(condition, x))
        })
    }

    /// `dimensions` says where each of ours goes. One of size 1 may grow.
    fn broadcast<'py>(
        slf: &Bound<'py, Self>,
        shape: Vec<usize>,
        dimensions: Vec<usize>,
    ) -> PyResult<This<'py>> {
        derived(slf, |x| broadcast(x, &shape, &dimensions))
    }

    fn expand<'py>(slf: &Bound<'py, Self>, shape: Vec<usize>) -> PyResult<This<'py>> {
        derived(slf, |x| expand(x, &shape))
    }

    fn reshape<'py>(slf: &Bound<'py, Self>, shape: Vec<usize>) -> PyResult<This<'py>> {
        derived(slf, |x| Ok(x.reshape(&shape)))
    }

    fn transpose<'py>(slf: &Bound<'py, Self>, order: Vec<usize>) -> PyResult<This<'py>> {
        derived(slf, |x| {
            Ok(if order.is_sorted() {
                x
            } else {
                x.transpose(&order)
            })
        })
    }

    /// Undoes `transpose(order)`.
    fn scattered_to<'py>(slf: &Bound<'py, Self>, order: Vec<usize>) -> PyResult<This<'py>> {
        let mut inverse = Vec::from_iter(0..order.len());
        inverse.sort_by_key(|&dim| order[dim]);
        Self::transpose(slf, inverse)
    }

    fn slice<'py>(
        slf: &Bound<'py, Self>,
        dimension: usize,
        part: &Bound<'py, PyRange>,
    ) -> PyResult<This<'py>> {
        derived(slf, |x| match part.len()? {
            count if count == size_of_dimension(x, dimension)? => Ok(x),
            0 => Ok(x.slice(dimension, 0..0)),
            count => {
                let start = usize::try_from(part.start()?)?;
                let stride = usize::try_from(part.step()?)?;
                Ok(x.every(dimension, start, stride, count))
            }
        })
    }

    fn reverse<'py>(slf: &Bound<'py, Self>, dimensions: Vec<usize>) -> PyResult<This<'py>> {
        derived(slf, |x| Ok(x.reverse(&dimensions)))
    }

    /// Takes what goes before, after and between the elements, for the last so many dimensions.
    #[pyo3(signature = (edges, fill=None))]
    fn pad<'py>(
        slf: &Bound<'py, Self>,
        edges: Vec<[i64; 3]>,
        fill: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<This<'py>> {
        derived(slf, |x| {
            if edges.iter().all(|&edge| edge == [0; 3]) {
                return Ok(x);
            }
            let mut padding = vec![PadDim::default(); x.rank().saturating_sub(edges.len())];
            for [low, high, interior] in edges {
                let interior = usize::try_from(interior)?;
                padding.push(PadDim {
                    low,
                    high,
                    interior,
                });
            }
            let fill = match fill {
                Some(number) => scalar(number, x.element())?,
                None => Literal::scalar(x.element(), 0.0),
            };
            let operands = [x, x.graph().constant(fill)];
            x.graph()
                .infer(Op::Pad(padding), &Shape::Token, &operands)
                .map_err(refused)
        })
    }

    /// The identity of `op`, and the computation that applies it.
    fn reducer(&self, py: Python, op: &str) -> PyResult<(Array, Callee)> {
        let x = self.value();
        let op = binary_named(op)?;
        let start = identity(x, op)?;
        let id = x
            .graph()
            .reducer(Some(spelt(op, x.element())), x.element())
            .map_err(refused)?;
        let caller = self.graph.clone_ref(py);
        Ok((
            Array::new(self.graph.bind(py), start)?,
            Callee { caller, id },
        ))
    }

    /// The dimensions stay, with size 1.
    fn reduce<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        dimensions: Vec<usize>,
    ) -> PyResult<This<'py>> {
        derived(slf, |x| reduce(x, binary_named(op)?, &dimensions))
    }

    fn mean<'py>(slf: &Bound<'py, Self>, dimensions: Vec<usize>) -> PyResult<This<'py>> {
        derived(slf, |x| {
            let sum = reduce(x, BinaryOp::Add, &dimensions)?;
            let count = x.count().checked_div(sum.count()).unwrap_or(1);
            Ok(sum.binary(BinaryOp::Divide, count))
        })
    }
}
