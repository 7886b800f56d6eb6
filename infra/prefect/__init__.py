"""Runs Regrow's own Prefect server and worker, and holds the workarounds for Prefect's internals.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics`, `agent`, `providers`, `jobs`, `controller`, `cluster` and `retraining`.
"""
