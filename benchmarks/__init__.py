"""Time and memory, each beside a peer. `python -m benchmarks` lists them."""
