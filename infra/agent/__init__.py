"""What runs on a node, beside its workers."""
