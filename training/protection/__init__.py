"""Protects a script that keeps its own loop. It may import `api` and the packages below it."""
