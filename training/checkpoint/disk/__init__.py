"""The disk tier: writes, verifies and reads checkpoints in the format of
`torch.distributed.checkpoint` (DCP).

It may import what `training.checkpoint` may.
"""
