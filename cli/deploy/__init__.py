"""Holds the commands that serve, schedule and send Prefect deployments, and prepare AWS for them.

It may import anything outside `cli`, and these packages of `cli`: `common`, `jobs`, `status`,
`report`, `plan`, `checkpoint`, `health` and `cluster`.
"""
