"""What runs inside a worker. Private: use the names that `regrow` exports."""
