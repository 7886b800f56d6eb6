"""Runs nodes on EC2 instances or in a SageMaker HyperPod cluster.

It may import what `infra.providers` may, and the modules there, but no other provider.
"""
