"""Protects scripts that train through a framework, by patching it as it is imported.

It may import `core`, and every package of `training` but `export`.
"""
