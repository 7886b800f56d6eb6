"""Loads, opens, inspects, resizes and stops jobs, from outside their controller.

It may import `core`, and these packages of `infra`: `system`, `state`, `storage`, `analysis`,
`metrics`, `agent` and `providers`.
"""
