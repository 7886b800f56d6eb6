"""Runs a shared cluster: its governor, its node pool and the processes of submitted jobs.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics`, `agent`, `providers`, `jobs` and `controller`.
"""
