"""The Prefect flows, which call the tasks in order. Start at `train.py`.

It may import `tasks`, `infra` and `core`.
"""
