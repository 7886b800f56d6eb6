"""The agent: one process on each node, which carries out the controller's commands and reports what
happens there.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis` and
`metrics`.
"""
