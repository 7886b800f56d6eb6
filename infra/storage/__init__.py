"""Reads and writes checkpoints and other files in a folder or under an S3 prefix. `factory` picks
the backend.

It may import `core`, and these packages of `infra`: `system` and `state`.
"""
