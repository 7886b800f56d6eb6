"""Turns the options of `regrow plan` into a request, with the source of each assumption."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from regrow.cli.common.options import parsed
from regrow.core.common.errors import BadInput
from regrow.core.common.units import count, format_seconds, parse_price, parse_wait
from regrow.core.goodput.ledger import GoodputReport
from regrow.core.planner import formula, history, option_values
from regrow.core.planner.history import Trace
from regrow.core.planner.simulation import Timings
from regrow.core.planner.study import FaultSource, StudyInput
from regrow.infra.analysis import traces
from regrow.infra.analysis.fault_sources import PoissonFaults, ReplayedFaults
from regrow.infra.analysis.goodput_reader import GoodputReader
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder

_MAX_SECONDS = 30 * formula.DAY
_MAX_FAULTS = 50_000
_FEW_FAULTS = 10
_PLOTS = (".png", ".svg", ".pdf")
_TIMES = ("detect", "replace", "resume", "restart", "save")
_OF_A_RESTART = ("detect", "replace", "restart")
_ONLY_SIMULATED = (*_TIMES, "from_storage", "spares", "checkpoint_every", "min_nodes", "seed")
_BY_HAND = Timings(600, 14400, None, 1800)


class Assumption(NamedTuple):
    """An input of the simulation, and where its value comes from."""

    value: float
    source: str


_HYPERPOD = "assumed: in AWS's P90 range for HyperPod"
_DEFAULTS = {
    "detect": Assumption(90, _HYPERPOD),
    "replace": Assumption(960, _HYPERPOD),
    "resume": Assumption(30, "assumed: with detect, AWS's 2 min for checkpointless recovery"),
    "restart": Assumption(1350, _HYPERPOD),
    "save": Assumption(10, "assumed"),
    "versus": Assumption(280 * 60, "assumed: AWS's figure for repair by hand"),
    "from_storage": Assumption(0.05, "assumed"),
}


def _parse_time(text: str) -> float:
    if (seconds := parse_wait(text)) > _MAX_SECONDS:
        raise ValueError("must be at most 30 days")
    if seconds and text.strip()[-1].isdigit():
        raise ValueError("needs a unit, such as 90s, 40m or 2h")
    return seconds


def _parse_interval(text: str) -> float:
    if not (seconds := _parse_time(text)):
        raise ValueError("must be longer than 0, such as 30m")
    return seconds


_PARSERS: dict[str, Callable[[str], Any]] = {
    "nodes": option_values.parse_sizes,
    "failure_rate": option_values.parse_rates,
    "gpu_hour_price": parse_price,
    "from_storage": option_values.parse_share,
    "checkpoint_every": _parse_interval,
    **dict.fromkeys(["gpu_hours", "days", "hours"], option_values.parse_amount),
    **dict.fromkeys([*_TIMES, "downtime", "versus"], _parse_time),
}


@dataclass
class PlanRequest:
    """What `regrow plan` was asked: the formula's estimates, and any study to simulate."""

    estimates: list[formula.Estimate]
    downtime: float | None
    versus: float | None
    notes: list[str]
    question: StudyInput | None = None
    assumptions: dict[str, Assumption] = field(default_factory=dict)
    plot: Path | None = None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_request(options: Mapping[str, Any]) -> PlanRequest:
    """Parse and cross-check the command's options."""
    given = {
        name: parsed(_flag(name), value, _PARSERS[name]) if name in _PARSERS else value
        for name, value in options.items()
        if value is not None and value is not False
    }
    _check_together(given)
    return _Reader(given).request()


