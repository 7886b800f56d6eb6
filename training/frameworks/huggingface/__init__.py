"""The adapter for the Hugging Face Trainer and its subclasses.

It may import what `frameworks` may, and `frameworks.common`.
"""
