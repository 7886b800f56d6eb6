"""Saves and restores training state. `restorer` chooses where a generation's state is restored
from, and `manager` takes the snapshots and checkpoints.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data`, `reduction` and `health`.
"""
