"""The health probes that test a node's GPUs, memory, disk and links, each in a forked child of the
agent.

It may import what `infra.agent` may, and these packages of `infra.agent`: `common` and `link`.
"""
