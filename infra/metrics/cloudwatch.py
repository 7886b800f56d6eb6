"""Sends a job's main metrics to CloudWatch, which bills for each one."""

from collections.abc import Iterator

from regrow.core.config.spec import JobSpec
from regrow.infra.metrics.gauges import Gauge, Gauges
from regrow.infra.system.aws_account import AwsAccount, Json, as_bad_input

_SENT = {
    "step": ("Step", "Count"),
    "loss": ("Loss", "None"),
    "samples_per_second": ("Throughput", "Count/Second"),
    "world_size": ("WorldSize", "Count"),
    "goodput_ratio": ("Goodput", "None"),
}
_LARGEST = 2.0**360  # one value beyond it, or a NaN, would have the whole request refused


class CloudWatch:
    """The sink that sends the current gauges to CloudWatch once a minute."""

    seconds_between = 60.0

    def __init__(self, spec: JobSpec, gauges: Gauges) -> None:
        self._spec, self._gauges, self._account = spec, gauges, AwsAccount(spec)

    def send(self) -> None:
        job = [
            {"Name": "Job", "Value": self._spec.name.encode("ascii", "backslashreplace").decode()}
        ]
        data = [one | {"Dimensions": job} for one in _data(self._gauges.read())]
        namespace = self._spec.metrics.cloudwatch
        with as_bad_input(f"namespace {namespace}"):
            self._account.client("cloudwatch").put_metric_data(Namespace=namespace, MetricData=data)


def _data(gauges: list[Gauge]) -> Iterator[Json]:
    for gauge in gauges:
        if gauge.name in _SENT and abs(gauge.value) <= _LARGEST:
            name, unit = _SENT[gauge.name]
            yield {"MetricName": name, "Value": gauge.value, "Unit": unit}
    incidents = sum(one.value for one in gauges if one.name == "incidents_total")
    yield {"MetricName": "Incidents", "Value": incidents, "Unit": "Count"}
    training = any(one.value for one in gauges if one.labels == {"state": "training"})
    yield {"MetricName": "Training", "Value": int(training), "Unit": "None"}
