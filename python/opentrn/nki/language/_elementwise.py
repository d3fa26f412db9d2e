"""Element-wise functions that return a new tile. Each is also the name of its operator for `nki.isa`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core, isa
from .._core import NkiTensor, apply, combine, common_shape, compute, in_sbuf, like, on_chip, promoted, spread, tile
from .._dtypes import float32, uint8
from .._errors import fail, renamed
from .._numbers import is_number
from .._status import composed
from ..isa._activation import FUNCTIONS, log1p_of
from ..isa._common import ARITHMETIC, BITWISE
from ._memory import full


def _named(name: str, summary: str, how: str, function: Callable[..., NkiTensor]) -> Callable[..., NkiTensor]:
    function.__doc__ = summary
    return composed(how)(renamed(function, name))


def _tiles(**operands: Any) -> list[NkiTensor]:
    tiles = {name: value for name, value in operands.items() if not is_number(value)}
    on_chip(**tiles)
    return [*tiles.values()]


def _spread(x: Any, shape: list[int]) -> Any:
    return x if is_number(x) else spread(x, shape)


def _binary(name: str, summary: str, code: str = "") -> Callable[..., NkiTensor]:
    code = code or {**ARITHMETIC, **BITWISE}[name]

    def function(x: Any, y: Any, dtype: Any = None) -> NkiTensor:
        return compute(code, x, y, dtype, True)

    return _named(name, summary, "`tensor_tensor` or `tensor_scalar`", function)


def _unary(name: str, summary: str) -> Callable[..., NkiTensor]:
    code = FUNCTIONS[name]

    def function(x: NkiTensor, dtype: Any = None) -> NkiTensor:
        return _core.unary(code, x, dtype)

    return _named(name, summary, "`activate`", function)


def _operator_only(name: str, summary: str) -> Callable[..., NkiTensor]:
    def function(*operands: Any) -> NkiTensor:
        fail("it only names an operator for nki.isa, and cannot be called")

    return _named(name, summary, "only the name of an operator", function)


add = _binary("add", "`x + y`.")
subtract = _binary("subtract", "`x - y`.")
multiply = _binary("multiply", "`x * y`.")
divide = _binary("divide", "`x / y`.", "divide")
power = _binary("power", "`x ** y`.", "pow")
fmod = _binary("fmod", "The remainder of `x / y`, with the sign of `x`.", "mod")
maximum = _binary("maximum", "The larger of `x` and `y`.")
minimum = _binary("minimum", "The smaller of `x` and `y`.")
abs_max = _binary("abs_max", "On trn3: the one of larger magnitude, with its sign.")
abs_min = _binary("abs_min", "On trn3: the one of smaller magnitude, with its sign.")
equal = _binary("equal", "1 where `x == y`, or else 0.")
not_equal = _binary("not_equal", "1 where `x != y`, or else 0.")
less = _binary("less", "1 where `x < y`, or else 0.")
less_equal = _binary("less_equal", "1 where `x <= y`, or else 0.")
greater = _binary("greater", "1 where `x > y`, or else 0.")
greater_equal = _binary("greater_equal", "1 where `x >= y`, or else 0.")
logical_and = _binary("logical_and", "1 where neither is 0.")
logical_or = _binary("logical_or", "1 where either is not 0.")
logical_xor = _binary("logical_xor", "1 where just one is not 0.")
bitwise_and = _binary("bitwise_and", "`x & y`.")
bitwise_or = _binary("bitwise_or", "`x | y`.")
bitwise_xor = _binary("bitwise_xor", "`x ^ y`.")
left_shift = _binary("left_shift", "`x << y`.")
right_shift = _binary("right_shift", "`x >> y`, filling with zeros.")

abs = _unary("abs", "The magnitude.")
square = _unary("square", "`x * x`.")
sign = _unary("sign", "-1, 0 or 1.")
exp = _unary("exp", "The exponential.")
log = _unary("log", "The natural logarithm, from 2**-64 to 2**64.")
sqrt = _unary("sqrt", "The square root, from 2**-116 to 2**118.")
reciprocal = _unary("reciprocal", "`1 / x`, for magnitudes from 2**-42 to 2**42. `nisa.reciprocal` takes any.")
arctan = _unary("arctan", "The inverse tangent, from -pi / 2 to pi / 2.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
relu = _unary("relu", "`max(x, 0)`.")
softplus = _unary("softplus", "`log(1 + exp(x))`.")
mish = _unary("mish", "`x * tanh(softplus(x))`.")
erf = _unary("erf", "The error function.")
erf_dx = _unary("erf_dx", "The derivative of `erf`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
silu_dx = _unary("silu_dx", "The derivative of `silu`.")
gelu = _unary("gelu", "GELU, in its exact form.")
gelu_dx = _unary("gelu_dx", "The derivative of `gelu`.")
gelu_apprx_tanh = _unary("gelu_apprx_tanh", "GELU, approximated with `tanh`.")
gelu_apprx_sigmoid = _unary("gelu_apprx_sigmoid", "`x * sigmoid(1.702 * x)`.")
gelu_apprx_sigmoid_dx = _unary("gelu_apprx_sigmoid_dx", "The derivative of `gelu_apprx_sigmoid`.")

average = _operator_only("average", "The mean, for `tensor_partition_reduce`.")
prelu = _operator_only("prelu", "ReLU with a slope below zero, for `activate2`.")
bypass = _operator_only("bypass", "Leaves a step out.")


@composed("`copy` or `cast`")
def copy(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A copy in SBUF."""
    return _core.duplicate(x, dtype)


