"""Holds the commands that read a job's files: status, events, logs and metrics.

It may import anything outside `cli`, and these packages of `cli`: `common` and `jobs`.
"""
