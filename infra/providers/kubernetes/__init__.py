"""Runs each node as a Kubernetes pod.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
