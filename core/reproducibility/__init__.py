"""Records which code and data a run has read, and compares the two runs of `regrow verify`.

It may import these packages of `core`: `common` and `config`.
"""
