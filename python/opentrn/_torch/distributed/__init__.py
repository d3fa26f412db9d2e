"""The back end `neuron` of `torch.distributed`.

`kernels` takes PyTorch's calls, and makes each a NEFF of `graphs`. The emulator runs it as a rank of a `job`, with the
schedules and sums of `crates/collectives`, whose messages `gloo` carries.
"""
