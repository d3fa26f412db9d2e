"""Each collective as a NEFF of its own.

Tensors here are flat, and are the host's views of the device's bytes. A reduction has its name in `ReduceOp`.
"""

import contextvars
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _breakdown, _graphs, _native, _reports
from ..._errors import UnsupportedError
from ..._model import Model
from ..._ranks import current_rank
from .. import on_chip
from ..hlo import Graph, Value
from ..ports import CARRIERS
from ..rules import ELEMENTS
from ..source import calling_line
from ..stage import as_port
from .job import Group

_NAME = "torch_collective"
# Others travel as bytes, since the chip would narrow them or has no such type.
_CARRIED_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16, torch.int32)
_REDUCERS = {
    **dict.fromkeys(["SUM", "AVG"], "add"),
    **{"PRODUCT": "multiply", "MIN": "minimum", "MAX": "maximum", "BAND": "and", "BOR": "or", "BXOR": "xor"},
}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
# A model has a few for each size of parameter. Those that are dropped are still in the compile cache.
_MOST_LOADED = 256

Ranks = tuple[int, ...]


@functools.lru_cache(_MOST_LOADED)
def _compile(target: str, ranks: int, write: Callable[..., str], *settings: Hashable) -> Model:
    return _graphs.compile_graph(_NAME, os.fsencode(write(*settings)), _native.Flags(target, "none"), (ranks, 1))[1]


def _model(group: Group, write: Callable[..., str], *settings: Hashable) -> Model:
    return _compile(_native.target(), group.job.count, write, *settings)


def _execute(group: Group, model: Model, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
    def run() -> Any:
        current_rank.set(group.job.rank)
        [spec] = model.outputs
        return model.run([*map(as_port, inputs, model.inputs)], out={spec.name: as_port(output, spec)})

    with _breakdown.as_a_whole():
        execution = contextvars.copy_context().run(run)
    on_chip.note_run()
    if _reports.are_wanted():
        _reports.record(execution.report)
    return output


def _text(emit: Callable[..., Value], element: str, count: int, *settings: Hashable) -> str:
    graph = Graph()
    graph.locate("collective", "torch.distributed", *calling_line())
    return graph.text(_NAME, [emit(graph.parameter(element, [count]), *settings)])


def _run(group: Group, emit: Callable[..., Value], x: Tensor, count: int, *settings: Hashable) -> Tensor:
    """`emit` gives `count` elements of the type of `x`."""
    output = torch.empty(count, dtype=CARRIERS.get(x.dtype, x.dtype), device="cpu")
    if count:
        model = _model(group, _text, emit, ELEMENTS[x.dtype], len(x), *settings)
        _execute(group, model, [x], output)
    return output.to(x.dtype)


def _emit_reduction(x: Value, op: str, count: int, ranks: Ranks, reduction: str) -> Value:
    reducer = _REDUCERS[reduction]
    reducer = _ON_BOOLEANS.get(reducer, reducer) if x.element == "pred" else reducer
    combine = x.graph.computation(lambda a, b: a.binary(reducer, b), x.element, x.element)
    along = {"dimensions": [0]} if op == "reduce-scatter" else {}
    total = x.graph.emit(op, x.element, [count], x, replica_groups=[ranks], to_apply=combine, **along)
    return total / len(ranks) if reduction == "AVG" else total


def _reduce(group: Group, op: str, x: Tensor, count: int, reduction: str) -> Tensor:
    if x.is_complex() and reduction in ("SUM", "AVG"):
        return _reduce(group, op, x.view(x.dtype.to_real()), 2 * count, reduction).view(x.dtype)
    if x.dtype not in ELEMENTS:
        raise UnsupportedError(f"not supported: ReduceOp.{reduction} of {x.dtype}")
    needs_integers = reduction in ("BAND", "BOR", "BXOR")
    if x.is_floating_point() if needs_integers else reduction == "AVG" and x.dtype == torch.bool:
        raise TypeError(f"Cannot use ReduceOp.{reduction} with {x.dtype}")
    return _run(group, _emit_reduction, x, count, op, count, group.ranks, reduction)


def all_reduce(group: Group, x: Tensor, reduction: str) -> Tensor:
    return _reduce(group, "all-reduce", x, len(x), reduction)


def reduce_scatter(group: Group, x: Tensor, reduction: str) -> Tensor:
    return _reduce(group, "reduce-scatter", x, len(x) // len(group.ranks), reduction)


def _emit_move(x: Value, op: str, count: int, ranks: Ranks) -> Value:
    along = {} if op == "collective-broadcast" else {"dimensions": [0]}
    return x.graph.emit(op, x.element, [count], x, replica_groups=[ranks], **along)


def _move(group: Group, op: str, x: Tensor, growth: int, ranks: Ranks) -> Tensor:
    if not len(x):
        return x
    carried = x if x.dtype in _CARRIED_AS_THEY_ARE else x.view(torch.uint8)
    count = len(carried) * growth
    return _run(group, _emit_move, carried, count, op, count, ranks).view(x.dtype)


def all_gather(group: Group, x: Tensor) -> Tensor:
    return _move(group, "all-gather", x, len(group.ranks), group.ranks)


def all_to_all(group: Group, x: Tensor) -> Tensor:
    return _move(group, "all-to-all", x, 1, group.ranks)


def broadcast(group: Group, x: Tensor, root: int) -> Tensor:
    """The first rank of a group is the one that sends."""
    return _move(group, "collective-broadcast", x, 1, group.ranks[root:] + group.ranks[:root])


def _send_text(count: int, peer: int) -> str:
    return f"""HloModule {_NAME}
        ENTRY main {{
          x = u8[{count}] parameter(0)
          token = token[] after-all()
          start = (u8[{count}], u32[], token[]) send(x, token), channel_id={peer}
          done = token[] send-done(start), channel_id={peer}
          ROOT first = u8[1] slice(x), slice={{[0:1]}}
        }}"""


def _receive_text(count: int, peer: int) -> str:
    return f"""HloModule {_NAME}
        ENTRY main {{
          token = token[] after-all()
          start = (u8[{count}], u32[], token[]) recv(token), channel_id={peer}
          done = (u8[{count}], token[]) recv-done(start), channel_id={peer}
          ROOT x = u8[{count}] get-tuple-element(done), index=0
        }}"""


def send(group: Group, data: Tensor, peer: int) -> None:
    """Takes bytes, and does not wait for the peer, which is a rank of the job."""
    if len(data):
        _execute(group, _model(group, _send_text, len(data), peer), [data], data.new_empty(1))


def receive(group: Group, count: int, peer: int) -> Tensor:
    data = torch.empty(count, dtype=torch.uint8, device="cpu")
    return _execute(group, _model(group, _receive_text, count, peer), [], data) if count else data
