"""Holds the options and the terminal output that several commands share.

It may import anything outside `cli`.
"""
