"""The Prefect flows. `train` runs a job, `retrain` renews a model and `govern` shares a cluster."""
