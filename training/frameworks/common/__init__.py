"""What the adapters for all frameworks share.

It may import what `frameworks` may, and no adapter.
"""
