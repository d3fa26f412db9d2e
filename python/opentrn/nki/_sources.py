"""Findings quote a kernel's lines from its files. Those of a notebook's cell are known only to Python."""

import linecache
import os
from collections.abc import Iterable

from ._core import keep_source


def keep_unsaved(files: Iterable[str]) -> None:
    for file in files:
        if not os.path.isfile(file) and (lines := linecache.getlines(file)):
            keep_source(file, "".join(lines))
