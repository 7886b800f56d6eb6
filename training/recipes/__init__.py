"""Training scripts that ship with Regrow and are configured from the job file.

It may import `core`, and these packages of `training`: `torch_compat`, `util`, `state`,
`distributed`, `discovery`, `app_state`, `data`, `reduction`, `health`, `checkpoint`, `runtime` and
`api`.
"""
