"""Finds the state that a script's loop keeps outside what it has listed, and saves it or refuses
the loop.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state` and
`distributed`.
"""
