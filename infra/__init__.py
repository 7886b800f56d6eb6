"""The controller, the agents, the providers and storage: all that runs outside a worker.

It may import `core`, but not `training`.
"""
