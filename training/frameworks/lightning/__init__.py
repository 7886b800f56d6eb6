"""The adapter for Lightning, under both of its package names.

It may import what `frameworks` may, and `frameworks.common`.
"""
