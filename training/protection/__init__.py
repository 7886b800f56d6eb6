"""Protects a script that keeps its own loop: `regrow.protect`, and what `frameworks` builds on.

It may import `core`, and every package of `training` from `api` down.
"""
