"""The events in a job's journal, and the state that is folded from them.

It may import these packages of `core`: `common`, `config` and `reproducibility`.
"""
