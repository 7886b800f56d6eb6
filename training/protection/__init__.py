"""Protects a script that keeps its own loop: `regrow.protect`, and the engine behind `frameworks`.

It may import `core`, and every package of `training` from `api` down.
"""
