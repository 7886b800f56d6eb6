"""Translates a HyperPodPyTorchJob manifest into the fields of a job file."""
