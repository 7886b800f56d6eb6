"""Holds the pure decisions of the Slurm and Kubernetes providers. Only those providers use it.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health` and `recovery`.
"""
