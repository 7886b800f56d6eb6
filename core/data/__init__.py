"""The order of samples and of gradient sums, as pure functions that do not depend on the number of
ranks.

It may import these packages of `core`: `common`, `config`, `reproducibility`, `job` and `protocol`.
"""
