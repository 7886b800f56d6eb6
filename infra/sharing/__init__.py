"""Runs a shared cluster: its governor, its node pool and the processes of submitted jobs."""
