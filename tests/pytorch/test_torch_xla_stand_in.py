"""The `torch_xla` that `opentrn exec` offers. It changes the process that imports it, so each test starts one."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")

DRIVER = """
import importlib.util
assert importlib.util.find_spec("torch_xla") is None
import early_probe
import torch_xla.core.xla_model as xm
import late_probe, needs_it, opentrn, pytest, torch, torch_xla, torch_xla.runtime as xr
from transformers.utils import is_torch_xla_available

assert not early_probe.found and not late_probe.found and not is_torch_xla_available() and needs_it.xm is xm
assert (xr.world_size(), xr.global_ordinal(), xm.is_master_ordinal()) == (1, 0, True)

x = torch.arange(6.0)
seen = []
with opentrn.reports() as reports:
    y = (x.to(xm.xla_device()) * 2).sum()
    xm.add_step_closure(lambda y: seen.append(y.item()), (y,))
    assert not reports and not seen
    torch_xla.sync()
    assert reports and seen == [30]

placed = x.to("xla")
assert placed.to("xla:0") is placed
made = [placed, x.to(device=torch.device("xla")), torch.tensor(x.tolist(), device="xla")]
made.append(torch.arange(6.0, device="xla"))
assert all(each.device == torch_xla.device() and torch.equal(each.cpu(), x) for each in made)
layer = torch.nn.Linear(6, 2).to("xla")
with torch.autocast("xla", torch.bfloat16):
    assert layer(placed).dtype == torch.bfloat16

state = xm.get_rng_state()
first = torch.rand(4, device="xla").cpu()
assert xm.get_rng_state() != state
xm.set_rng_state(state)
assert torch.equal(torch.rand(4, device="xla").cpu(), first)

xm.save(layer.state_dict(), "layer.pt")
assert torch.load("layer.pt")["bias"].is_cpu

convert = torch.compile(lambda x: x.to(torch.float16) + torch.tensor(1), backend="eager", fullgraph=True)
assert torch.equal(convert(x), x.half() + 1)

with pytest.raises(ImportError, match="torch_xla.distributed.spmd is not supported|torch_xla.distributed is not"):
    import torch_xla.distributed.spmd
with pytest.raises(AttributeError, match="xla_model.get_stablehlo is not supported"):
    xm.get_stablehlo
"""
PROBE = "try:\n    import torch_xla.core.xla_model\n    found = True\nexcept ImportError:\n    found = False\n"


def run(folder, script, modules):
    installed = folder / "site-packages"
    installed.mkdir()
    for name, text in modules.items():
        (installed / f"{name}.py").write_text(text)
    (folder / "script.py").write_text(script)
    path = os.environ["PYTHONPATH"] + os.pathsep + str(installed)
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_a_driver_gets_it_and_a_library_that_looks_for_it_does_not(tmp_path):
    needs_it = "from torch_xla.core import xla_model as xm"
    run(tmp_path, DRIVER, {"early_probe": PROBE, "late_probe": PROBE, "needs_it": needs_it})


def test_a_real_torch_xla_and_another_sitecustomize_come_first(tmp_path):
    script = "import torch_xla, sys; assert torch_xla.real and sys.customized"
    run(tmp_path, script, {"torch_xla": "real = True", "sitecustomize": "import sys; sys.customized = True"})


def test_another_sitecustomize_may_pass_the_turn_on(tmp_path):
    chaining = """
import importlib.machinery, importlib.util, os, sys
sys.turns = getattr(sys, "turns", 0) + 1
others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""
    script = "import sys; assert sys.turns == sum(hasattr(each, 'is_probe') for each in sys.meta_path) == 1"
    run(tmp_path, script, {"sitecustomize": chaining})
