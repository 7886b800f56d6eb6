"""Runs each node as a Kubernetes pod. Only the controller loads the Kubernetes client."""
