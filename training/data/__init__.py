"""Loads each step's micro-batches in a reproducible order, from map-style datasets, streams and
token files.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery` and `app_state`.
"""
