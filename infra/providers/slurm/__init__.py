"""Runs nodes as Slurm batch jobs, or as steps of the controller's own allocation.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
