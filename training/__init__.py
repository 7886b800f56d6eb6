"""The code that runs inside a worker process. Scripts use the names that `regrow` exports.

It may import `core`, but neither `infra` nor Prefect.
"""
