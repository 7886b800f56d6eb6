"""Sends a job's metrics to the tools that its `metrics` section names."""
