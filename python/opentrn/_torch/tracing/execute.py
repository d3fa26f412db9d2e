"""The operator of a traced module: CPU tensors in, one NEFF, CPU tensors out."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ... import _breakdown, _native, _reports
from ..._errors import InputError, ProgramError
from ..._model import Model
from .. import on_chip
from ..checks import Checks
from ..device import seeds
from ..ports import CARRIERS
from ..stage import as_port
from . import package
from .package import Port

_loaded = WeakTensorKeyDictionary()


class Loaded:
    def __init__(self, packed: Tensor) -> None:
        neff, self.description = package.unpack(packed)
        self.model = Model(_native.Model.from_bytes(neff))
        self._specs = {spec.name: spec for spec in (*self.model.inputs, *self.model.outputs)}
        self._checks = Checks(
            _errors=[(ProgramError, message, (op, (file, line))) for message, op, file, line in self.description.checks]
        )
        inputs: dict[str | None, int] = {port.name: n for n, port in enumerate(self.description.inputs)}
        aliases = [
            (inputs[self._specs[port.name].alias], position)
            for position, port in enumerate(self.description.outputs)
            if port.name in self._specs and self._specs[port.name].alias in inputs
        ]
        self.updates = self.description.updates or aliases

    def _dtype(self, port: Port) -> torch.dtype:
        dtype = getattr(torch, port.dtype or self._specs[port.name].dtype.name, None)
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"PyTorch has no type for the traced module's tensor {port.name}")
        return dtype

    def _check(self, inputs: Sequence[Tensor]) -> None:
        for position, (tensor, port) in enumerate(zip(inputs, self.description.inputs, strict=True)):
            what = f"the weight {port.key}" if port.key else f"input {position}"
            if not tensor.is_cpu:
                raise InputError(f"a traced module takes CPU tensors, but {what} is on {tensor.device}")
            if list(tensor.shape) != list(port.shape):
                raise InputError(
                    f"Incorrect tensor shape at {what}: received {list(tensor.shape)}, expected {list(port.shape)}. "
                    "A traced module takes only the shapes of its example inputs"
                )
            if (port.dtype or port.name in self._specs) and tensor.dtype != self._dtype(port):
                raise InputError(
                    f"Incorrect tensor type at {what}: received {tensor.dtype}, expected {self._dtype(port)}"
                )

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._check(inputs)
        description = self.description
        types = [self._dtype(port) for port in description.outputs]
        outputs = [
            torch.empty(port.shape, dtype=CARRIERS.get(dtype, dtype), device="cpu")
            for port, dtype in zip(description.outputs, types, strict=True)
        ]
        read = {port.name: tensor for port, tensor in zip(description.inputs, inputs, strict=True)}
        written = {port.name: tensor for port, tensor in zip(description.outputs, outputs, strict=True)}
        if description.seed is not None:
            read[description.seed] = torch.from_numpy(seeds.draw(torch.default_generator)).view(torch.int64)
        verdicts = torch.empty(len(self._checks), dtype=torch.float32, device="cpu")
        if self._checks:
            written[self.model.outputs[-1].name] = verdicts
        given = {spec.name: as_port(read[spec.name], spec) for spec in self.model.inputs if spec.name in read}
        out = {name: as_port(tensor, self._specs[name]) for name, tensor in written.items() if tensor.numel()}
        with _breakdown.as_a_whole():
            execution = self.model.run(given, out=out)
        on_chip.note_run()
        if _reports.are_wanted():
            _reports.record(execution.report)
        if error := self._checks.first_error(verdicts.tolist()):
            raise error
        outputs = [output.to(dtype) for output, dtype in zip(outputs, types, strict=True)]
        for state, output in self.updates:
            inputs[state].data.copy_(outputs[output])
        return outputs

    def traced_batch(self) -> int:
        """Raises unless inputs and outputs share their first dimension, so that a batch can be cut."""
        ports = [port for port in (*self.description.inputs, *self.description.outputs) if not port.key]
        sizes = {port.shape[0] if port.shape else 0 for port in ports}
        if len(sizes) != 1 or 0 in sizes or self.updates:
            raise InputError(
                "dynamic batching needs a module without states, whose inputs and outputs have the same size in "
                f"dimension 0. This one has {', '.join(str(list(port.shape)) for port in ports)}"
            )
        return sizes.pop()

    def run_in_batches(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        step = self.traced_batch()
        batched = [position for position, port in enumerate(self.description.inputs) if not port.key]
        sizes = {len(inputs[position]) if inputs[position].ndim else 0 for position in batched}
        if len(sizes) != 1 or 0 in sizes:
            shapes = ", ".join(str(list(inputs[position].shape)) for position in batched)
            raise InputError(f"with dynamic batching, all inputs need the same size above 0 in dimension 0: {shapes}")
        [size] = sizes
        chunks = []
        for start in range(0, size, step):
            # The last row fills the last chunk. Zeros might be no valid input.
            rows = torch.arange(start, start + step, device="cpu").clamp_max(size - 1)
            chunks.append(self.run([x[rows] if position in batched else x for position, x in enumerate(inputs)]))
        return [torch.cat(pieces)[:size] for pieces in zip(*chunks, strict=True)]


def loaded(packed: Tensor) -> Loaded:
    if packed not in _loaded:
        _loaded[packed] = Loaded(packed)
    return _loaded[packed]


def forward(inputs: list[Tensor], packed: Tensor) -> list[Tensor]:
    program = loaded(packed)
    if len(inputs) != len(program.description.inputs):
        raise InputError(f"the traced module takes {len(program.description.inputs)} tensors, not {len(inputs)}")
    with torch.no_grad():
        return program.run_in_batches(inputs) if package.has_dynamic_batch(packed) else program.run(inputs)
