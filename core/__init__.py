"""Pure logic: no I/O, no clock, and no Prefect, boto3 or torch. Private."""
