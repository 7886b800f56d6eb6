"""Reads journals and fault traces for the report and the planner.

It may import `core`, and these packages of `infra`: `system`, `state` and `storage`.
"""
