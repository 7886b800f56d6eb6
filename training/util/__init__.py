"""Process-level basics of a worker: its device, sockets, signals, random seeds and link to the
agent.

It may import `core`, and `training.torch_compat`.
"""
