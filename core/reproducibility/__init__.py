"""Records which code and data a run has read, and compares the two runs of `regrow verify`.

It also reads a script's source, to tell which variables and attributes hold training state.

It may import these packages of `core`: `common` and `config`.
"""
