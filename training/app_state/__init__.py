"""Captures the state of the script's model, optimizers and other objects, and loads saved state
back into them.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed` and `discovery`.
"""
