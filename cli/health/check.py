"""`regrow check`: runs the checks that a node must pass, on this machine."""

import json
import os
import sys
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.common.units import parse_seconds
from regrow.core.config.check_spec import CheckSpec
from regrow.core.protocol.messages import ProbeResults
from regrow.infra.agent.common.settings import WORKER_DEFAULTS


def check_this_machine(job: Path | None, seconds: str | None, *, as_json: bool) -> int:
    """Run the checks and print their results. Return the exit code."""
    stress = {} if seconds is None else {"stress": _parse(seconds)}
    spec, secrets = _enter(job) if job else (CheckSpec(), {})
    os.environ.update(WORKER_DEFAULTS | dict(os.environ) | {"GLOO_SOCKET_IFNAME": "lo"})
    from regrow.infra.agent import standalone_check  # torch reads those variables as it is imported

    found = standalone_check.check_machine(spec.model_copy(update=stress), secrets)
    results = {probe.result for probe in found.probes}
    result = next((one for one in ("failed", "doubtful") if one in results), "passed")
    print(_as_json(found, result) if as_json else _as_lines(found, result))
    return int(result == "failed")


def _parse(seconds: str) -> float:
    try:
        return parse_seconds(seconds)
    except ValueError as error:
        raise BadInput(f"--seconds: {seconds!r:.80} {error}.") from None


def _enter(job: Path) -> tuple[CheckSpec, dict[str, str]]:
    """Adopt the job's working folder and variables, and return its checks and secrets."""
    from regrow.infra.jobs import specs

    spec = specs.from_file(job)
    try:
        os.chdir(spec.workdir)
    except OSError as error:
        raise BadInput(f"workdir: cannot enter {spec.workdir}: {error.strerror}.") from None
    for problem in specs.missing_secrets(spec):
        print(f"Warning: {problem}", file=sys.stderr)
    secrets = specs.secret_values(spec)
    os.environ.update(spec.env)
    return spec.health.checks, secrets


def _as_json(found: ProbeResults, result: str) -> str:
    probes = [
        {"name": one.name, "result": one.result, "detail": one.detail, "bandwidth": one.bandwidth}
        for one in found.probes
    ]
    facts = {"result": result, "platform": found.platform, "gpus": found.gpus, "probes": probes}
    return json.dumps(facts, indent=2)


def _as_lines(found: ProbeResults, result: str) -> str:
    width = max(len(probe.name) for probe in found.probes)
    lines = [f"{one.name:{width}}  {one.result:8}  {one.detail}" for one in found.probes]
    return "\n".join([*lines, f"{result}: {found.platform or 'the platform is not known'}"])
