"""Runs each node as a process group on this machine.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
