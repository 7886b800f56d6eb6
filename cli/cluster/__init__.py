"""Holds the commands of a shared cluster: govern, submit, queue, claim and release.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs`, `status`,
`report`, `plan`, `checkpoint` and `health`.
"""
