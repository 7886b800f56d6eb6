"""Saves a rank's place in a script's own DataLoader, stream or other iterable, and resumes there.

It may import `core`, and every package of `training` from `distributed` down.
"""
