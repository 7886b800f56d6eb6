"""Retrains a model when its data has changed, and keeps its versions in a registry.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics`, `agent`, `providers`, `jobs`, `controller` and `cluster`.
"""
