"""Forms and aborts process groups, sends values between ranks, and reads how a model is sharded.

It may import `core`, and these packages of `training`: `torch_compat`, `util` and `state`.
"""
