"""Translates a HyperPodPyTorchJob manifest into the fields of a job file.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health`, `recovery`, `providers` and `compat`.
"""
