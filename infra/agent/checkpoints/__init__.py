"""Keeps a node's in-memory snapshots and serves them to workers and other nodes.

It may import what `infra.agent` may, and these packages of `infra.agent`: `common`, `link`,
`probes`, `workers` and `health`.
"""
