"""A worker's checks on itself: hangs, slow steps, NaN and silent data corruption.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data` and `reduction`.
"""
