"""The memory tier: writes a rank's snapshots to its node's snapshot store, and reads them from any
node's.

It may import what `training.checkpoint` may.
"""
