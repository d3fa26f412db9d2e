"""Leads pytest to our plugin under `opentrn exec`, whose Python may lack what the package needs to be imported."""

from importlib.util import find_spec

pytest_plugins = ["opentrn.pytest_plugin"] if find_spec("ml_dtypes") else []
