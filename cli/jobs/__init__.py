"""Holds the commands that check, start, resize and stop a job.

It may import anything outside `cli`, and `cli.common`.
"""
