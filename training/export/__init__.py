"""Reads a checkpoint's weights for `regrow export`.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data`, `reduction`, `health`, `checkpoint`, `runtime`,
`api` and `recipes`.
"""
