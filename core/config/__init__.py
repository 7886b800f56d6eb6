"""Defines the job file: its sections, how it is parsed, and how its errors are explained.

It may import `core.common`.
"""
