"""Turns the machines on which `regrow launch` runs into a job's nodes.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
