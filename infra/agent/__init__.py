"""The agent: one process on each node, which runs and watches its workers."""
