"""The releases, and their files out of git's history."""

import subprocess

import pytest
from harness import ROOT

from conformance import corpus

RELEASES = {"0.1": "90c2f07"}


def git(*arguments):
    return corpus.git("-C", ROOT, *arguments).decode()


def is_in_history(release):
    """A shallow clone or a source archive lacks it."""
    try:
        return bool(git("rev-parse", f"{RELEASES[release]}^{{commit}}"))
    except subprocess.CalledProcessError:
        return False


def checkout(release, folder, *paths):
    if not is_in_history(release):
        pytest.skip(f"the history lacks release {release}")
    corpus.export(ROOT, folder, RELEASES[release], *paths)
