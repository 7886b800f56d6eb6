"""Accounts for a job's wall time, from its journal: kept steps, checkpoints, incidents and idle
nodes.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health`, `recovery`, `providers`, `compat`, `manifest` and `scheduler`.
"""
