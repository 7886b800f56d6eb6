"""The Prefect tasks that the flows call: one for each stage, each safe to retry."""
