"""The front end of the PJRT plugin: what `crates/python/src/pjrt.rs` calls."""

import functools
import io
import json
from typing import Any, NamedTuple

from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir

from .. import _graphs, _native, _reports, _stablehlo
from .._errors import InputError, UnsupportedError
from .exit import unless_exiting
from .partition import partition

_DEFAULT_DEVICES = 8
_MOST_DEVICES = 1024
# In the order of `PJRT_Buffer_Type`, from 1, as MLIR spells them.
_ELEMENTS = (
    "i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64 f16 f32 f64 bf16 complex<f32> complex<f64> f8E5M2 f8E4M3FN f8E4M3B11FNUZ "
    "f8E5M2FNUZ f8E4M3FNUZ i4 ui4 token i2 ui2 f8E4M3 f8E3M4 f8E8M0FNU f4E2M1FN"
).split()

Shape = tuple[int, list[int]]


class Compiled(NamedTuple):
    """The fields of `Program` in `crates/pjrt`."""

    name: str
    neff: bytes
    arguments: list[Shape]
    results: list[Shape]
    donated: list[int]
    devices: list[int]
    partitions: int
    assignment: bytes
    shardings: bytes


@functools.cache
def target() -> str:
    """The devices' chip, which is fixed once they exist."""
    return _native.target()


def machine() -> tuple[str, int]:
    devices = _native.settings().cores or _DEFAULT_DEVICES
    if devices > _MOST_DEVICES:
        raise InputError(f"NEURON_RT_NUM_CORES or NEURON_RT_VISIBLE_CORES asks for more than {_MOST_DEVICES} devices")
    return target(), devices


def wants_reports() -> bool:
    return _reports.are_wanted()


def record(report: str) -> None:
    _reports.record(json.loads(report))


def _shape(kind: ir.Type) -> Shape:
    if not isinstance(kind, ir.RankedTensorType) or str(kind.element_type) not in _ELEMENTS:
        raise UnsupportedError(f"not supported: an argument or result of type {kind}")
    return _ELEMENTS.index(str(kind.element_type)) + 1, list(kind.shape)


def _pair_donors(main: Any) -> list[int]:
    """Gives each donated argument a result of its type to become, if there is one. Returns their positions."""
    attributes = [{named.name: named.attr for named in each} for each in main.attributes.get("arg_attrs", [])]
    free = dict(enumerate(main.type.results))
    donated = []
    # Those that JAX has paired choose first.
    for position, own in sorted(enumerate(attributes), key=lambda pair: "tf.aliasing_output" not in pair[1]):
        paired = own.pop("tf.aliasing_output", None)
        donor = own.pop("jax.buffer_donor", None)
        if paired is None and donor is None:
            continue
        donated.append(position)
        kind = main.type.inputs[position]
        result = next((n for n in (free if paired is None else [paired.value]) if free.get(n) == kind), None)
        if result is not None and 0 not in kind.shape:
            del free[result]
            own["tf.aliasing_output"] = mlir.i32_attr(result)
    if donated:
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in attributes])
    return donated


def _device_ids(assignment: bytes) -> list[int]:
    """Reads a `DeviceAssignmentProto` of one replica, whose contents jaxlib does not show.

    As a row of varints it is two tagged counts, and for each partition a tag, a length, a tag, a length and the id.
    """
    numbers = []
    value = 0
    shift = 0
    for byte in assignment:
        value = value | (byte & 0x7F) << shift
        shift = shift + 7
        if byte < 0x80:
            numbers.append(value)
            value = shift = 0
    return numbers[8::5]


def compile(code: bytes, serialised_options: bytes) -> Compiled:
    options = _jax.CompileOptions.ParseFromString(serialised_options)
    if options.num_replicas != 1 or options.parameter_is_tupled_arguments:
        raise UnsupportedError("not supported: replicas and tupled arguments, which JAX itself does not use")
    assignment = options.device_assignment or _jax.DeviceAssignment.create([[*range(options.num_partitions)]])
    devices = _device_ids(assignment.serialize())
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = _jax.mlir.deserialize_portable_artifact(code, context)
        shardings = partition(module, len(devices))
        main: Any = ir.SymbolTable(module.operation)["main"]
        name = module.operation.attributes["sym_name"].value if "sym_name" in module.operation.attributes else "main"
        arguments = [*map(_shape, main.type.inputs)]
        results = [*map(_shape, main.type.results)]
        donated = _pair_donors(main)
        module.operation.write_bytecode(bytecode := io.BytesIO())
    hlo = _stablehlo.to_hlo(bytecode.getvalue())
    neff, _ = unless_exiting(lambda: _graphs.compile_graph(name, hlo, _native.Flags(target()), (1, len(devices))))
    return Compiled(
        name, neff, arguments, results, donated, devices, len(devices), assignment.serialize(), shardings.encode()
    )
