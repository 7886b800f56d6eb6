"""Checkpoint and snapshot formats, and the rules for when to save, what to keep and what to restore
from.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol` and
`data`.
"""
