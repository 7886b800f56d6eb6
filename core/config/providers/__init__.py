"""Defines each provider's section of the job file and its traits, and registers the providers.

It may import what `core.config` may.
"""
