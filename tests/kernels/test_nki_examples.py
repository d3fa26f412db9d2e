"""Our NKI examples, the generated page, and the Neuron SDK's own examples."""

import ast
import inspect
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import nki
import numpy as np
import pytest
from harness import ROOT
from ml_dtypes import bfloat16
from nki.isa import NkiValidationError
from nki_bench import close, normal, run, same


def test_the_api_page_is_current():
    assert runpy.run_path(ROOT / "scripts/nki_api.py")["page"]() == (ROOT / "docs/nki-api.md").read_text()


@pytest.mark.parametrize(("length", "depth", "causal"), [(1, 1, True), (641, 127, True), (641, 5, False)])
def test_flash_attention(length, depth, causal):
    example = runpy.run_path(ROOT / "examples/nki/flash_attention.py")
    q, k, v = normal(3, 3, length, depth)
    close(run(example["flash_attention"][2], q, k, v, causal), example["reference"](q, k, v, causal), 1e-4)


def test_the_tutorials_matmuls():
    a, b = normal(256, 256), normal(256, 1024)
    kernels, square = runpy.run_path(ROOT / "examples/nki/matmul.py")["KERNELS"], normal(1024, 1024, dtype=bfloat16)
    for kernel in kernels:
        close(run(kernel, a, b), a.T @ b, 1e-3)
    times = [kernel.compile(square, square).profile().total_ns for kernel in kernels]
    assert times == sorted(times, reverse=True) and times[0] > 4 * times[-1]


@pytest.fixture
def sdk(monkeypatch):
    """Loads a file of the SDK's examples without its driver, most of which need torch_xla."""
    if "NEURON_SDK_CHECKOUT" not in os.environ:
        pytest.skip("set NEURON_SDK_CHECKOUT to a checkout of aws-neuron/aws-neuron-sdk")
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    monkeypatch.setitem(sys.modules, "torch_neuronx", SimpleNamespace(nki_jit=nki.jit))
    return lambda name: runpy.run_path(str(Path(os.environ["NEURON_SDK_CHECKOUT"], "nki/examples", name)))


def test_sdk_first_steps(sdk):
    a, b = normal(2, 128, 512)
    same(sdk("getting_started_baremetal.py")["nki_tensor_add_kernel"](a, b), a + b)
    for name in ("getting_started_torch.py", "getting_started_jax.py"):
        same(sdk(name)["nki_tensor_add_kernel"](a, b), a + b)
    same(sdk("simulate/nki_simulate_example.py")["add_kernel"](a, b), a + b)
    close(sdk("layout-pass.py")["tensor_exp_kernel_"](a), np.exp(a))
    a, b = normal(2, 256, 1024)
    same(sdk("tensor_addition/tensor_addition_nki_kernels.py")["nki_tensor_add"](a, b), a + b)


def test_sdk_examples_that_fail(sdk):
    x = normal(256, 512)
    with pytest.raises(NkiValidationError, match=r"layout-violation.py:\d+: load: the partition dimension"):
        sdk("layout-violation.py")["tensor_exp_kernel_"](x)
    # These two are published with mistakes in their Python.
    with pytest.raises(NameError, match="i_f"):
        sdk("layout-loop.py")["tensor_exp_kernel_"](x)
    with pytest.raises(SyntaxError):
        sdk("layout-dynamic-loop.py")


def test_sdk_indexing(sdk):
    x = normal(4, 5)
    for result, expected in zip(
        sdk("index-case-1.py")["tensor_split_kernel_"](x), (x[:, ::2], x[:, 1::2]), strict=True
    ):
        same(result, expected)
    x = normal(2, 6, 6)
    windows = x.reshape(2, 3, 2, 3, 2)
    same(sdk("index-case-3.py")["tensor_maxpool_kernel_"](x, 2), windows.max((2, 4)))
    close(sdk("average_pool2d/average_pool2d_nki_kernels.py")["tensor_avgpool_kernel"](x, 2), windows.mean((2, 4)))
    transposed = sdk("transpose2d/transpose2d_nki_kernels.py")["tensor_transpose2D_kernel_"](x.reshape(2, 36), (4, 9))
    same(transposed, x.reshape(2, 4, 9).swapaxes(1, 2).reshape(2, 36))


@pytest.mark.parametrize("name", ["basic", "tiled", "hoist_load", "block_free_dimension", "fully_optimized"])
def test_sdk_matmuls(sdk, name):
    kernel = sdk("matrix_multiplication/matrix_multiplication_nki_kernels.py")[f"nki_matmul_{name}_"]
    k, m, n = {"basic": (128, 64, 512), "fully_optimized": (1024, 2048, 1024)}.get(name, (256, 256, 1024))
    a, b = normal(k, m, dtype=bfloat16), normal(k, n, dtype=bfloat16)
    close(kernel(a, b), a.astype(np.float32).T @ b.astype(np.float32), 1e-2)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_sdk_mamba(sdk, version):
    delta, u, a = abs(normal(1, 128, 1024)) / 8, normal(1, 128, 1024), -abs(normal(128, 4))
    b, c = normal(2, 1, 4, 1024)
    state, expected = np.zeros((128, 4)), np.zeros((1, 128, 1024))
    for n in range(1024):
        step = delta[0, :, n, None]
        state = np.exp(step * a) * state + step * u[0, :, n, None] * b[0, :, n]
        expected[0, :, n] = state @ c[0, :, n]
    close(sdk("fused_mamba/mamba_nki_kernels.py")[f"mamba_v{version}"](delta, u, a, b, c), expected, 1e-3)


@pytest.mark.parametrize("module", ["isa", "language"])
def test_sdk_api_has_the_same_names_and_parameters(sdk, module):
    def compare(nodes, owner):
        for node in nodes:
            name = getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")
            if name.startswith("_") or (inspect.isclass(owner) and not isinstance(node, ast.FunctionDef)):
                continue
            ours = getattr(owner, name)
            if isinstance(node, ast.FunctionDef):
                documented = [arg.arg for arg in (*node.args.args, node.args.vararg) if arg]
                assert list(inspect.signature(ours).parameters) == documented, name
            elif isinstance(node, ast.ClassDef):
                compare(node.body, ours)

    stubs = Path(os.environ["NEURON_SDK_CHECKOUT"], "nki/api/nki", module, "__init__.py")
    compare(ast.parse(stubs.read_text()).body, getattr(nki, module))
