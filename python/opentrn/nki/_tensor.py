"""Tensors, which are strided views of memory.

The class is native, so that a view costs one small object. Here it gets the methods that deal with Python's own values.
"""

from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple, NoReturn, TypeVar

from ._core import NkiTensor, advise, assign, compute
from ._errors import fail, renamed
from ._object import NKIObject
from ._status import partial
from ._trace import active, needs_generation

Method = TypeVar("Method", bound=Callable[..., Any])


class DynamicSlice(NamedTuple):
    start: Any
    size: int


def _compared(sign: str, function: str, other: object) -> Any:
    """Kernels write `x == None` for `x is None`, and that is left to Python."""
    if isinstance(other, Number | list | tuple) or hasattr(other, "__array__"):
        fail(f"`{sign}` needs values that are not known while the kernel is traced; use nl.{function}, or `is`")
    return NotImplemented


class RunTimeValue(NKIObject):
    """What only the running program knows, and may serve as an index. A tensor behaves in the same way."""

    def __eq__(self, other: object) -> bool:
        return _compared("==", "equal", other)

    def __ne__(self, other: object) -> bool:
        return _compared("!=", "not_equal", other)

    __hash__ = NKIObject.__hash__
    _is_run_time = True
    # With a NumPy value on the left, the operator is still ours.
    __array_ufunc__ = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        """NumPy would wrap it as one object, and `np.dot` of two would then multiply element by element."""
        fail("NumPy needs values that are not known while the kernel is traced; use the functions of nki.language")


def _method(function: Method) -> Method:
    setattr(NkiTensor, function.__name__, function)
    return function


@_method
def __bool__(self: NkiTensor) -> bool:
    # Public kernels test in this way whether an optional argument, or an object's optional field, was given.
    if (trace := active.get()) is not None:
        is_whole_in_hbm = not self._on_chip and self.size > 1 and trace.has_own_shape(self)
        if is_whole_in_hbm or id(self) in trace.fields:
            advise("a tensor is always true, whatever it holds; write `is not None`")
            return True
    fail(
        "a tensor's values are not known while the kernel is traced, so it is neither true nor false; use "
        "nl.where to choose by them, or `is not None` for an optional argument"
    )


@_method
def __iter__(self: NkiTensor) -> Iterator[NkiTensor]:
    return (self[n] for n in range(self.shape[0]))


@_method
def __setitem__(self: NkiTensor, key: Any, value: Any) -> None:
    """Copies a tensor, or a number, into a part of this one."""
    assign(self[key], value)


@_method
def __copy__(self: NkiTensor) -> NkiTensor:
    """A view never changes, and a copy of one is the same memory."""
    return self


@_method
def __deepcopy__(self: NkiTensor, _copies: Any) -> NkiTensor:
    return self


_native_ap = NkiTensor.ap


@_method
@partial("`partition_axes` is not supported")
def ap(
    self: NkiTensor,
    pattern: Sequence[Sequence[int]],
    offset: int | None = None,
    scalar_offset: Any = None,
    vector_offset: NkiTensor | None = None,
    indirect_dim: int | None = 0,
    dtype: Any = None,
    partition_axes: Any = None,
) -> NkiTensor:
    """A view by `[stride, count]` pairs, which starts `offset` elements after this one."""
    if partition_axes is not None:
        fail("`partition_axes` is not supported; take each run of partitions with an instruction of its own")
    return _native_ap(self, pattern, offset, scalar_offset, vector_offset, indirect_dim, dtype)


@_method
def indirect(self: NkiTensor, index: NkiTensor, num_elem: int | None = None) -> NkiTensor:
    """On trn3: the elements at offsets that are interleaved across each group of partitions of `index`."""
    needs_generation(4)
    return self._indirect(index, num_elem)


@_method
def rearrange(
    self: NkiTensor, src_pattern: Sequence[Any], dst_pattern: Sequence[Any], fixed_sizes: dict[str, int] | None = None
) -> NkiTensor:
    """Splits, reorders and merges named dimensions, as einops does."""
    before, after = ([(g,) if isinstance(g, str) else g for g in side] for side in (src_pattern, dst_pattern))
    names, wanted = ([name for group in side for name in group] for side in (before, after))
    if len(before) != self.ndim or sorted(names) != sorted(wanted) or len(set(names)) != len(names):
        fail(f"the patterns must name each of the {self.ndim} dimensions, and the same ones, once")
    view = self
    for dim, group in reversed(list(enumerate(before))):
        view = view.reshape_dim(dim, [(fixed_sizes or {}).get(name, -1) for name in group])
    view = view.permute([names.index(name) for name in wanted])
    for dim, group in enumerate(after):
        view = view.flatten_dims(dim, dim + len(group) - 1) if len(group) > 1 else view
    return view


def _add_operator(stem: str, code: str) -> None:
    """The three methods of one of Python's operators. `code` is its name in the IR, and in `nl`."""

    def forward(self: NkiTensor, other: Any) -> NkiTensor:
        return compute(code, self, other, None, True)

    def reflected(self: NkiTensor, other: Any) -> NkiTensor:
        return compute(code, other, self, None, True)

    def in_place(self: NkiTensor, other: Any) -> NkiTensor:
        result = compute(code, self, other, None, True)
        if result.dtype._kind == "float" and self.dtype._kind == "int":
            fail(f"the result is {result.dtype}, which a tile of {self.dtype} cannot take in place")
        assign(self, result)
        return self

    for prefix, method in (("", forward), ("r", reflected), ("i", in_place)):
        setattr(NkiTensor, f"__{prefix}{stem}__", renamed(method, code))


for _stem, _code in (("add", "add"), ("sub", "subtract"), ("mul", "multiply"), ("truediv", "divide")):
    _add_operator(_stem, _code)
for _name in ("__eq__", "__ne__", "__array__", "__array_ufunc__"):
    setattr(NkiTensor, _name, vars(RunTimeValue)[_name])
# Examples in NKI's reference treat a tensor as a grid of one tile.
setattr(NkiTensor, "data", property(lambda self: self))  # noqa: B010
setattr(NkiTensor, "reinterpret_cast", NkiTensor.view)  # noqa: B010  To a type checker it is declared already.
