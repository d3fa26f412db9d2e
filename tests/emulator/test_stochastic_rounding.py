"""Stochastic rounding: fair, only where a chip does it, repeatable, and reached through every interface."""

import json
import os
import subprocess
import sys

import libnrt
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from ml_dtypes import bfloat16, float8_e4m3, float8_e5m2
from nki_bench import into, to_hbm

ENABLE, SEED = "NEURON_RT_STOCHASTIC_ROUNDING_EN", "NEURON_RT_STOCHASTIC_ROUNDING_SEED"
NARROW = "HloModule m\nENTRY main {\n x = f32[128,512] parameter(0)\n ROOT y = f16[128,512] convert(x)\n}"
# A quarter of the way from 1 to the next fp16.
QUARTER = np.full((128, 512), 1 + 2.0**-12, np.float32)


def compiled(body, *arrays, target="trn2"):
    kernel = nki.jit(lambda *tensors: to_hbm(body(*map(nl.load, tensors))), platform_target=target)
    return kernel.compile(*arrays)


def assert_share(is_up, share):
    """Within five standard deviations."""
    assert abs(np.mean(is_up) - share) <= 5 * (share * (1 - share) / np.size(is_up)) ** 0.5


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (bfloat16, 1, 1 + 2.0**-7),
        (bfloat16, -(2.0**-133), -(2.0**-132)),
        (np.float16, -2048 + 1, -2048),
        (np.float16, 0, 2.0**-24),
        (np.float16, 2.0**-14 - 2.0**-24, 2.0**-14),
        (float8_e4m3, 224, 240),
        (float8_e4m3, -(2.0**-9), -(2.0**-8)),
        (float8_e5m2, 3, 3.5),
    ],
)
@pytest.mark.parametrize("share", [0, 1 / 64, 0.25, 0.875])
def test_a_value_goes_to_a_neighbour_in_proportion(dtype, low, high, share):
    x = np.full((128, 300), low + share * (high - low), np.float32)
    y = compiled(lambda x: nl.copy(x, dtype), x).run(rounding_seed=1).astype(np.float64)
    assert np.isin(y, [low, high]).all()
    assert_share(y == high, share)


def test_what_is_not_finite_stays():
    x = np.repeat(np.float32([[np.inf], [-np.inf], [np.nan], [-0.0]]), 100, axis=1)
    x.view(np.uint32)[2] = 0xFFFFFFFF
    program = compiled(lambda x: nl.copy(x, nl.bfloat16), x)
    assert program.run(rounding_seed=1).tobytes() == program.run().tobytes()


def in_psum(x, dtype):
    eye = nl.shared_identity_matrix(128, nl.float32)
    return into(x.shape, dtype, nisa.nc_matmul, eye, x, buffer=nl.psum)


@pytest.mark.parametrize(
    "body",
    [
        *(
            lambda x, engine=engine: into(x.shape, nl.bfloat16, nisa.tensor_copy, x, engine)
            for engine in (nisa.engine.vector, nisa.engine.scalar, nisa.engine.gpsimd)
        ),
        lambda x: nl.relu(x, nl.bfloat16),
        lambda x: nl.maximum(x, x, nl.bfloat16),
        lambda x: nl.copy(in_psum(x, nl.float32), nl.bfloat16),
        lambda x: in_psum(x, nl.bfloat16),
    ],
)
def test_every_engine_rounds_stochastically(body):
    x = np.full((128, 512), 1 + 2.0**-9, np.float32)
    assert_share(compiled(body, x, target="trn3").run(rounding_seed=2) > 1, 0.25)


def test_dma_fp32_and_integers_round_to_nearest():
    def kernel(x):
        tile = nl.load(x)
        results = into(x.shape, nl.float16, nisa.dma_copy, x), nl.multiply(tile, tile), nl.copy(tile, nl.int32)
        return tuple(map(to_hbm, results))

    program = nki.jit(kernel).compile(np.random.default_rng(0).uniform(1, 9, (128, 64)).astype("f4"))
    for stochastic, nearest in zip(program.run(rounding_seed=3), program.run(), strict=True):
        assert stochastic.tobytes() == nearest.tobytes()


