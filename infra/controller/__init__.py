"""Runs one job: notices faults in what its agents report, journals each decision and carries it
out.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics`, `agent`, `providers` and `jobs`.
"""