def _check_together(given: Mapping[str, Any]) -> None:
    exclusive = [("failure_rate", "restarts", "trace"), ("gpu_hours", "days")]
    for names in [*exclusive, *(("downtime", one) for one in _OF_A_RESTART)]:
        if len(both := [_flag(name) for name in names if name in given]) > 1:
            raise BadInput(f"{both[0]} and {both[1]} would each settle the same thing. Keep one.")
    if ("restarts" in given) != ("hours" in given):
        raise BadInput("--restarts and --hours describe an earlier run together. Give both.")
    if given.keys().isdisjoint([*exclusive[0], "job"]):
        raise BadInput(
            "Say how often nodes fail: --failure-rate 0.05%, --restarts N with --hours H, "
            "--trace FILE or --job NAME. `regrow plan --help` has examples."
        )
    if "trace_nodes" in given and given.keys().isdisjoint(["trace", "restarts"]):
        raise BadInput("--trace-nodes is the size of a cluster in --trace or --restarts. Add one.")
    if "refill" in given and "trace" not in given:
        raise BadInput("--refill replaces the servers that fail in a --trace. Add one.")
    if "plot" in given and Path(given["plot"]).suffix.lower() not in _PLOTS:
        raise BadInput(f"--plot: {given['plot']} must end in one of {', '.join(_PLOTS)}.")
    if "plot" in given and not Path(given["plot"]).parent.is_dir():
        raise BadInput(f"--plot: {given['plot']} is in a folder that does not exist. Create it.")
    if "versus" in given and "downtime" not in given and not _simulates(given):
        raise BadInput("--versus is compared with --downtime. Add that, such as --downtime 40m.")


def _simulates(given: Mapping[str, Any]) -> bool:
    return not given.keys().isdisjoint(["simulate", "trace", "job", "plot", *_ONLY_SIMULATED])


