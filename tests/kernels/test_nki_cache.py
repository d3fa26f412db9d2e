"""A kernel sees the present globals and environment, and is traced again only when it must be."""

import dataclasses
import enum
import functools
import itertools
import math
import os
import types

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import to_hbm
from sample_kernels import ONES, half

pytestmark = pytest.mark.filterwarnings("error")


def test_the_cache_is_never_stale(tmp_path, monkeypatch):
    def scale():
        return float((tmp_path / "scale").read_text()) + float(os.environ["OFFSET"])

    kernel = nki.jit(lambda x: (to_hbm(nl.multiply(nl.load(x), scale())), os.environ["LABEL"]))
    for text, offset, label in [("2", "0", "a"), ("3", "0", "a"), ("3", "10", "a"), ("3", "10", "b")]:
        (tmp_path / "scale").write_text(text)
        monkeypatch.setenv("OFFSET", offset)
        monkeypatch.setenv("LABEL", label)
        y, given = kernel(ONES)
        assert (y[0, 0], given) == (scale(), label)


package = types.ModuleType("package")
package.config = types.ModuleType("package.config")
VALUES = np.zeros(1)


class Base:
    def read(self):
        return package.config.SCALE


class Derived(Base):
    scale = property(Base.read)


class Mode(enum.Enum):
    PLAIN = 0

    def read(self):
        return package.config.SCALE


class Hidden(enum.Enum):
    PLAIN = 0

    def _read(self):
        return package.config.SCALE


class Called(enum.Enum):
    PLAIN = 0

    def __call__(self):
        return package.config.SCALE


UFUNC = np.frompyfunc(lambda _: package.config.SCALE, 1, 1)


def through_an_import():
    import test_nki_cache

    return test_nki_cache.package.config.SCALE


@functools.wraps(nl.add)
def disguised():
    return package.config.SCALE


ROUTES = {
    "attributes": lambda: package.config.SCALE,
    "a module as a value": lambda: (lambda module: module.SCALE)(package.config),
    "getattr": lambda: getattr(package.config, "scale".upper()),
    "a method": Derived().read,
    "a property": lambda: Derived().scale,
    "an enumeration": lambda: Mode.PLAIN.read(),
    "its private method": lambda: Hidden.PLAIN._read(),
    "its special method": lambda: Called.PLAIN(),
    "a ufunc": lambda: UFUNC(0),
    "a kernel's attribute": lambda: half.scale,
    "an empty range": lambda: package.config.SPAN.stop,
    "a built-in method": functools.partial(vars(package.config).get, "SCALE"),
    "a default": lambda table=vars(package.config): table["SCALE"],  # noqa: B008
    "an import": through_an_import,
    "a wrapper": disguised,
    "a comprehension": lambda: [package.config.SCALE for _ in "a"][0],
    "globals": lambda: Base.read.__globals__["package"].config.SCALE,
    "an array": lambda: float(VALUES[0]),
    "the environment": lambda: float(os.getenv("SCALE")),
}


@pytest.mark.parametrize("read", ROUTES.values(), ids=ROUTES)
def test_the_cache_sees_a_change_by_any_route(read, monkeypatch):
    kernel = nki.jit(lambda x: to_hbm(nl.load(x) * read()))
    for scale in (2.0, 2.0, 5.0, 2.0):
        package.config.SCALE = VALUES[0] = half.scale = scale
        package.config.SPAN = range(9, int(scale))
        monkeypatch.setenv("SCALE", str(scale))
        assert kernel(ONES)[0, 0] == scale


def test_a_trace_that_changes_what_it_reads_runs_on_every_call():
    calls, counter = [], itertools.count(1)
    for read in (lambda: calls.append(0) or len(calls), counter.__next__):
        kernel = nki.jit(lambda x, read=read: to_hbm(nl.load(x) * read()))
        assert [kernel(ONES)[0, 0] for _ in range(3)] == [1, 2, 3]


@dataclasses.dataclass
class Settings(nl.NKIObject):
    mode: Mode
    scale: float = 2.0


def test_a_pure_kernel_is_traced_once():
    helper = nki.jit(lambda tile: to_hbm(tile))

    @nki.jit
    def kernel(x, settings):
        tile = nl.load(x[: nl.tile_size.pmax])
        nisa.memset(tile, math.sqrt(settings.scale) * np.float32(package.config.SCALE), nisa.engine.vector)
        return helper(tile)

    package.config.SCALE = 1.0
    first, again, other = (kernel.compile(ONES, Settings(Mode.PLAIN, scale))._program for scale in (4.0, 4.0, 9.0))
    assert first is again is not other
