"""Watches a node's hardware, network, Spot notices and worker output, and runs its health probes.

It may import what `infra.agent` may, and these packages of `infra.agent`: `common`, `link`,
`probes` and `workers`.
"""
