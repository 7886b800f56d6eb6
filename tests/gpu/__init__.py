"""The GPU check. docs/how-to/gpu-check.md is its manual."""
