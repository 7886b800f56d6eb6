"""What every part of the agent shares: its settings, and the list of modules that it imports by
name.

It may import what `infra.agent` may.
"""
