"""Decides which jobs get the nodes of a cluster that several teams share."""