class _Reader:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._notes = given, list[str]()
        self._folder = JobFolder.existing(given["job"]) if "job" in given else None
        self._job = GoodputReader(self._folder).read_report() if self._folder else None
        self._trace = self._read_trace()
        own = history.trace_of(self._job) if self._job else self._trace
        if not (sizes := given.get("nodes") or (own and [own.servers])):
            raise BadInput("--nodes is required. Give the job's size, such as --nodes 256.")
        self._sizes: list[int] = sizes
        for_gpus = not given.keys().isdisjoint(["gpu_hours", "gpus_per_node", "gpu_hour_price"])
        self._gpus: int = given.get("gpus_per_node") or (
            (self._job.state.membership.gpus_per_node or 8 * for_gpus) if self._job else 8
        )

    def request(self) -> PlanRequest:
        given, rates = self._given, self._rates()
        downtime, versus = given.get("downtime"), given.get("versus")
        estimates = [
            formula.estimate(
                nodes,
                rate,
                work_seconds=self._work(nodes),
                downtime=downtime,
                versus=versus,
                node_hour_price=self._price(),
            )
            for rate in rates
            for nodes in self._sizes
        ]
        request = PlanRequest(estimates, downtime, versus, self._notes)
        if _simulates(given):
            if estimates[1:]:
                raise BadInput("A simulation is of one size and one rate. Give one of each.")
            request.assumptions = self._assume()
            request.question = self._ask(estimates[0], request.assumptions)
            request.plot = given.get("plot") and Path(given["plot"])
        return request

    def _read_trace(self) -> Trace | None:
        given = self._given
        if "trace" not in given:
            if not self._job or "failure_rate" in given or "restarts" in given:
                return None
            if not (trace := history.trace_of(self._job)).faults:
                raise BadInput(f"The job {given['job']} has had no fault. Add a --failure-rate.")
            return trace
        trace = traces.read(Path(given["trace"]))
        if (servers := given.get("trace_nodes", trace.servers)) < trace.servers:
            raise BadInput(
                f"--trace-nodes: {servers} is below the trace's own {trace.servers} nodes. "
                "Raise it, or give the job's size with --nodes."
            )
        if not (trace.complete or "trace_nodes" in given):
            self._notes.append(
                f"The trace names only the {servers} servers that failed. If its cluster had more, "
                "say how many with --trace-nodes, or the rate is too high."
            )
        return (trace.refilled() if "refill" in given else trace)._replace(servers=servers)

    def _rates(self) -> list[float]:
        given, trace = self._given, self._trace
        if "failure_rate" in given:
            return list(given["failure_rate"])
        if trace:
            faults, nodes, hours = trace.failures, trace.servers, trace.seconds / 3600
        elif self._sizes[1:] and "trace_nodes" not in given:
            raise BadInput("--restarts: say with --trace-nodes how many nodes that run had.")
        else:
            faults, hours = given["restarts"], given["hours"]
            nodes = given.get("trace_nodes", self._sizes[0])
        rate = formula.rate_from_history(faults, nodes, hours)
        summary = f"{count(faults, 'fault')} on {count(nodes, 'node')} in "
        summary += format_seconds(trace.seconds) if trace else f"{hours:,g} hours"
        summary += f" is {option_values.format_rate(rate)} for each node-hour"
        self._notes.insert(0, f"{summary}.")
        if faults < _FEW_FAULTS:
            self._notes.insert(1, "So few faults say little about the rate.")
        if not trace:
            parsed("--restarts", summary, lambda _: option_values.check_rate(rate))
        return [rate]

    def _work(self, nodes: int) -> float | None:
        if "gpu_hours" in self._given:
            return float(self._given["gpu_hours"] * 3600 / (nodes * self._gpus))
        return self._given["days"] * formula.DAY if "days" in self._given else None

    def _price(self) -> float | None:
        own = self._job.ledger.node_hour_price if self._job else None
        stated = "gpu_hour_price" in self._given or "gpus_per_node" in self._given
        if (own is not None and not stated) or not self._gpus:
            return own
        return float(self._given.get("gpu_hour_price", 5) * self._gpus)

    def _assume(self) -> dict[str, Assumption]:
        given, found = self._given, dict(_DEFAULTS)
        if self._job:
            found |= self._measured(self._job)
        if "downtime" in given:
            share = given["downtime"] / sum(_DEFAULTS[name].value for name in _OF_A_RESTART)
            part = "stated: its part of --downtime"
            found |= {one: Assumption(_DEFAULTS[one].value * share, part) for one in _OF_A_RESTART}
        if (trace := self._trace) and trace.knows_state_loss:
            state_loss = sum(fault.loses_state for fault in trace.faults) / len(trace.faults)
            found["from_storage"] = Assumption(state_loss, "as in the journal")
        return found | {name: Assumption(given[name], "stated") for name in found if name in given}

    def _measured(self, job: GoodputReport) -> dict[str, Assumption]:
        assert self._folder
        name, gpus = job.ledger.name, job.state.membership.gpus_per_node
        if self._gpus and not gpus:
            self._notes.append(
                f"{name} ran on CPUs, so its times are not used for nodes with GPUs."
            )
            return {}
        if not gpus:
            self._notes.append("This plan is for nodes with no GPU. Or give --gpus-per-node.")
        nodes = count(history.trace_of(job).servers, "node")
        source = f"measured in {name}, on {nodes} with {count(gpus, 'GPU') if gpus else 'no GPU'}"
        times = history.measured(job, journal.JournalReader(self._folder.journal).read())
        if "restart" not in times and self._given.keys().isdisjoint(["restart", "downtime"]):
            self._notes.append(
                f"{name} has never restarted from a checkpoint, so that time is assumed, and the "
                "rows of the checkpoint restart may be far off. Give its real time as --restart."
            )
        return {key: Assumption(seconds, source) for key, seconds in times.items()}

    def _ask(self, estimate: formula.Estimate, assumptions: Mapping[str, Assumption]) -> StudyInput:
        given, trace, nodes = self._given, self._trace, estimate.nodes
        value = {name: one.value for name, one in assumptions.items()}
        seed, state_loss = given.get("seed", 0), value["from_storage"]
        source: FaultSource = PoissonFaults(estimate.failure_rate, state_loss, seed)
        if trace:
            own = trace.knows_state_loss and "from_storage" not in given
            source = ReplayedFaults(trace, None if own else state_loss, seed)
        work = self._work(nodes) or (trace.seconds if trace else 30 * formula.DAY)
        if (faults := source.expected(nodes + given.get("spares", 0), work)) > _MAX_FAULTS:
            raise BadInput(
                f"{count(nodes, 'node')} would have {faults:,.0f} faults in {format_seconds(work)}"
                f", and at most {_MAX_FAULTS:,} are simulated. Ask about fewer --days."
            )
        if given.get("min_nodes", 0) > nodes:
            raise BadInput(
                f"--min-nodes: {given['min_nodes']} is above the job's {nodes} nodes. Lower it."
            )
        slower = value["versus"] / _DEFAULTS["versus"].value
        detect, replace, _, restart = _BY_HAND
        return StudyInput(
            nodes=nodes,
            work_seconds=work,
            source=source,
            timings=Timings(value["detect"], value["replace"], value["resume"], value["restart"]),
            by_hand=Timings(detect * slower, replace * slower, None, restart * slower),
            save_seconds=value["save"],
            node_hour_price=self._price(),
            spares=given.get("spares"),
            every=given.get("checkpoint_every"),
            min_nodes=given.get("min_nodes"),
        )
