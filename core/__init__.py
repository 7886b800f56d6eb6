"""Regrow's decisions and data formats, as pure logic: no I/O and no clock.

It imports no other part of Regrow, and neither Prefect, boto3 nor torch.
"""
