"""Sends a job's metrics to the tools that its `metrics` section names.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage` and `analysis`.
"""
