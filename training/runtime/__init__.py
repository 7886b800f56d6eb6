"""The worker process, and the Session through which every adapter saves and restores training
state.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data`, `reduction`, `health` and `checkpoint`.
"""
