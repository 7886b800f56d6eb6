"""Estimates what faults will cost a job, by formula and by simulation, for `regrow plan`.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health`, `recovery`, `providers`, `compat`, `manifest`, `scheduler` and
`goodput`.
"""
