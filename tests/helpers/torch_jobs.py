"""Jobs of PyTorch ranks on this host. One process imports PyTorch, and forks each job's ranks.

As a script it takes a folder and names of jobs, and writes there what each rank raised: `JOB.RANK`.
"""

import atexit
import copy
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import opentrn
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

JOBS = {}
Op = dist.ReduceOp


def job(ranks, seconds=120, **settings):
    def register(function):
        JOBS[function.__name__] = (
            function,
            ranks,
            {"backend": "neuron", "timeout": timedelta(seconds=seconds)} | settings,
        )

    return register


def values(ranks, *shape, dtype=torch.float32):
    """One row for each rank. They are small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-3, 4, (ranks, *shape), generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def same(got, expected):
    assert got.device.type == "neuron"
    assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def blank(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype).to("neuron")


@job(3)
def reductions(rank):
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    for dtype in torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool:
        x = values(3, 5, 7, dtype=dtype) * (2**40 + 1 if dtype == torch.int64 else True)
        for op, combine in (arithmetic if dtype.is_floating_point else arithmetic | bitwise).items():
            dist.all_reduce(y := x[rank].to("neuron"), op)
            same(y, combine(combine(x[0], x[1]), x[2]))
    x = 3 * values(3, 6)
    dist.all_reduce(y := x[rank].to("neuron"), Op.AVG)
    assert_close(y.cpu(), x.mean(0))
    dist.reduce(y := x[rank].to("neuron"), 1)
    same(y, x.sum(0) if rank == 1 else x[rank])
    dist.reduce_scatter_single(y := blank(2), x[rank].to("neuron"))
    same(y, x.sum(0).chunk(3)[rank])
    dist.reduce_scatter(y := blank([1, 0, 5][rank]), list(x[rank].to("neuron").split([1, 0, 5])), Op.MAX)
    same(y, x.amax(0).split([1, 0, 5])[rank])
    whole = x[rank].to("neuron")
    assert dist.all_reduce(whole[1::2], async_op=True).get_future().wait()
    same(whole, torch.where(torch.arange(6) % 2 == 1, x.sum(0), x[rank]))
    with dist._coalescing_manager():
        dist.all_reduce(scalar := x[rank, 0].to("neuron"))
        dist.all_reduce(blank(0))
    same(scalar, x[:, 0].sum())

    # In this order of docs/collectives.md the small value is lost, and in any other it is not.
    with opentrn.reports() as reports:
        dist.all_reduce(y := torch.tensor([[2.0**24, 1.0, -(2.0**24)][rank]]).to("neuron"))
    same(y, torch.zeros(1))
    assert reports[-1]["collectives"]["executed"] == [{"kind": "all-reduce", "algorithm": "mesh", "count": 1}]


@job(3, device_id=0)
def movements(rank):
    exact = torch.tensor([1e-300, torch.nan, -0.0, 1 + 2**-50], dtype=torch.float64) * torch.arange(1, 4)[:, None]
    for x in exact, values(3, 4, dtype=torch.bool), values(3, 4, dtype=torch.bfloat16):
        dist.broadcast(y := x[rank].to("neuron"), 2)
        same(y, x[2])
        dist.all_gather_single(y := blank(12, dtype=x.dtype), x[rank].to("neuron"))
        same(y, x.flatten())
    x = values(3, 6, 2)
    own = x[rank].to("neuron")
    dist.all_gather(pieces := [blank(n, 2) for n in range(3)], own[:rank])
    for n, piece in enumerate(pieces):
        same(piece, x[n, :n])
    dist.gather(own, pieces := [blank(6, 2) for _ in range(3)] if rank == 1 else None, 1)
    if rank == 1:
        same(torch.stack(pieces), x)
    dist.scatter(y := blank(2, 2), list(own.chunk(3)) if rank == 2 else None, 2)
    same(y, x[2].chunk(3)[rank])
    dist.all_to_all_single(y := blank(6, 2), own)
    same(y, x[:, 2 * rank : 2 * rank + 2].flatten(0, 1))
    rows = [[1, 0, 5], [2, 2, 2], [0, 6, 0]]
    expected = [x[n].split(rows[n])[rank] for n in range(3)]
    dist.all_to_all_single(y := blank(sum(map(len, expected)), 2), own, [*map(len, expected)], rows[rank])
    same(y, torch.cat(expected))
    dist.all_to_all(pieces := [blank(*piece.shape) for piece in expected], list(own.split(rows[rank])))
    same(torch.cat(pieces), torch.cat(expected))

    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * 700 * rank})
    assert objects == [{"rank": "x" * 700 * n} for n in range(3)]
    large = values(3, 700_001)
    dist.broadcast(y := large[rank].to("neuron"), 0)
    same(y, large[0])

    ring = [dist.P2POp(dist.irecv, y := blank(6, 2), (rank - 1) % 3), dist.P2POp(dist.isend, own, (rank + 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(y, x[rank - 1])
    pair = dist.new_group([0, 2])
    if rank == 0:
        for n, (group, tag) in enumerate([(None, 7), (pair, 7), (None, 8)]):
            dist.send(own[n], 2, group, tag)
    elif rank == 2:
        for n, (group, tag) in reversed([*enumerate([(None, 7), (pair, 7), (None, 8)])]):
            dist.recv(y := blank(2), 0, group, tag)
            same(y, x[0, n])
    if rank != 1:
        dist.broadcast(y := own.clone(), 2, pair)
        same(y, x[2])
    dist.barrier()


@job(2, backend=None)
def both_devices_by_default_and_a_second_job(rank):
    dist.all_reduce(y := torch.tensor([1e-300], dtype=torch.float64))
    assert y.item() == 2e-300
    dist.all_reduce(y := torch.ones(2).to("neuron"))
    same(y, torch.full([2], 2.0))
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    dist.destroy_process_group()
    dist.init_process_group("neuron", store=store, rank=1 - rank, world_size=2)
    dist.broadcast(y := torch.tensor([rank]).to("neuron"), 0)
    same(y, torch.tensor([1]))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.PrefixStore("last", store), rank=rank, world_size=2)
    dist.broadcast(y := torch.tensor([rank]).to("neuron"), 0, dist.new_group(backend="neuron"))
    same(y, torch.tensor([0]))


def train(model, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def trains_as_on_the_cpu(parallelize, share, shares):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    batches = torch.randn(2, 4, 6)
    got = train(parallelize(copy.deepcopy(model).to("neuron")), batches.chunk(shares, 1)[share], "neuron")
    assert_close([p.cpu() for p in got], train(model, batches, "cpu"))


@job(2)
def data_parallel(rank):
    ddp = nn.parallel.DistributedDataParallel
    trains_as_on_the_cpu(ddp, rank, 2)
    trains_as_on_the_cpu(lambda m: ddp(m, [rank], find_unused_parameters=True, gradient_as_bucket_view=True), rank, 2)
    trains_as_on_the_cpu(lambda m: torch.compile(ddp(m), backend="neuron"), rank, 2)
    trains_as_on_the_cpu(fully_shard, rank, 2)


@job(2)
def compiled(rank):
    def step(x):
        total = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        dist.all_reduce(largest := x + 1, Op.MAX)
        whole = functional.all_gather_single(total + largest, 0, dist.group.WORLD)
        return functional.reduce_scatter_single(whole, "sum", 0, dist.group.WORLD)

    x = values(2, 3, 4)
    for function in step, torch.compile(step, backend="neuron", fullgraph=True):
        same(function(x[rank].to("neuron")) + 0, 2 * (2 * x.sum(0) + x.amax(0) + 1))

    def split(model):
        parallelize_module(model, init_device_mesh("neuron", [2]), {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return torch.compile(model, backend="neuron", fullgraph=True)

    trains_as_on_the_cpu(split, 0, 1)


@job(4, device_id=0)
def mesh(rank):
    mesh = init_device_mesh("neuron", (2, 2), mesh_dim_names=("data", "tensor"))
    x = values(5, 6)
    y = distribute_tensor(x, mesh, [Shard(0), Shard(1)])
    same(y.redistribute(mesh, [Shard(1), Replicate()]).to_local(), x.chunk(2, 1)[rank // 2])
    product = y @ distribute_tensor(x.T, mesh, [Replicate(), Shard(0)])
    assert product.placements == (Shard(0), Partial())
    same(product.full_tensor(), x @ x.T)

    def split(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"])

    trains_as_on_the_cpu(split, rank // 2, 2)


@job(3, backend="gloo")
def subgroups_under_another_back_end(rank):
    alone, pair = (dist.new_group(ranks, backend="neuron") for ranks in ([0], [1, 2]))
    dist.all_reduce(y := torch.ones(2).to("neuron"), group=pair if rank else alone)
    same(y, torch.full([2], 2.0 if rank else 1.0))


@job(2)
def kernel(rank):
    import nki
    import nki.collectives as ncc
    import nki.language as nl

    @nki.jit
    def total(x):
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        ncc.all_reduce([x], [y], ncc.ReplicaGroup([[0, 1]]), nl.add)
        return y

    x = values(2, 3, 4)
    same(total(x[rank].to("neuron")), x.sum(0))


@job(2, backend="gloo")
def simulated_kernel_under_gloo(rank):
    import nki
    import nki.collectives as ncc
    import nki.language as nl

    def total(x):
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        ncc.all_reduce([x], [y], ncc.ReplicaGroup([[0, 1]]), nl.add)
        return y

    x = values(2, 3, 4)
    for _ in range(2):
        torch.testing.assert_close(torch.from_numpy(nki.simulate(total)(x[rank].numpy())), x.sum(0))
    dist.destroy_process_group()


@job(2)
def leaving_at_once(rank):
    x = values(3_000_000)
    if rank:
        dist.send(x.to("neuron"), 0)
        os._exit(0)
    dist.recv(y := blank(len(x)), 1)
    same(y, x)


@job(2)
def other_sizes(rank):
    dist.all_reduce(blank(3 + rank))


@job(2)
def other_roots(rank):
    dist.broadcast(blank(3), rank)


@job(2)
def other_splits(rank):
    dist.all_to_all_single(blank(4), blank(4), [2, 2], [1, 3])


@job(3)
def cycle(rank):
    pairs = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
    dist.all_reduce(blank(1), group=pairs[rank])


@job(2)
def killed(rank):
    dist.barrier()
    if rank:
        time.sleep(0.2)
        os._exit(0)
    dist.recv(blank(1), 1)


@job(2)
def raising(rank):
    assert rank == 0, "a fault of the user's"
    dist.barrier()


@job(2, seconds=2)
def late(rank):
    time.sleep(3 * rank)
    dist.barrier()


def run_rank(folder, name, rank):
    atexit._clear()
    function, ranks, settings = JOBS[name]
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks), "WORLD_SIZE": str(ranks)}
    settings = settings | {"device_id": rank} if "device_id" in settings else settings
    outcome = folder / f"{name}.{rank}"
    outcome.write_text("")
    try:
        store = dist.FileStore(str(folder / f"{name}-store"), ranks)
        # The ranks meet first, so that a short timeout is not spent on starting.
        store.set(f"here{rank}", "")
        store.wait([f"here{n}" for n in range(ranks)])
        dist.init_process_group(store=store, rank=rank, world_size=ranks, **settings)
        function(rank)
    except Exception as error:
        outcome.write_text(traceback.format_exc())
        sys.last_value = error
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo.backends.common

    torch.neuron.init()
    for name in sys.argv[2:]:
        children = [os.fork() or run_rank(Path(sys.argv[1]), name, rank) for rank in range(JOBS[name][1])]
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children), name
