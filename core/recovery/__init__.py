"""Decides a job's next move: diagnoses faults, places ranks on nodes, keeps spares and resizes.
Start at `decide` in `decisions.py`.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint` and `health`.
"""
