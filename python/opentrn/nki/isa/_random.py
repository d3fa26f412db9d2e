"""Random numbers."""

from typing import Any

from .._core import (
    NkiInstruction,
    NkiTensor,
    apply,
    elementwise,
    emit,
    floats,
    generator_words,
    in_sbuf,
    integers,
    not_typed,
    numeric,
    on_chip,
    on_gpsimd,
    same_dtype,
    scalar,
    source,
    target,
    tile,
    typed,
    walk,
    within_rank,
    word,
)
from .._dtypes import bool_, float8_e4m3fn, float32, uint32
from .._errors import fail
from .._status import native
from .._trace import needs_generation
from ._common import engine_name
from .constants import engine as engines


@native("`rng`. The stream differs from the chip's, which is not public.")
def rng(dst: NkiTensor, engine: Any = engines.vector, name: str | None = None) -> NkiInstruction:
    """Fills an integer tile with random bits."""
    engine = engine_name(engine, "unknown vector gpsimd")
    (on_gpsimd if engine == "gpsimd" else on_chip)(dst=dst)
    needs_generation(3 if engine == "gpsimd" else 2, "the GpSimd Engine's generator")
    integers(dst=dst)
    not_typed((bool_,), dst=dst)
    return emit("random", on=engine, dst=target(dst, 4))


def uniform(dst: NkiTensor, low: Any, width: Any) -> NkiInstruction:
    bits = tile(dst.shape, uint32)
    rng(bits)
    # Random mantissas under the exponent of 1.0.
    apply(bits, bits, ("shift_right", 9, False), ("or", 0x3F800000, False))
    values = bits._as(float32)
    apply(values, values, ("subtract", 1.0, False))
    return apply(dst, values, ("multiply", width, False), ("add", low, False))


@native("`random_range`")
def rand2(dst: NkiTensor, min: Any, max: Any, name: str | None = None) -> NkiInstruction:
    """Fills a tile with values that are uniform between `min` and `max`."""
    needs_generation(4)
    on_chip(dst=dst)
    not_typed((bool_, float8_e4m3fn), dst=dst)
    low = scalar("min", min, dst)
    high = scalar("max", max, dst)
    if not isinstance(min, NkiTensor) and not isinstance(max, NkiTensor) and not min < max:
        fail(f"`min` is {min}, but must be below `max`, {max}")
    numeric(dst)
    return emit("random_range", low=low, high=high, dst=target(dst, 3))


@native("`dropout`")
def dropout(dst: NkiTensor, data: NkiTensor, prob: Any, name: str | None = None) -> NkiInstruction:
    """Copies `data` with each element zeroed with probability `prob`."""
    elementwise(dst=dst, data=data)
    same_dtype(dst=dst, data=data)
    numeric(dst)
    floats(prob=prob)
    rate = scalar("prob", prob, dst, any_type=data.dtype._kind != "int")
    return emit("dropout", rate=rate, src=source(data, 3), dst=target(dst, 3))


@native("`set_seed`")
def set_rng_seed(src_seeds: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Seeds the Vector Engine's generator from one 32-bit value."""
    on_chip(src_seeds=src_seeds)
    if src_seeds.size != 1 or src_seeds.dtype.itemsize != 4:
        fail(f"`src_seeds` is {src_seeds.dtype}{list(src_seeds.shape)}, but must be one 32-bit value")
    return emit("set_seed", seed=walk(word(src_seeds._as(uint32)), []))


def _generator(engine: Any, **state: NkiTensor) -> str:
    engine = engine_name(engine, "vector gpsimd")
    needs_generation(3 if engine == "gpsimd" else 4, f"the state of the {engine} engine's generator")
    (on_gpsimd if engine == "gpsimd" else on_chip)(**state)
    typed((uint32,), **state)
    within_rank(2, **state)
    ((name, tensor),) = state.items()
    words = generator_words(engine)
    if tensor._elements != words:
        fail(f"`{name}` is {tensor.shape}, but this engine's state has {words} words in each partition")
    return engine


@native("`random_set_state`")
def rand_set_state(src_seeds: NkiTensor, engine: Any = engines.gpsimd, name: str | None = None) -> NkiInstruction:
    """Sets the state of each partition's generator."""
    where = _generator(engine, src_seeds=src_seeds)
    in_sbuf("the state is read from there", src_seeds=src_seeds)
    return emit("set_random_state", on=where, src=source(src_seeds, 1))


@native("`random_get_state`")
def rand_get_state(dst: NkiTensor, engine: Any = engines.gpsimd, name: str | None = None) -> NkiInstruction:
    """Reads the state of each partition's generator."""
    where = _generator(engine, dst=dst)
    return emit("get_random_state", on=where, dst=target(dst, 1))
