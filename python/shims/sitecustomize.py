"""Offers `_torch_xla` as `torch_xla` to the programs that need it, where no real one is installed.

Libraries change their ways when they find a `torch_xla`, so it is not on the path. A finder of last resort gives it to
an `import`, but neither to a search nor to an installed package that is ready to do without it.

Python runs this as it starts, so it imports nothing that is not loaded yet.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType

_HERE = os.path.dirname(__file__)
# The second has the third's name until the first is imported.
_IMPORTERS = ("importlib", "importlib._bootstrap", "_frozen_importlib")


class XlaFinder:
    def __init__(self) -> None:
        # The folders whose `sitecustomize` has been run. One that passes the turn on comes back to this module.
        self.customized: set[str] = set()

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> "ModuleSpec | None":
        if name != "torch_xla":
            return None
        frame = sys._getframe(2)
        if frame.f_code.co_name != "_find_and_load_unlocked":
            return None
        while frame.f_back is not None and frame.f_globals.get("__name__") in _IMPORTERS:
            frame = frame.f_back
        if self.is_probe(frame):
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(_HERE, "_torch_xla", "__init__.py"))

    @staticmethod
    def is_probe(frame: "FrameType") -> bool:
        """Whether a frame belongs to an installed package, and is inside a `try`."""
        import dis

        if {"site-packages", "dist-packages"}.isdisjoint(frame.f_code.co_filename.split(os.sep)):
            return False
        guards = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
        return any(guard.start <= frame.f_lasti < guard.end for guard in guards)


def _run_the_hidden_module(customized: "set[str]") -> None:
    """The `sitecustomize` that Python would have run, were this one not ahead of it on the path."""
    [path_finder] = [finder for finder in sys.meta_path if getattr(finder, "__name__", "") == "PathFinder"]
    for folder in sys.path:
        if folder in customized or os.path.isdir(os.path.join(folder, "_torch_xla")):
            continue
        if (spec := path_finder.find_spec("sitecustomize", [folder])) is not None and spec.loader is not None:
            from importlib.util import module_from_spec

            customized.add(folder)
            sys.modules["sitecustomize"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["sitecustomize"])
            return


def _the_finder() -> XlaFinder:
    """A process has one, however often this module runs."""
    for finder in sys.meta_path:
        if hasattr(finder, "is_probe"):
            return finder  # type: ignore[return-value]
    sys.meta_path.append(finder := XlaFinder())
    return finder


_finder = _the_finder()
if __name__ == "sitecustomize":
    _run_the_hidden_module(_finder.customized)
