"""The GPU check. docs/gpu-check.md is its manual."""
