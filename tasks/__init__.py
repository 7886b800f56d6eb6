"""One retryable, idempotent Prefect task per stage of a job. Private."""
