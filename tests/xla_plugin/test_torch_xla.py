"""PyPI's own torch_xla on the PJRT library, against PyTorch on the CPU. `.ci/run` shows how to install it."""

import copy
import importlib.metadata
import os
import subprocess
import sys

import opentrn
import pytest
from ranks import free_address

try:
    importlib.metadata.version("torch_xla")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs torch_xla", allow_module_level=True)

# Whatever the caller has set, so that torch_xla asks no metadata service.
os.environ.update(PJRT_DEVICE="NEURON", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", OPENTRN_CACHE="off")
torch = pytest.importorskip("torch")
torch_xla = pytest.importorskip("torch_xla")
nn = torch.nn


def mlp():
    return nn.Sequential(nn.Linear(20, 33), nn.GELU(), nn.Linear(33, 5)), torch.randn(8, 20)


def cnn():
    first = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 6, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(6, 5)), torch.randn(8, 3, 10, 10)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Embedding(11, 16), layer, nn.Flatten(), nn.Linear(16 * 7, 5)), torch.randint(11, (8, 7))


def losses(model, x, device, make_optimiser):
    model = copy.deepcopy(model).to(device)
    optimiser = make_optimiser(model.parameters())
    labels = (torch.arange(8) % 5).to(device)
    seen = []
    for _ in range(4):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), labels)
        loss.backward()
        optimiser.step()
        torch_xla.sync()
        seen.append(loss.item())
    return seen


@pytest.mark.parametrize(
    "make, make_optimiser",
    [
        (mlp, lambda weights: torch.optim.AdamW(weights, 0.01)),
        (cnn, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)),
        (transformer, lambda weights: torch.optim.SGD(weights, 0.05)),
    ],
    ids=["mlp", "cnn", "transformer"],
)
def test_it_trains_as_on_the_cpu(make, make_optimiser):
    torch.manual_seed(0)
    model, x = make()
    with opentrn.reports() as reports:
        ours = losses(model, x, torch_xla.device(), make_optimiser)
    assert len(reports) >= 4 and ours[-1] < ours[0]
    assert ours == pytest.approx(losses(model, x, "cpu", make_optimiser), 1e-4)


def test_transposed_results_and_updates_in_place():
    x = torch.arange(24).reshape(2, 3, 4)
    ours = x.to(torch_xla.device())
    turned = (ours + 1).permute(2, 0, 1)
    ours.mul_(3)
    torch_xla.sync()
    assert torch.equal(turned.cpu(), (x + 1).permute(2, 0, 1)) and torch.equal(ours.cpu(), 3 * x)


RANK = """
import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
x = torch.full([2], xr.global_ordinal() + 1.0).to(torch_xla.device())
total, gathered = xm.all_reduce("sum", x), xm.all_gather(x)
torch_xla.sync()
print(total.tolist(), gathered.tolist())
"""
LAUNCHED = "import torch_xla, torch_xla.core.xla_model as xm\nxm.set_replication(torch_xla.device(), ['xla:0'])"


def test_a_process_for_each_rank(tmp_path):
    job = {"NEURON_PJRT_WORLD_SIZE": "2", "NEURON_RT_ROOT_COMM_ID": free_address(), "OPENTRN_STATE_DIR": str(tmp_path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", LAUNCHED + RANK],
            env=os.environ | job | {"NEURON_PJRT_PROCESS_INDEX": str(index)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["[3.0, 3.0] [1.0, 1.0, 2.0, 2.0]\n"] * 2
    finally:
        for rank in ranks:
            rank.kill()
