"""Represents a rank's training state as a snapshot: JSON metadata, tensors and their shards.

It may import `core`, and these packages of `training`: `torch_compat` and `util`.
"""
