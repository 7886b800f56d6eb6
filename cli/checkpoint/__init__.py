"""Holds the commands that list and export checkpoints.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs`, `status`,
`report` and `plan`.
"""
