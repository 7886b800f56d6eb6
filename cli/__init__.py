"""The `regrow` command. Private."""
