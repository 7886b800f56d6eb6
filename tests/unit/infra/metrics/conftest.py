from metrics_fixtures import files_limited_to, mlflow_app, read_board, tracking  # noqa: F401
