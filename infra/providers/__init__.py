"""Defines what a provider of machines must implement, finds a job's provider, and holds what
several providers share.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics` and `agent`.
"""