def test_the_bits_depend_on_the_seed_alone(monkeypatch):
    def body(x):
        total = nl.zeros(x.shape, nl.bfloat16)
        for _ in range(4):
            parts = nl.exp(x, nl.bfloat16), into(x.shape, nl.float16, nisa.tensor_copy, x, nisa.engine.gpsimd)
            nisa.tensor_tensor(total[:, ::-1], nl.add(*parts), total[:, ::-1], nl.add)
        return total

    program = compiled(body, np.random.default_rng(0).standard_normal((127, 1001)).astype("f4"))
    first = program.run(rounding_seed=7, threads=1).tobytes()
    for simd, threads, schedule in [("portable", 3, None), ("avx2", 2, 1), ("avx512", 7, 2)]:
        monkeypatch.setenv("OPENTRN_SIMD", simd)
        assert program.run(rounding_seed=7, threads=threads, schedule_seed=schedule, check=True).tobytes() == first
    assert program.run(rounding_seed=8).tobytes() != first


def test_neighbours_and_instructions_are_independent():
    def body(x):
        both = nl.ndarray((128, 2, 512), nl.float16)
        staging = nl.ndarray(x.shape, nl.float16)
        for n in range(2):
            nisa.tensor_copy(staging, x)
            nisa.tensor_copy(both[:, n], staging)
        return both

    up = compiled(body, QUARTER).run(rounding_seed=0) > 1
    for first, second in [(up[:, 0], up[:, 1]), (up[::2], up[1::2]), (up[..., ::2], up[..., 1::2])]:
        assert_share(first & second, 1 / 16)


def test_the_command(tmp_path, monkeypatch):
    (tmp_path / "m.hlo").write_text(NARROW)
    model = opentrn.compile(NARROW)
    np.savez(tmp_path / "in.npz", **{model.inputs[0].name: QUARTER})

    def run(*options):
        files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", "--report", tmp_path / "report"
        command("run", tmp_path / "m.hlo", *files, *options)
        (y,) = np.load(tmp_path / "out.npz").values()
        return y, json.loads((tmp_path / "report").read_text())["precision"]["stochastic_rounding"]

    (expected,) = model.run([QUARTER], rounding_seed=9).values()
    assert_share(expected > 1, 0.25)
    monkeypatch.setenv(SEED, "9")
    y, stream = run()
    assert (y == 1).all() and stream is None
    monkeypatch.setenv(ENABLE, "true")
    y, stream = run()
    assert (y == expected).all() and stream == {"seed": 9, "execution": 0}
    assert run("--rounding-seed", 4)[1]["seed"] == 4
    monkeypatch.setenv(SEED, "nine")
    assert SEED in command("run", tmp_path / "m.hlo", status=2).stderr


def test_libnrt_gives_each_core_a_stream_that_moves_on():
    model = opentrn.compile(NARROW)

    def executions(core):
        y = libnrt.tensor(np.zeros((128, 512), np.float16), core)
        inputs = libnrt.tensor_set(**{model.inputs[0].name: libnrt.tensor(QUARTER, core)})
        arguments = libnrt.load(model.neff, core), inputs, libnrt.tensor_set(**{model.outputs[0].name: y})
        for _ in range(2):
            libnrt.ok(libnrt.nrt.execute(*arguments))
            yield libnrt.read(y, np.float16)

    with libnrt.session(**{ENABLE: 1, SEED: 1234}):
        (first, second), other_core = executions(0), [*executions(1)]
    assert_share((first > 1) & (second > 1), 1 / 16)
    np.testing.assert_array_equal(other_core, [first, second])


STEPS = {
    "nki": "import nki, nki.language as nl; from nki_bench import to_hbm\n"
    "step = nki.jit(lambda a: to_hbm(nl.add(nl.load(a), 0.25)))",
    "jax": "import jax; step = jax.jit(lambda a: a + 0.25)",
    "torch": "import opentrn, torch; a = torch.from_numpy(a)\n"
    "step = torch.compile(lambda a: a + 0.25, backend='opentrn')",
}


@pytest.mark.parametrize("framework", STEPS)
def test_small_steps_add_up_and_a_process_repeats_itself(framework):
    """After the SDK's example: to nearest even, a quarter never moves an fp16 of 1024."""
    if framework == "torch":
        pytest.importorskip("torch", reason="PyTorch is not installed")
    script = f"import numpy as np; a = np.full((8, 64), 1024, 'f2')\n{STEPS[framework]}\n"
    script += "for _ in range(64): a = step(a)\nprint(np.asarray(a).tolist())"

    def run(threads):
        settings = {ENABLE: "1", "JAX_PLATFORMS": "neuron", "OPENTRN_THREADS": threads}
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | settings, cwd=os.path.dirname(__file__), timeout=600
        )
        return np.array(json.loads(printed))

    result = run("1")
    assert abs(result.mean() - 1040) < 1
    # Were each call to draw the same bits, an element would take all 64 steps or none.
    assert 2.5 < result.std() < 4.5
    np.testing.assert_array_equal(run("3"), result)
