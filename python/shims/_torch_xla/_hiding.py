"""Keeps the stand-in from the libraries that look for `torch_xla`, and names what it lacks.

Python asks no finder about a module that is loaded, so from then on searches and imports are answered here.
"""

import builtins
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_LACKS = "is not supported by opentrn's stand-in for torch_xla. The real torch_xla also runs under `opentrn exec`"


def refusal(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(f"{module}.{name} {_LACKS}")

    return refuse


class _MissingModules:
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        if name.startswith("torch_xla."):
            raise ModuleNotFoundError(f"{name} {_LACKS}")


def hide() -> None:
    [is_probe] = {finder.is_probe for finder in sys.meta_path if hasattr(finder, "is_probe")}
    search = importlib.util.find_spec
    load = builtins.__import__

    @functools.wraps(search)
    def find_spec(name: str, package: str | None = None) -> Any:
        return None if name.partition(".")[0] == "torch_xla" else search(name, package)

    @functools.wraps(load)
    def import_(name: str, *arguments: Any, **named: Any) -> Any:
        if name.partition(".")[0] == "torch_xla" and is_probe(sys._getframe(1)):
            raise ModuleNotFoundError("No module named 'torch_xla'", name="torch_xla")
        return load(name, *arguments, **named)

    importlib.util.find_spec = find_spec
    builtins.__import__ = import_
    sys.meta_path.append(_MissingModules())
