"""The agent's connection to the controller, with the queue of worker output that waits to be sent.

It may import what `infra.agent` may, and `infra.agent.common`.
"""
