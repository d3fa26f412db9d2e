import opentrn
import pytest


@pytest.fixture
def on_the_chip(monkeypatch):
    """The reports of a test, in which the sanitizer finds nothing and the CPU stands in for nothing."""
    import torch

    monkeypatch.setenv("OPENTRN_CACHE", "off")
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    torch.compiler.reset()
    torch.manual_seed(0)
    with opentrn.reports() as reports:
        yield reports
    assert not [fallback for report in reports for fallback in report["fallbacks"]]
