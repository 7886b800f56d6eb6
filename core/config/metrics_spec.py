"""The `metrics` section of a job file: the tools that receive a job's metrics."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regrow.core.common.fields import LocalPath, Section, Text

# The sinks that get every step. Each needs the extra of its name.
TRACKERS = ("tensorboard", "mlflow")
_ADDRESS = re.compile(r"(?:(?P<host>[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\]):)?(?P<port>[0-9]{1,5})")
_TRACKING_URI = re.compile(r"https?://[^/\s]|(?!http)[a-z][a-z0-9+]*://.|arn:aws|databricks$")
_PASSWORD = re.compile(r"://[^/:]*:.*@|[?&](password|token)=")


def _parse_address(value: object) -> str:
    match = _ADDRESS.fullmatch(str(value).strip())
    if not match or not 0 < int(match["port"]) < 2**16:
        raise ValueError("must be a port, or HOST:PORT to listen beyond loopback: 0.0.0.0:9400")
    return f"{match['host'] or '127.0.0.1'}:{int(match['port'])}"


def _switch(when_on: str) -> BeforeValidator:
    """Accept on and off for a text field, or `true` would become the name of a folder."""
    words = dict.fromkeys(["true", "yes", "on"], when_on) | dict.fromkeys(["false", "no", "off"])
    return BeforeValidator(lambda value: words.get(str(value).lower(), value))


def _check_namespace(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._/#-][A-Za-z0-9._/#: -]{0,254}", name) or name[:4] == "AWS/":
        raise ValueError("must be a CloudWatch namespace of your own, such as Regrow or Team/LLM")
    return name


def _check_tracking_uri(uri: str) -> str:
    if not _TRACKING_URI.match(uri):
        raise ValueError("must be MLflow's tracking URI, such as http://mlflow.internal:5000")
    if _PASSWORD.search(uri):
        raise ValueError(
            "holds a password, which would be stored with the job. Take it out, and set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        )
    return uri


class MetricsSpec(Section):
    """The tools that receive a job's metrics."""

    prometheus: Annotated[str, BeforeValidator(_parse_address)] | None = None
    cloudwatch: Annotated[
        Annotated[str, AfterValidator(_check_namespace)] | None, _switch("Regrow")
    ] = None
    tensorboard: Annotated[LocalPath | None, _switch("runs")] = None
    mlflow: Annotated[Text, AfterValidator(_check_tracking_uri)] | None = None
    mlflow_experiment: Annotated[Text, Field(min_length=1, max_length=500)] | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.mlflow_experiment and not self.mlflow:
            raise ValueError("has `mlflow_experiment`, and no `mlflow`. Add the tracking URI")
        return self

    @property
    def trackers(self) -> list[str]:
        """The enabled sinks that store every step."""
        return [name for name in TRACKERS if getattr(self, name)]

    @property
    def sinks(self) -> list[str]:
        return [
            name for name in ("prometheus", "cloudwatch") if getattr(self, name)
        ] + self.trackers
