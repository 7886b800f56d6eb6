"""Builds, installs and rehearses the folder that takes the check to a machine with no network."""
