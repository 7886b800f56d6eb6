"""Holds `regrow plan`, which estimates what faults will cost a job.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs`, `status` and
`report`.
"""
