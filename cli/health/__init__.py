"""Holds the commands that inject a fault, diagnose a log and check a machine.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs`, `status`,
`report`, `plan` and `checkpoint`.
"""
