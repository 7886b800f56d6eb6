"""Forks a node's workers and other child processes, passes commands to them, and reports their
progress and exits.

It may import what `infra.agent` may, and these packages of `infra.agent`: `common`, `link` and
`probes`.
"""
