"""The endpoint that Prometheus scrapes."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server

from regrow.core.common.errors import BadInput
from regrow.infra.metrics.gauges import DESCRIPTIONS, Gauges


class Prometheus:
    """The sink that serves the current gauges over HTTP."""

    seconds_between = 5.0  # between attempts to listen

    def __init__(self, address: str, job: str, gauges: Gauges) -> None:
        self._address, self._job, self._gauges = address, job, gauges
        self._listening = False

    def send(self) -> None:
        """Start listening, unless that has already succeeded."""
        if not self._listening:
            host, _, port = self._address.rpartition(":")
            (registry := CollectorRegistry()).register(self)
            try:
                start_http_server(int(port), host.strip("[]"), registry)
            except OSError as error:
                raise BadInput(
                    f"cannot listen on {self._address} ({error.strerror}). Free that port, or "
                    "name another address of this machine."
                ) from None
            self._listening = True

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape."""
        gauges = self._gauges.read()
        for name, description in DESCRIPTIONS.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            family = Metric(f"regrow_{name.removesuffix('_total')}", description, kind)
            for gauge in [one for one in gauges if one.name == name]:
                # Prometheus keeps the label `job` for itself.
                labels = {"regrow_job": self._job, **gauge.labels}
                family.add_sample(f"regrow_{name}", labels, float(gauge.value))
            yield family
