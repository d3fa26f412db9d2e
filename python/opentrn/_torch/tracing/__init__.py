"""`torch_neuronx.trace` and its companions.

`capture` records a function's operations, and `compiling` makes them one NEFF. `script` wraps its `package` in a
TorchScript module, whose one operator is `execute`. `vendor` turns a file of the vendor's into the same form.
"""
