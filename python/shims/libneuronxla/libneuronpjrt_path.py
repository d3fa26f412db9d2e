from opentrn import _pjrt


def libneuronpjrt_path() -> str:
    # `torch_xla` always asks this, and calls `configure_environment` only without `torch_neuronx.xla`.
    _pjrt.attach()
    return _pjrt.library_path()
