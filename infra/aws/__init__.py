"""Runs nodes on EC2 or HyperPod. Only jobs that use it import it, as boto3 is slow to load."""
