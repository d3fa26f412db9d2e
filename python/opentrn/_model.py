"""Loading a program, and running it."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _native, _portability
from ._errors import InputError
from ._findings import Findings
from ._profile import Profile
from ._ranks import current_rank
from ._tensors import TensorSpec, as_bytes, new_output, numpy_type, readable, writable

_MAX_LISTED = 10


class Outputs(dict[str, np.ndarray]):
    """A run's outputs by name, in the model's order."""

    _model: _native.Model
    _execution: _native.Execution

    @property
    def report(self) -> dict[str, Any]:
        """What ran, and the evidence that it relied on: the same as `opentrn run --report`."""
        return json.loads(self._model.report(self._execution))

    def __reduce__(self) -> tuple[type, tuple[dict[str, np.ndarray]]]:
        return dict, (dict(self),)


class Model:
    """A decoded program, made by `load`. It holds no state between runs, so threads can share it."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    chip: str
    """`trn1`, `trn2` or `trn3`."""
    cores: int
    """Physical cores that the program takes."""

    _is_kernel = False

    def __init__(self, native: _native.Model, sources: Sequence[str] = ()) -> None:
        self._native = native
        self._sources = sources
        self.chip = native.chip()
        self.cores = native.cores()
        self.inputs = tuple(
            TensorSpec(name, numpy_type(kind), tuple(shape)) for name, kind, shape, _ in native.inputs()
        )
        self.outputs = tuple(
            TensorSpec(name, numpy_type(kind), tuple(shape), None if alias is None else self.inputs[alias].name)
            for name, kind, shape, alias in native.outputs()
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<opentrn.Model for {self.chip} ({inputs}) -> ({outputs})>"

    def run(
        self,
        inputs: Mapping[str, object] | Sequence[object] = (),
        *,
        out: Mapping[str, object] | None = None,
        threads: int | None = None,
        strict: bool = False,
        check: bool | None = None,
        schedule_seed: int | None = None,
        max_steps: int | None = None,
        rounding_seed: int | None = None,
    ) -> Outputs:
        """Runs on NumPy arrays or DLPack tensors, given by name or in the order of `self.inputs`.

        `out` names arrays to write in place of new ones. Inputs stay unchanged unless they are also in `out`, which
        is how an aliased output is updated with no copy. The GIL is released, and no other thread may write the
        arrays meanwhile. With `check`, an error that the sanitizer finds is a `ProgramError`, and a warning a
        `RuntimeWarning`; by default only NKI kernels are checked. The other arguments are those of `opentrn run`.
        """
        out = {} if out is None else out
        if out:
            _check_names("output", out, self.outputs, needed=False)
        read = self._readable(inputs)
        outputs = Outputs(
            (spec.name, writable(out[spec.name], spec) if spec.name in out else new_output(self._native, n, spec))
            for n, spec in enumerate(self.outputs)
        )
        settings = _settings(threads, strict, check, schedule_seed, max_steps, rounding_seed)
        settings["new_outputs"] = [name not in out for name in outputs]
        outputs._model = self._native
        outputs._execution = self._native.execute([*map(as_bytes, read)], [*map(as_bytes, outputs.values())], settings)
        if (check or self._is_kernel) and (found := self._native.warnings(outputs._execution)):
            Findings(*found).warn(strict=strict or _native.settings().strict)
        return outputs

    def check(
        self,
        inputs: Mapping[str, object] | Sequence[object] | None = None,
        *,
        threads: int | None = None,
        max_steps: int | None = None,
    ) -> Findings:
        """Runs under the sanitizer, as `opentrn check` does. The default inputs are random."""
        buffers = None if inputs is None else [*map(as_bytes, self._readable(inputs))]
        return Findings(*self._native.check(buffers, _settings(threads, False, True, None, max_steps)))

    def profile(
        self,
        inputs: Mapping[str, object] | Sequence[object] | None = None,
        *,
        trace: str | os.PathLike[str] | None = None,
    ) -> Profile:
        """Models the time on the chip, as `opentrn profile` does. `trace` is an NTFF to show beside the model.

        Inputs matter only where branches or skipped transfers depend on them. The default inputs are random.
        """
        buffers = None if inputs is None else [*map(as_bytes, self._readable(inputs))]
        read = [os.path.abspath(path) for path in (*self._sources, trace) if path is not None]
        return Profile(self._native.profile(buffers, trace), read)

    def _readable(self, inputs: Mapping[str, object] | Sequence[object]) -> list[np.ndarray]:
        return [readable(value, spec) for value, spec in zip(self._in_order(inputs), self.inputs, strict=True)]

    def _in_order(self, inputs: Mapping[str, object] | Sequence[object]) -> Sequence[object]:
        if isinstance(inputs, Mapping):
            _check_names("input", inputs, self.inputs, needed=True)
            return [inputs[spec.name] for spec in self.inputs]
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs must be a dict, a list or a tuple of arrays, not {type(inputs).__name__}")
        if len(inputs) != len(self.inputs):
            raise InputError(f"the model has {len(self.inputs)} inputs, not {len(inputs)}")
        return inputs


def _check_names(role: str, given: Mapping[str, object], specs: Sequence[TensorSpec], needed: bool) -> None:
    known = {spec.name for spec in specs}
    problems = [f"{name!r} is not an {role} of this model" for name in given if name not in known]
    problems += [f"{role} {spec} is missing" for spec in specs if needed and spec.name not in given]
    if problems:
        more = [f"and {len(problems) - _MAX_LISTED} more"] * (len(problems) > _MAX_LISTED)
        raise InputError("; ".join(problems[:_MAX_LISTED] + more) + f" (`model.{role}s` lists them)")


def _settings(
    threads: int | None,
    strict: bool,
    check: bool | None,
    schedule_seed: int | None,
    max_steps: int | None,
    rounding_seed: int | None = None,
) -> dict[str, object]:
    return {
        "threads": _at_least(1, "threads", threads),
        "strict": bool(strict),
        "check": None if check is None else bool(check),
        "rank": current_rank.get(),
        "is_preview": False,
        "new_outputs": (),
        "schedule_seed": _at_least(0, "schedule_seed", schedule_seed),
        "rounding_seed": _at_least(0, "rounding_seed", rounding_seed),
        "max_steps": _at_least(0, "max_steps", max_steps),
    }


def _at_least(least: int, name: str, value: int | None) -> int | None:
    if value is not None and not least <= value < 2**64:
        raise InputError(f"{name} must be from {least} to 2**64 - 1, not {value}")
    return value


def load(program: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Model:
    """Loads any program that `opentrn run` takes but StableHLO, from a path or from the file's bytes."""
    given = bytes(program) if isinstance(program, bytes | bytearray | memoryview) else os.fspath(program)
    source = None if isinstance(given, bytes) else os.path.abspath(given)
    native, files, notes = _native.load(given)
    _portability.give(notes, source or "<HLO>", strict=False)
    return Model(native, [os.path.abspath(file) for file in files])
