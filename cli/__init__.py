"""The `regrow` command.

It may import every other package, but loads torch and Prefect only in the commands that use them.
"""
