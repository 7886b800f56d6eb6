"""Basic types and helpers that every other package may use: errors, the base model, units and text.

It imports no other package of Regrow.
"""
