"""The `regrow` command line."""
