"""Defines what a provider of machines must implement, and finds a job's provider."""
