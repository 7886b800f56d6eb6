"""Gives a submitted job the nodes that a shared cluster's governor grants it.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
