"""Holds `regrow report`, which writes one HTML page about a job's faults and cost.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs` and `status`.
"""
