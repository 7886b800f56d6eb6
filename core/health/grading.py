"""Grades what a health probe saw as passed, failed or doubtful."""

import re
from collections.abc import Callable, Iterable

from regrow.core.common.text import one_line, without_colours
from regrow.core.common.units import count
from regrow.core.config.check_spec import format_rate
from regrow.core.job import events as ev

_SUMMARY_LENGTH = 400
_OUTPUT_LENGTH = 200
# The last frame, and then the exception. CUDA's messages run over several lines.
_TRACEBACK = re.compile(r'  File "[^\n]*", line \d+[^\n]*\n(?: [^\n]*\n)*[\w.<>]+(?:$|:)')
_MESSAGE_LINES = 10


def passed(name: str, detail: str) -> ev.Probe:
    """Return a probe result that counts for the node."""
    return ev.Probe(name=name, passed=True, detail=detail)


def failed(name: str, detail: str) -> ev.Probe:
    """Return a probe result that counts against the node."""
    return ev.Probe(name=name, passed=False, detail=detail)


def doubtful(name: str, detail: str) -> ev.Probe:
    """Return the result of a probe that gave no clear answer."""
    return ev.Probe(name=name, passed=False, doubtful=True, detail=detail)


def of_exit(name: str, code: int, output: str) -> ev.Probe:
    """Grade a user's probe by its exit code. Python also exits with 1 for a bug in the probe."""
    if code == 0:
        return passed(name, f"{name} passed\n{output}")
    if code == 1 and _ends_in_traceback(output):
        return doubtful(name, f"raised an exception\n{output}")
    if code == 1:
        return failed(name, f"exited with code 1\n{output}")
    return doubtful(name, f"{describe_exit(code)}\n{output}")


def describe_exit(code: int) -> str:
    """Describe how a process with this exit code ended."""
    return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


def _ends_in_traceback(output: str) -> bool:
    text = without_colours(output).rstrip()
    match = _TRACEBACK.match(text, max(text.rfind('  File "'), 0))
    return match is not None and text.count("\n", match.end()) <= _MESSAGE_LINES


def of_gpus(seen: int, expected: int | None, *, fitted: bool) -> ev.Probe:
    """Grade the GPU count. `fitted` means that the machine has a GPU, whatever its driver says."""
    if expected and seen < expected:
        detail = f"sees {count(seen, 'GPU')} of {expected} (health.checks.gpus)"
        return (failed if seen else doubtful)("gpus", detail)
    if fitted and not seen and expected is None:
        advice = "to train without it, set health.checks.gpus to 0"
        return doubtful("gpus", f"torch sees no GPU, and the machine has one; {advice}")
    return passed("gpus", count(seen, "GPU") if seen else "no GPU")


def against(probe: ev.Probe, least: float, why: str) -> ev.Probe:
    """Fail a probe whose bandwidth is under `least`."""
    if probe.result != "passed" or probe.bandwidth is None or probe.bandwidth >= least:
        return probe
    detail = f"{format_rate(probe.bandwidth)} is under {format_rate(least)} ({why})"
    return probe.model_copy(update={"passed": False, "detail": detail})


def worst_by_name(probes: Iterable[ev.Probe]) -> list[ev.Probe]:
    """Keep each name's worst result. Doubtful is worst, as a rank that is absent fails others."""
    worst: dict[str, ev.Probe] = {}
    for probe in probes:
        both = worst.get(probe.name, probe), probe
        worst[probe.name] = min(both, key=lambda one: (not one.doubtful, one.passed))
    return list(worst.values())


def for_display(probe: ev.Probe, redact: Callable[[str], str]) -> ev.Probe:
    """Redact and shorten a probe's detail: its first line, and the end of the output after it.

    Secrets are redacted first, as half of one would no longer be recognized.
    """
    summary, _, output = redact(without_colours(redact(probe.detail))).partition("\n")
    detail, output = one_line(summary, _SUMMARY_LENGTH), " ".join(output.split())
    if output:
        end = output if len(output) <= _OUTPUT_LENGTH else f"...{output[-_OUTPUT_LENGTH:]}"
        detail += f": {one_line(end, _SUMMARY_LENGTH)}"
    return probe.model_copy(update={"detail": detail})
