"""The names that `regrow` exports, which are adapters over a Session.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data`, `reduction`, `health`, `checkpoint` and `runtime`.
"""
