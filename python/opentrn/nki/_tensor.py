"""Tensors, which are strided views of storage."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from numbers import Number
from typing import Any, NamedTuple, NoReturn

from ._dtypes import DType, as_dtype
from ._errors import fail
from ._layout import Shape, as_loops, as_shape, dense, inferred, integer, merged, regrouped
from ._object import NKIObject
from ._trace import PSUM, SBUF, MemoryRegion, Storage, advise, needs_generation, not_portable


class RunTimeValue(NKIObject):
    """What only the running program knows, and may serve as an index."""

    def __eq__(self, other: object) -> bool:
        return self._compared("==", "equal", other)

    def __ne__(self, other: object) -> bool:
        return self._compared("!=", "not_equal", other)

    __hash__ = NKIObject.__hash__
    # With a NumPy value on the left, the operator is still ours.
    __array_ufunc__ = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        """NumPy would wrap it as one object, and `np.dot` of two would then multiply element by element."""
        fail("NumPy needs values that are not known while the kernel is traced; use the functions of nki.language")

    def _compared(self, sign: str, function: str, other: object) -> Any:
        """Kernels write `x == None` for `x is None`, and that is left to Python."""
        if isinstance(other, Number | list | tuple) or hasattr(other, "__array__"):
            fail(f"`{sign}` needs values that are not known while the kernel is traced; use nl.{function}, or `is`")
        return NotImplemented


class DynamicSlice(NamedTuple):
    start: Any
    size: int


class Indirection(NamedTuple):
    kind: str
    """`scalar`: one offset. `vector`: one for each row. `elements`: one for each element, by `.indirect()`."""
    index: Any
    step_bytes: int


def _operator(name: str, reflected: bool = False) -> Callable[["NkiTensor", Any], "NkiTensor"]:
    def apply(self: "NkiTensor", other: Any) -> "NkiTensor":
        from . import language

        return getattr(language, name)(*((other, self) if reflected else (self, other)))

    return apply


def _in_place(name: str) -> Callable[["NkiTensor", Any], "NkiTensor"]:
    def apply(self: "NkiTensor", other: Any) -> "NkiTensor":
        result = _operator(name)(self, other)
        if result.dtype._kind == "float" and self.dtype._kind == "int":
            fail(f"the result is {result.dtype}, which a tile of {self.dtype} cannot take in place")
        self[...] = result
        return self

    return apply


_slice = slice


class NkiTensor(RunTimeValue):
    """A view of SBUF, PSUM or HBM. On the chip, dimension 0 runs over partitions."""

    shape: Shape
    dtype: DType
    _storage: Storage
    # In elements, except that on the chip the first counts partitions.
    _steps: Shape
    _partition: int
    # In elements, within a partition.
    _start: int
    _indirection: Indirection | None
    # A pattern may leave its storage as long as no instruction uses that part.
    _may_overrun = False
    _is_recast = False

    def __init__(self, shape: Any, dtype: Any, storage: Any, buffer: Any = SBUF, name: str = "") -> None:
        self.shape = as_shape(shape)
        self.dtype = as_dtype(dtype)
        self._storage = storage
        self.buffer = buffer if type(buffer) is MemoryRegion else MemoryRegion(buffer)
        self.name = name
        self._on_chip = self.buffer is SBUF or self.buffer is PSUM
        self._steps = (1, *dense(self.shape[1:])) if self._on_chip else dense(self.shape)
        self._partition = 0
        self._start = 0
        self._indirection = None

    def _view(self, shape: Sequence[int], steps: Sequence[int], moved: int = 0) -> "NkiTensor":
        view = object.__new__(NkiTensor)
        view.__dict__ = self.__dict__.copy()
        view.shape = tuple(shape)
        view._steps = tuple(steps)
        view._start = self._start + moved
        return view

    def _direct(self) -> "NkiTensor":
        """The view at index 0."""
        view = self._view(self.shape, self._steps)
        view._indirection = None
        return view

    def _indexed(self, kind: str, index: Any, step: int) -> "NkiTensor":
        if self._indirection is not None:
            fail("the view has a run-time index already, and can have only one")
        if not isinstance(index, RunTimeValue if kind == "scalar" else NkiTensor):
            fail(f"a run-time index must be a tensor{' or a register' * (kind == 'scalar')}, not {index!r}")
        if isinstance(index, NkiTensor) and index.buffer is not SBUF:
            fail(f"a run-time index must be in SBUF, not in {index.buffer.name.upper()}")
        view = self._view(self.shape, self._steps)
        view._indirection = Indirection(kind, index, step * self.dtype.itemsize)
        return view

    def _axis(self, dim: int, extra: int = 0, free: bool = False) -> int:
        dim = integer(dim, "a dimension")
        rank = len(self.shape) + extra
        if not -rank <= dim < rank:
            fail(f"a tensor of shape {self.shape} has no dimension {dim}")
        if free and dim % rank == 0 and self._keeps_first():
            fail("dimension 0 runs over partitions, and cannot be changed in this way")
        return dim % rank

    def _keeps_first(self) -> bool:
        return self._on_chip or (self._indirection is not None and self._indirection.kind == "vector")

    def _replaced(self, first: int, end: int, shape: Sequence[int], steps: Sequence[int]) -> "NkiTensor":
        old = self.shape
        old_steps = self._steps
        return self._view((*old[:first], *shape, *old[end:]), (*old_steps[:first], *steps, *old_steps[end:]))

    @property
    def _row(self) -> int:
        """Elements in one partition of the storage."""
        return prod(self.shape[1:]) if self._storage is None else self._storage.bytes // self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        return (self._steps[0] * self._row, *self._steps[1:]) if self._on_chip else self._steps

    @property
    def offset(self) -> int:
        return self._partition * self._row + self._start

    def __repr__(self) -> str:
        return f"NkiTensor(shape={self.shape}, dtype={self.dtype}, buffer={self.buffer.value})"

    def __bool__(self) -> bool:
        # Public kernels test in this way whether an optional argument, or an object's optional field, was given.
        storage = self._storage
        is_whole_in_hbm = not self._on_chip and self.size > 1 and storage and self.shape == storage.shape
        if is_whole_in_hbm or (storage and id(self) in storage.trace.fields):
            advise("a tensor is always true, whatever it holds; write `is not None`")
            return True
        fail(
            "a tensor's values are not known while the kernel is traced, so it is neither true nor false; use "
            "nl.where to choose by them, or `is not None` for an optional argument"
        )

    def __iter__(self) -> Iterator["NkiTensor"]:
        return (self[n] for n in range(self.shape[0]))

    def get_pattern(self) -> list[list[int]]:
        """The view as `[stride, count]` pairs."""
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def is_contiguous(self) -> bool:
        """Whether it covers its storage in row-major order; on the chip, within each partition."""
        loops = merged(zip(self.shape[self._on_chip :], self._steps[self._on_chip :], strict=True))
        return not loops or (len(loops) == 1 and loops[0][1] == 1)

    def is_indirect(self) -> bool:
        """Whether it has a run-time index."""
        return self._indirection is not None

    def __getitem__(self, key: Any) -> "NkiTensor":
        """Indexes with integers, slices, `...`, `None`, `nl.ds` and one run-time value."""
        keys = key if type(key) is tuple else (key,)
        old = self.shape
        old_steps = self._steps
        shape: list[int] = []
        steps: list[int] = []
        dim = moved = rows = 0
        dynamic = None
        for part in keys:
            if part is Ellipsis:
                end = len(old) - sum(later is not None for later in keys[keys.index(...) + 1 :])
                shape += old[dim:end]
                steps += old_steps[dim:end]
                dim = max(dim, end)
                continue
            if part is None:
                self._axis(len(shape), len(keys), free=True)
                shape.append(1)
                steps.append(0)
                continue
            if dim >= len(old):
                fail(f"a tensor of shape {old} takes at most {len(old)} indices")
            size = old[dim]
            step = old_steps[dim]
            stride = 1
            count: int | None
            if type(part) is _slice:
                try:
                    start, stop, stride = part.indices(size)
                except (TypeError, ValueError):
                    fail(f"{part} needs integers and a step that is not 0; use nl.ds for a run-time start")
                count = len(range(start, stop, stride))
            else:
                start, count = part if type(part) is DynamicSlice else (part, None)
                if isinstance(start, RunTimeValue):
                    if dynamic is not None:
                        fail("a view can have only one run-time index")
                    dynamic = (start, old_steps[self._axis(dim, free=True)])
                    start = 0
                elif type(start) is not int:
                    start = integer(start, "an index")
                if not (-size <= start < size if count is None else 0 <= start <= start + count <= size):
                    fail(f"{part} is out of range for dimension {dim} of shape {old}")
                start += size if start < 0 else 0
            if self._indirection is not None and count != size and self._follows_index(dim):
                fail(f"dimension {dim} follows a run-time index, and cannot be sliced")
            if dim == 0 and self._on_chip:
                rows = start * step
                count = 1 if count is None else count
            else:
                moved += start * step
            if count is not None:
                shape.append(count)
                steps.append(step * stride)
            dim += 1
        shape += old[dim:]
        steps += old_steps[dim:]
        if len(shape) <= self._on_chip:
            shape.append(1)
            steps.append(1)
        view = self._view(shape, steps, moved)
        view._partition += rows
        return view if dynamic is None else view._indexed("scalar", *dynamic)

    def _follows_index(self, dim: int) -> bool:
        kind = self._indirection and self._indirection.kind
        return kind == "elements" or (kind == "vector" and dim == 0)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Copies a tensor, or a number, into a part of this one."""
        from .language._memory import assign

        assign(self[key], value)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> "NkiTensor":
        """Slices one dimension."""
        dim = self._axis(dim)
        (start, end, step) = as_shape((start, end, step))
        if not (0 <= start < end <= self.shape[dim] and step >= 1):
            fail(f"{start}:{end}:{step} is out of range for dimension {dim} of shape {self.shape}")
        return self[(_slice(None),) * dim + (_slice(start, end, step),)]

    def select(self, dim: int, index: Any) -> "NkiTensor":
        """Takes one position of a dimension, by an integer or a run-time value."""
        if not isinstance(index, RunTimeValue) and integer(index, "an index") < 0:
            fail(f"the index must not be negative, but is {index}")
        return self[(_slice(None),) * self._axis(dim) + (index,)]

    def vector_select(self, dim: int, vector_offset: "NkiTensor") -> "NkiTensor":
        """Takes, for each partition, the row of an HBM tensor that its index names."""
        if dim != 0 or self._on_chip:
            fail("it selects along dimension 0 of a tensor in HBM")
        if self._is_recast:
            not_portable("recast-select")
        view = self._indexed("vector", vector_offset, self._steps[0])
        view.shape = (vector_offset.shape[0], *self.shape[1:])
        return view

    def indirect(self, index: "NkiTensor", num_elem: int | None = None) -> "NkiTensor":
        """On trn3: the elements at offsets that are listed down each group of partitions of `index`."""
        needs_generation(4)
        view = self._indexed("elements", index, 1)
        if not self._on_chip or index.ndim != 2 or index.shape[0] != self.shape[0]:
            fail("the tensor must be on the chip, and the index have two dimensions and as many partitions")
        count = index.size if num_elem is None else integer(num_elem, "`num_elem`")
        if count < 1:
            fail(f"`num_elem` must be positive, not {count}")
        view.shape = (self.shape[0], count)
        view._steps = (1, 1)
        return view

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        """Reorders the dimensions."""
        if sorted(dims) != list(range(self.ndim)):
            fail(f"{tuple(dims)} is not an order of the dimensions of shape {self.shape}")
        if dims[0] != 0:
            self._axis(0, free=True)
        return self._view([self.shape[dim] for dim in dims], [self._steps[dim] for dim in dims])

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        """Repeats a dimension of size 1."""
        dim = self._axis(dim, free=True)
        size = integer(size, "`size`")
        if self.shape[dim] != 1 or size < 1:
            fail(f"dimension {dim} of shape {self.shape} cannot be broadcast to {size}")
        return self._replaced(dim, dim + 1, [size], [0])

    def expand_dim(self, dim: int) -> "NkiTensor":
        """Inserts a dimension of size 1."""
        dim = self._axis(dim, 1, free=True)
        return self._replaced(dim, dim, [1], [self.shape[dim] * self._steps[dim] if dim < self.ndim else 1])

    def squeeze_dim(self, dim: int) -> "NkiTensor":
        """Removes a dimension of size 1."""
        dim = self._axis(dim, free=True)
        if self.shape[dim] != 1:
            fail(f"dimension {dim} of shape {self.shape} does not have size 1")
        return self._replaced(dim, dim + 1, [], [])

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> "NkiTensor":
        """Splits one dimension. One size may be -1."""
        dim = self._axis(dim, free=len(shape) > 1)
        shape = inferred(shape, self.shape[dim])
        return self._replaced(dim, dim + 1, shape, dense(shape, self._steps[dim]))

    def flatten_dims(self, start_dim: int, end_dim: int) -> "NkiTensor":
        """Merges the dimensions from `start_dim` to `end_dim`, both included."""
        first = self._axis(start_dim, free=True)
        end = self._axis(end_dim) + 1
        size = prod(self.shape[first:end])
        steps = regrouped(self.shape[first:end], self._steps[first:end], [size])
        if steps is None or end <= first:
            fail(f"dimensions {first} to {end - 1} of the pattern {self.get_pattern()} are not contiguous")
        return self._replaced(first, end, [size], steps)

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        """The same elements in another shape, with no copy."""
        shape = inferred(shape, self.size)
        kept = int(self._keeps_first())
        if shape[:kept] != self.shape[:kept]:
            fail(f"{self.shape} cannot become {shape}: dimension 0 runs over partitions, and must stay as it is")
        steps = regrouped(self.shape[kept:], self._steps[kept:], shape[kept:])
        if steps is None:
            fail(f"the pattern {self.get_pattern()} cannot take the shape {shape} without a copy")
        return self._view(shape, self._steps[:kept] + steps)

    def rearrange(
        self, src_pattern: Sequence[Any], dst_pattern: Sequence[Any], fixed_sizes: dict[str, int] | None = None
    ) -> "NkiTensor":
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

    def view(self, dtype: Any) -> "NkiTensor":
        """The same bits as another type. The last dimension changes with the type's size."""
        if self._indirection is not None:
            fail("a view with a run-time index cannot change its type; call .view() before indexing")
        elif self.ndim > self._on_chip and self._steps[-1] != 1 and self.shape[-1] > 1:
            fail(f"the last dimension of the pattern {self.get_pattern()} must be contiguous")
        view = self._as(as_dtype(dtype))
        view._is_recast = view.dtype is not self._storage.dtype if self._storage else False
        return view

    def _as(self, dtype: DType) -> "NkiTensor":
        """`view` for our own use: a type of the same size suits any pattern."""
        first = int(self._on_chip)
        old = self.dtype.itemsize
        new = dtype.itemsize
        view = self._view(self.shape, self._steps) if self.ndim > first else self.expand_dim(first)
        if old != new:
            *outer, last = view._steps[first:]
            if self._indirection is not None or (last != 1 and view.shape[-1] > 1):
                fail("the last dimension must be contiguous, and the view have no run-time index")
            moving = [step for step, size in zip(outer, view.shape[first:], strict=False) if size > 1]
            if any(amount * old % new for amount in (*moving, view.shape[-1], view._start)):
                fail(f"the pattern {self.get_pattern()} at offset {self.offset} is not whole elements of {dtype}")
            view.shape = (*view.shape[:-1], view.shape[-1] * old // new)
            view._start = view._start * old // new
            view._steps = (*view._steps[:first], *(step * old // new for step in outer), 1)
        view.dtype = dtype
        return view

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Any = None,
        vector_offset: "NkiTensor | None" = None,
        indirect_dim: int | None = 0,
        dtype: Any = None,
    ) -> "NkiTensor":
        """A view by `[stride, count]` pairs, which starts `offset` elements after this one."""
        shape, steps = zip(*as_loops(pattern), strict=True)
        view = self._view(shape, steps)
        offset = integer(offset or 0, "the offset")
        if dtype is not None:
            view.dtype = as_dtype(dtype)
            view._start, rest = divmod(self._start * self.dtype.itemsize, view.dtype.itemsize)
            if rest:
                fail(f"the view does not start at a whole element of {view.dtype}")
        if self._on_chip:
            self._across_partitions(view, offset)
        else:
            view._start += offset
        if scalar_offset is not None and vector_offset is not None:
            fail("`scalar_offset` and `vector_offset` exclude each other")
        if vector_offset is not None and (self._on_chip or indirect_dim):
            fail("`vector_offset` indexes dimension 0 of a tensor in HBM")
        if scalar_offset is not None or vector_offset is not None:
            kind, index = ("scalar", scalar_offset) if vector_offset is None else ("vector", vector_offset)
            step = self._steps[self._axis(indirect_dim or 0, free=self._on_chip)]
            view._indirection = self._indexed(kind, index, step)._indirection
            if kind == "vector":
                # The index alone chooses each row, so the first stride is ignored, even if it is 0.
                view._steps = (max(step, 1), *view._steps[1:])
        view._may_overrun = True
        return view

    def _across_partitions(self, view: "NkiTensor", offset: int) -> None:
        """Turns the first stride and the offset of a pattern, which count elements, into partitions."""
        stride = view._steps[0]
        row = view._row
        # A pattern on a slice may count that slice's own elements in each partition.
        own = prod(self.shape[1:]) * self.dtype.itemsize // view.dtype.itemsize
        row = own if stride == own and own > 0 else row
        if row == 0 or (stride % row and view.shape[0] > 1):
            fail(f"the first stride is {stride}, but must be the {row} elements that each partition has")
        if stride != row and view.shape[0] > 1:
            advise(f"the first stride is {stride}, but a pattern takes consecutive partitions, so it must be {row}")
        rows, moved = divmod(offset, row) if offset >= 0 else (0, offset)
        view._partition = view._partition + rows
        view._start = view._start + moved
        view._steps = (stride // row * self._steps[0] if view.shape[0] > 1 else 1, *view._steps[1:])

    __add__ = _operator("add")
    __radd__ = _operator("add", True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", True)
    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
