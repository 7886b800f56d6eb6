"""Judges health signals: probe results, hardware errors, hangs, stragglers, partitions, log rules
and wrong numbers.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data` and `checkpoint`.
"""
