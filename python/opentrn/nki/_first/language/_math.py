"""Functions of tiles. Each element-wise one is also the name of its operator for `nki.isa`."""

import builtins
import sys
from collections.abc import Callable
from math import prod as product
from typing import Any

import numpy as np

from ... import isa as nisa
from ... import language as nl
from .. import _arithmetic, _jobs, _loops, _moves, _products
from .._indices import Shape, boxes_of, whole
from .._launch import current
from .._memory import SBUF, fill_tile
from .._sites import user_frame
from .._tensor import Tensor
from .._tracer import fail
from .._types import BOOL, FLOAT32, NUMBERS, UINT8, as_dtype, is_integer, promoted, type_of_number

Function = Callable[..., Any]


def _named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = getattr(nl, name).__doc__
    # Errors and profiles name the function by its code.
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def _binary(name: str) -> Function:
    def function(x: Any, y: Any, dtype: Any = None, mask: Any = None, **_hints: Any) -> Any:
        if isinstance(x, NUMBERS) and isinstance(y, NUMBERS):
            return getattr(np, name)(x, y).item()
        return _jobs.result(_arithmetic.binary(name, x, y, dtype, mask))

    return _named(name, function)


def _unary(name: str, emit: Callable[[Any, Any], Any], keeps_integers: bool = False) -> Function:
    def function(x: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Any:
        if isinstance(x, NUMBERS) and hasattr(np, name):
            return getattr(np, name)(x).item()
        tile = _jobs.operand("x", x)
        natural = FLOAT32 if is_integer(tile.dtype) and not keeps_integers else tile.dtype
        return _jobs.result(_jobs.elementwise(tile.shape, natural, dtype, mask, [tile], emit))

    return _named(name, function)


def _activation(name: str, keeps_integers: bool = False) -> Function:
    op = getattr(nl, name)
    return _unary(name, lambda dst, x: nisa.activation(dst, op, x), keeps_integers)


def _composed(name: str, keeps_integers: bool = False) -> Function:
    function = getattr(nl, name)
    return _unary(name, lambda dst, x: nisa.tensor_copy(dst, function(x, nl.float32)), keeps_integers)


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
power = _binary("power")
mod = _binary("mod")
fmod = _binary("fmod")
maximum = _binary("maximum")
minimum = _binary("minimum")
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")

abs = _activation("abs", keeps_integers=True)
square = _activation("square", keeps_integers=True)
sign = _activation("sign", keeps_integers=True)
relu = _activation("relu", keeps_integers=True)
exp = _activation("exp")
log = _activation("log")
sqrt = _activation("sqrt")
rsqrt = _activation("rsqrt")
arctan = _activation("arctan")
tanh = _activation("tanh")
sigmoid = _activation("sigmoid")
softplus = _activation("softplus")
mish = _activation("mish")
erf = _activation("erf")
erf_dx = _activation("erf_dx")
silu = _activation("silu")
silu_dx = _activation("silu_dx")
gelu = _activation("gelu")
gelu_dx = _activation("gelu_dx")
gelu_apprx_tanh = _activation("gelu_apprx_tanh")
gelu_apprx_sigmoid = _activation("gelu_apprx_sigmoid")
reciprocal = _unary("reciprocal", nisa.reciprocal)
sin = _composed("sin")
cos = _composed("cos")
tan = _composed("tan")
floor = _composed("floor", keeps_integers=True)
ceil = _composed("ceil", keeps_integers=True)
trunc = _composed("trunc", keeps_integers=True)


def negative(x: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """`-x`."""
    return _jobs.result(_arithmetic.negation(x, dtype, mask))


def invert(x: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """`~x`."""
    return _jobs.result(_arithmetic.inversion(x, dtype, mask))


def logical_not(x: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """True where `x` is 0."""
    return _jobs.result(_arithmetic.binary("equal", _jobs.operand("x", x), 0, dtype, mask))


def copy(src: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """A copy, in SBUF unless it is assigned to PSUM."""
    return _jobs.result(_moves.copying(src, dtype, mask))


def broadcast_to(src: Any, shape: Any, **_hints: Any) -> Tensor:
    """Repeats a tile's dimensions of size 1."""
    tile = _jobs.operand("src", src)
    view = tile.broadcast_to(shape)
    if view is tile:
        return tile
    launch = current()
    if view.shape[1:] != tile.shape[1:] or launch.sites.here()[1]:
        return _jobs.result(_moves.copying(view, None))
    rows = Tensor.around(launch, view.read(), SBUF)
    # The copy across partitions is now the kernel's, which may write it.
    if block := tile.block():
        block.broadcasts = None
    return rows


def expand_dims(data: Tensor, axis: Any) -> Tensor:
    """A view with dimensions of size 1 inserted."""
    return _jobs.operand("data", data).expand_dims(axis)


def transpose(x: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """The transpose of a tile of two dimensions."""
    tile = _jobs.operand("x", x)
    if tile.ndim != 2:
        fail(f"`x` must have two dimensions, not shape {tile.shape}")
    return _jobs.result(_products.transposition(tile, dtype, mask))


def as_predicate(tile: Any) -> Any:
    """A tile of the tracer, as the unsigned integers that a predicated copy takes."""
    if tile.dtype in (nl.uint8, nl.uint16, nl.uint32):
        return tile
    flags = nl.ndarray(tile.shape, nl.uint8, nl.sbuf)
    nisa.tensor_scalar(flags, tile, nl.not_equal, 0.0)
    return flags


def _choose(dst: Any, condition: Any, x: Any, y: Any) -> None:
    chosen = as_predicate(_jobs.in_sbuf(condition))
    x = _jobs.as_type(x, dst.dtype)
    if isinstance(y, NUMBERS):
        fill_tile(dst, y)
    else:
        nisa.tensor_copy(dst, y)
    nisa.tensor_copy_predicated(dst, x, chosen)


def where(condition: Any, x: Any, y: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """`x` where `condition` is not 0, or else `y`."""
    if isinstance(condition, NUMBERS):
        condition, number = Tensor.declared(current(), SBUF, UINT8, (1, 1)), condition
        _moves.fill(condition, bool(number))
    given = {"condition": condition, "x": x, "y": y}
    values = {name: each if isinstance(each, NUMBERS) else _jobs.operand(name, each) for name, each in given.items()}
    shape: Shape = (1, 1)
    for each in values.values():
        shape = _arithmetic.common_shape(shape, each.shape) if type(each) is Tensor else shape
    types = [each.dtype for each in (values["x"], values["y"]) if type(each) is Tensor]
    types = types or [type_of_number(x), type_of_number(y)]
    sources = [_jobs.conformed(name, each, shape) if type(each) is Tensor else each for name, each in values.items()]
    job = _jobs.elementwise(shape, promoted(types[0], types[-1]), dtype, mask, sources, _choose)
    job.works_in_place = False
    return _jobs.result(job)


def dropping(data: Any, rate: Any, dtype: Any, mask: Any) -> "_jobs.Job":
    tile = _jobs.operand("data", data)
    sources = [tile, _jobs.column("rate", rate, tile.shape[0])]
    return _jobs.elementwise(
        tile.shape,
        tile.dtype,
        dtype,
        mask,
        sources,
        lambda dst, x, p: nisa.dropout(dst, _jobs.as_type(x, dst.dtype), p),
    )


def dropout(x: Any, rate: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """Zeroes each element with probability `rate`."""
    return _jobs.result(dropping(x, rate, dtype, mask))


def _reducing(name: str, op: str) -> Function:
    def function(
        x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **_hints: Any
    ) -> Any:
        return _jobs.result(_arithmetic.reduction(op, x, axis, dtype, mask, keepdims))

    return _named(name, function)


sum = _reducing("sum", "add")
prod = _reducing("prod", "multiply")
max = _reducing("max", "maximum")
min = _reducing("min", "minimum")


def all(x: Any, axis: Any, *, dtype: Any = BOOL, mask: Any = None, **_hints: Any) -> Tensor:
    """True where no element along the axes is 0."""
    flags = _jobs.computed(_arithmetic.binary("not_equal", _jobs.operand("x", x), 0, None, mask))
    return _jobs.result(_arithmetic.reduction("minimum", flags, axis, dtype, mask))


def _float_type(tile: Tensor) -> np.dtype:
    return FLOAT32 if is_integer(tile.dtype) else tile.dtype


def _averaging(tile: Tensor, axis: Any, dtype: Any, mask: Any, keepdims: bool, count: int = 0) -> "_jobs.Job":
    total = _arithmetic.reduction("add", tile, axis, FLOAT32, mask, keepdims)
    count = count or product(tile.shape[dim] for dim in _arithmetic.axes_of(tile, axis))
    return _arithmetic.binary("multiply", _jobs.computed(total), 1 / count, dtype, total.boxes)


def _in_type_of(job: "_jobs.Job", tile: Tensor, dtype: Any) -> Tensor:
    """The result of a function that works in fp32, which by default has the type of its argument."""
    if dtype is None:
        job.dtype = _float_type(tile)
    return _jobs.result(job)


def mean(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **_hints: Any) -> Tensor:
    """The mean over free dimensions."""
    tile = _jobs.operand("x", x)
    return _in_type_of(_averaging(tile, axis, dtype, mask, keepdims), tile, dtype)


def var(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **_hints: Any) -> Tensor:
    """The population variance over free dimensions."""
    tile = _jobs.operand("x", x)
    centre = _jobs.computed(_averaging(tile, axis, None, mask, True))
    squares = square(subtract(tile, centre, FLOAT32, mask), mask=mask)
    return _in_type_of(_averaging(squares, axis, dtype, mask, keepdims), tile, dtype)


def softmax(
    x: Any, axis: Any, *, dtype: Any = None, compute_dtype: Any = None, mask: Any = None, **_hints: Any
) -> Tensor:
    """The softmax over free dimensions."""
    tile = _jobs.operand("x", x)
    dtype = compute_dtype if dtype is None else dtype
    peak = max(tile, axis, dtype=FLOAT32, mask=mask, keepdims=True)
    weights = exp(subtract(tile, peak, FLOAT32, mask), mask=mask)
    scale = reciprocal(sum(weights, axis, mask=mask, keepdims=True))
    return _in_type_of(_arithmetic.binary("multiply", weights, scale, dtype, mask), tile, dtype)


def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: int,
    epsilon: float = 1e-6,
    *,
    dtype: Any = None,
    compute_dtype: Any = None,
    mask: Any = None,
    **_hints: Any,
) -> Tensor:
    """`x / sqrt(sum(x**2) / n + epsilon) * w`."""
    tile = _jobs.operand("x", x)
    dtype = compute_dtype if dtype is None else dtype
    squares = _jobs.computed(_averaging(square(tile, dtype=FLOAT32, mask=mask), axis, None, mask, True, n))
    scaled = multiply(tile, rsqrt(add(squares, epsilon)), FLOAT32, mask)
    return _in_type_of(_arithmetic.binary("multiply", scaled, w, dtype, mask), tile, dtype)


def gather_flattened(data: Any, indices: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """For each index, that element of the same partition of `data`."""
    table = _jobs.operand("data", data)
    chosen = _jobs.operand("indices", indices)
    first, end = (_jobs.one_box(boxes_of(mask, chosen.shape), chosen.shape) or whole(chosen.shape))[0]

    def emit(dst: Any, positions: Any) -> None:
        rows = _jobs.as_type(_jobs.in_sbuf(table[first:end].read()), dst.dtype)
        nisa.nc_n_gather(dst, rows, _jobs.in_sbuf(_jobs.as_type(positions, nl.uint32)))

    job = _jobs.along_rows(chosen.shape, table.dtype, dtype, mask, [chosen], emit)
    job.sources = [chosen, table]
    job.reaches_psum = job.works_in_place = False
    return _jobs.result(job)


def loop_reduce(x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """Combines `x` with what the result is assigned to. Where that holds nothing yet, it gets `x`."""
    launch = current()
    tile = _jobs.operand("x", x)
    name = _arithmetic.name_of(op)
    boxes = boxes_of(mask, tile.shape)

    def combine(dst: Tensor) -> None:
        if boxes == []:
            return
        block = None if dst.bounds or not dst.memory.on_chip else dst.checked().block()
        is_new = block is not None and block.version == 0 and dst.memory.fill is None
        reduced = None if block is None else set() if is_new else block.reduced
        key = (dst.offset, dst.shape, dst.steps)
        if reduced is None or key in reduced:
            _arithmetic.update(dst, name, tile, boxes)
        else:
            _moves.move(*_moves.matched(dst, tile, boxes))
        if block is not None and reduced is not None:
            reduced.add(key)
            block.reduced = reduced

    site, assignment = launch.sites.here()
    if assignment is not None:
        job = _jobs.Job(tile.shape, tile.dtype, dtype, (), None, lambda _: fail("assign its result at once"))
        job.assign_to = combine
        return _jobs.result(job)
    running = launch.running.get(site)
    named = user_frame(sys._getframe())[0].f_locals.get(site.variable)
    if type(named) is Tensor and named is not running and named.shape == tile.shape and not _loops.has_ended(named):
        combine(named)
        return named
    if running is None or not builtins.any(np.ravel(loop_indices)):
        running = Tensor.declared(
            launch, SBUF, as_dtype(tile.dtype if dtype is None else dtype), tile.shape, 0, site.variable
        )
        # It is there for the loop's later rounds, and for what follows the loop.
        running.memory.born = ()
    combine(running)
    launch.running[site] = running
    return running
