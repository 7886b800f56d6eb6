"""The outside world: providers, agents, the coordinator and the journal. Private."""
