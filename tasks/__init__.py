"""The Prefect tasks: one for each stage of a job.

It may import `infra` and `core`.
"""