@composed("`tensor_scalar` on the GpSimd Engine")
def rsqrt(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """`1 / sqrt(x)`, of any tile in SBUF."""
    result = like(x, dtype)
    in_sbuf("it runs on the GpSimd Engine; nisa.activation with nl.rsqrt can read PSUM", x=x)
    apply(result, x, ("rsqrt", 0, False), engine="gpsimd")
    return result


@composed("`tensor_scalar`")
def negative(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """`-x`."""
    return compute("multiply", x, -1, dtype)


@composed("`tensor_scalar_bits`")
def invert(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """`~x`."""
    return compute("xor", x, -1, dtype)


@composed("`tensor_scalar`")
def logical_not(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """1 where `x` is 0."""
    return compute("eq", x, 0, dtype)


@composed("`fmod`, and a correction where the signs differ")
def mod(x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    """The remainder of `x / y`, with the sign of `y`."""
    rest = compute("mod", x, y, float32, is_the_kernels=True)
    direction = float(np.sign(y)) if is_number(y) else sign(y, float32)
    wrong = compute("lt", compute("multiply", rest, direction), 0.0)
    return compute("add", rest, compute("multiply", wrong, y, float32), dtype or promoted(_tiles(x=x, y=y)))


@composed("`copy`, `copy_predicated`")
def where(condition: NkiTensor, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    """`x` where `condition` is not 0, or else `y`."""
    on_chip(condition=condition)
    tiles = _tiles(condition=condition, x=x, y=y)
    shape = common_shape(tiles)
    dtype = dtype or promoted(tiles[1:] or tiles)
    result = full(shape, y, dtype) if is_number(y) else copy(_spread(y, shape), dtype)
    chosen = x if is_number(x) or x.dtype is result.dtype else copy(x, dtype)
    isa.tensor_copy_predicated(result, _spread(chosen, shape), _spread(compute("ne", condition, 0, uint8), shape))
    return result


def _truncated(x: NkiTensor) -> NkiTensor:
    # From 2**23 on every fp32 is whole, and adding 2**23 to a smaller one rounds it.
    magnitude = like(x, float32)
    whole = tile(x.shape)
    apply(magnitude, x, ("abs", 0, False), ("min", 2.0**23, False))
    apply(whole, magnitude, ("add", 2.0**23, False), ("subtract", 2.0**23, False))
    combine(whole, whole, compute("gt", whole, magnitude), "subtract")
    return compute("subtract", x, compute("multiply", compute("subtract", magnitude, whole), sign(x, float32)), float32)


@composed("`tensor_scalar`, `tensor_tensor`")
def trunc(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Rounds toward zero."""
    return copy(_truncated(x), dtype or x.dtype)


@composed("`tensor_scalar`, `tensor_tensor`")
def floor(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Rounds down."""
    whole = _truncated(x)
    return compute("subtract", whole, compute("gt", whole, x), dtype or x.dtype)


@composed("`tensor_scalar`, `tensor_tensor`")
def ceil(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Rounds up."""
    whole = _truncated(x)
    return compute("add", whole, compute("lt", whole, x), dtype or x.dtype)


@composed("`dropout`")
def dropout(x: NkiTensor, rate: Any, dtype: Any = None) -> NkiTensor:
    """Zeroes each element with probability `rate`."""
    result = like(x, dtype)
    isa.dropout(result, x if result.dtype is x.dtype else copy(x, dtype), rate)
    return result


@composed("`activate`, and a series near 0")
def log1p(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """On trn3: `log(1 + x)`, exact for small `x` too."""
    on_chip(x=x)
    return copy(log1p_of(copy(x, float32)), dtype or x.dtype)
