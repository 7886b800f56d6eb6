"""Runs nodes as Slurm batch jobs, or as steps of the controller's own allocation."""
