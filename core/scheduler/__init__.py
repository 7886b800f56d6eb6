"""Decides which jobs get the nodes of a cluster that several teams share.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job`, `protocol`,
`data`, `checkpoint`, `health`, `recovery`, `providers`, `compat` and `manifest`.
"""
