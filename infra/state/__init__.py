"""Reads and writes the files under REGROW_HOME: each job's journal, progress, loss curve and leader
record.

It may import `core`, and `infra.system`.
"""
