"""From StableHLO to HLO, by way of jaxlib. The `opentrn` command runs this file alone, as a filter."""

import sys


def to_hlo(module: bytes) -> bytes:
    """Takes text, bytecode or a portable artifact. Raises `ImportError` without jaxlib, `ValueError` for bad input."""
    from jaxlib import _jax

    if module.startswith((b"\xff\xfe", b"\xfe\xff")):
        module = module.decode("utf-16", "replace").encode()
    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(
            module.removeprefix(b"\xef\xbb\xbf"), use_tuple_args=False, return_tuple=False
        )
    except RuntimeError as error:
        raise ValueError(f"jaxlib cannot turn this StableHLO into HLO: {str(error)[:2000]}") from None
    return computation.as_serialized_hlo_module_proto()


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(to_hlo(sys.stdin.buffer.read()))
    except ValueError as refusal:
        print(refusal)
        sys.exit(2)
