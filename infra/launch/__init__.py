"""Turns the machines on which `regrow launch` runs into a job's nodes."""
