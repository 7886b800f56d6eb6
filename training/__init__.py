"""What runs inside a worker process. Private: use the names that `regrow` exports."""
