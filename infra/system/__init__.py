"""Access to this machine: processes, signals, files, log files, mounts and sockets.

It may import `core`.
"""
