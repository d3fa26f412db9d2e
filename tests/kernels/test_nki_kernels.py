"""Calling kernels: arguments, frameworks, targets, the cache, and the tools."""

import dataclasses
import gc
import weakref

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import opentrn.nki.isa.constants
import pytest
from nki_bench import normal, same, to_hbm
from opentrn.nki._embedded import Embedded


@nki.jit
def scaled(x, factor=2.0):
    return to_hbm(nl.multiply(nl.load(x), factor))


@nki.jit
def increment(x):
    nl.store(x[1:], nl.add(nl.load(x[1:]), 1))
    return x


def test_both_names_are_one_package():
    from nki.isa import constants

    assert nki is opentrn.nki and constants is opentrn.nki.isa.constants


def test_arrays_in_any_layout():
    x = normal(5, 7)
    for form in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2]):
        same(nki.simulate(scaled)(form), 2 * x)
        same(increment(form), np.concatenate([x[:1], x[1:] + 1]))
        same(form[1:], x[1:] + 1)
    with pytest.raises(opentrn.InputError, match="`x`: float64 is not a type of the chip; use float32"):
        scaled(np.ones((2, 2)))
    with pytest.raises(opentrn.InputError, match="cannot be empty"):
        scaled(normal(0, 2))


def test_tensors_inside_objects():
    @dataclasses.dataclass(frozen=True)
    class Layer(nl.NKIObject):
        weights: list
        factor: float

    @nki.jit
    def kernel(layer, *, extra):
        return {"first": scaled(layer.weights[1], layer.factor).reshape((6,)), "rest": (extra["x"][1], None, 3)}

    a, b = normal(2, 3), normal(2, 3)
    result = kernel(Layer([a, b], 3.0), extra={"x": a})
    same(result["first"], 3 * b.reshape(6))
    same(result["rest"][0], a[1])
    assert result["rest"][1:] == (None, 3)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.arange(12.0).reshape(3, 4).to(torch.bfloat16).T
    assert torch.equal(scaled(x), 2 * x)
    expected = torch.cat([x[:1], x[1:] + 1])
    assert torch.equal(increment(x), expected) and torch.equal(x, expected)
    result = scaled(x.requires_grad_())
    with pytest.raises(RuntimeError, match="the kernel scaled has no gradient"):
        result.sum().backward()


def test_jax_arrays():
    jax = pytest.importorskip("jax")
    x = jax.numpy.arange(12.0).reshape(3, 4)
    assert isinstance(scaled(x), jax.Array)
    same(np.asarray(jax.jit(lambda x: scaled(x + 1) - 1)(x)), 2 * np.asarray(x) + 1)


@pytest.mark.parametrize(("name", "chip"), [("inf2", "trn1"), ("GEN3", "trn2"), ("", "trn2")])
@pytest.mark.parametrize("variable", ["NEURON_PLATFORM_TARGET_OVERRIDE", "OPENTRN_TARGET"])
def test_the_target_override(monkeypatch, variable, name, chip):
    monkeypatch.setenv(variable, name)
    assert scaled.compile(normal(2, 2)).model.chip == chip
    assert nisa.get_nc_version() == int(chip[-1]) + 1
    monkeypatch.setenv(variable, "tpu")
    with pytest.raises(opentrn.InputError, match=f'{variable}: "tpu" is not one of trn1'):
        scaled(normal(2, 2))


def test_a_kernel_in_a_graph_is_traced_for_the_graphs_chip(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")
    assert Embedded(scaled, (normal(2, 2),), {}, "trn1").model.chip == "trn1"


def test_neffs_are_saved_on_request(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENTRN_SAVE_NEFFS", str(tmp_path / "new"))
    compiled = nki.jit(scaled.func).compile(normal(2, 2))
    assert [path.read_bytes() for path in tmp_path.glob("new/scaled-*.neff")] == [compiled.neff]


def test_a_kernel_is_compiled_again_only_when_its_trace_changes():
    x = normal(2, 2)
    assert scaled.compile(x, 2.0).model is scaled.compile(-x, 2.0).model is not scaled.compile(x, 3.0).model


def test_calls_do_not_pile_up_memory(monkeypatch):
    kernel, x = nki.jit(scaled.func), normal(2, 2)
    statements = scaled.compile(x, 2.0)._program.linked.statements
    monkeypatch.setattr(opentrn.nki._compiled, "_MOST_LOADED_STATEMENTS", 2 * statements)
    gc.disable()
    try:
        models = [weakref.ref(kernel.compile(x, float(n)).model) for n in range(4)]
        assert [model() is not None for model in models] == [False, False, True, True]
        same(kernel(x, 1.0), x)
        x, argument = kernel(x), weakref.ref(x)
        assert argument() is None
    finally:
        gc.enable()


def test_the_cache_on_disk_spares_the_compiler_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path))
    x = normal(2, 2)

    def call():
        same(nki.jit(scaled.func)(x), 2 * x)

    call()
    (stored,) = tmp_path.glob("*/*.neff")
    stored.write_bytes(stored.read_bytes()[:1100])
    call()
    monkeypatch.setattr(opentrn._native.nki.Linked, "compile", None)
    call()


def test_findings_and_costs_name_the_kernels_lines():
    @nki.jit
    def kernel(x):
        tile = nl.ndarray((128, 4096), nl.float32)
        nisa.dma_copy(tile[:64], x)
        return to_hbm(nl.sum(nl.reciprocal(tile), 1))

    x, line = normal(64, 4096), kernel.func.__code__.co_firstlineno + 4
    assert kernel.check(x).errors and f"{__file__}:{line}" in str(kernel.check(x))
    assert f"test_nki_kernels.py:{line}" in str(kernel.profile(x))


def test_objects_in_a_kernel_are_data_classes():
    @dataclasses.dataclass
    class Declared(nl.NKIObject):
        given: int
        left_out: int
        not_annotated = None

    class Plain(nl.NKIObject):
        first: int
        second: int = 2

    @nki.jit
    def kernel():
        declared, plain = Declared(1, not_annotated=3), Plain(4)
        return declared.given, declared.left_out, declared.not_annotated, plain.first, plain.second

    assert kernel() == (1, None, 3, 4, 2)
    with pytest.raises(TypeError):
        Declared(1)


def test_a_saved_kernel_is_an_ordinary_neff(tmp_path):
    x = normal(5, 7)
    scaled.compile(x).save(tmp_path / "scaled.neff")
    same(opentrn.load(tmp_path / "scaled.neff").run({"x": x})["output0"], 2 * x)
    with pytest.raises(opentrn.InputError, match="does not exist"):
        scaled.compile(x).save(tmp_path / "missing" / "scaled.neff")
