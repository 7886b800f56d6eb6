"""The messages between the controller, agents and workers, and their encoding.

It may import these packages of `core`: `common`, `config`, `reproducibility` and `job`.
"""
