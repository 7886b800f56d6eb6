"""Sums each step's gradients, loss and buffers across ranks, exactly or through DDP and FSDP.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state` and `data`.
"""
