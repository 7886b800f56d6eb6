"""The real controller, with its flow, tasks and threads, in a seeded world of faults."""
