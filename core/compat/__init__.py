"""Parses the command lines of torchrun and hyperpodrun.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health`, `recovery` and `providers`.
"""
