"""Reads the output of `dcgmi diag -j`, from DCGM 3.x and 4.x."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from regrow.core.common.model import Model
from regrow.core.common.units import count
from regrow.core.health import grading
from regrow.core.job import events as ev

_ROOTS = ("DCGM GPU Diagnostic", "DCGM Diagnostic")  # of 3.x and of 4.x
_SHOWN = 3
# The numbers are those of DCGM's dcgm_errors.h.
_ISOLATE, _CONFIG, _RESET = 2, 5, 6  # severities
_SET_UP_CATEGORIES = {3, 4}  # software configuration, and libraries
_SET_UP_ERRORS = {
    *(18, 89, 90, 96),  # permissions
    *(21, 22, 23, 24, 28, 29, 48, 55, 72, 108),  # parameters, libraries, drivers and modes
    *(20, 59, 66, 82),  # it saw or reached no GPU, which the `gpus` probe judges
    *(60, 68, 78),  # the test is not for this machine
    *(25, 56, 73),  # the GPU or its memory is in use
    *(19, 26, 27, 44, 47, 49, 53, 67, 91, 92, 97),  # DCGM itself broke off
}
# Early 3.x gives no numbers, only a test's name and a sentence.
_SET_UP_WORDS = re.compile(
    r"persistence.mode|permission|host.?engine|graphics.processes|in use|already running"
    r"|environment.variable|denylist|blacklist|(nvml|cuda \w+) librar",
    re.IGNORECASE,
)


class _Warning(Model):
    warning: str = ""
    error_id: int | None = None
    error_category: int | None = None
    error_severity: int | None = None


def _as_warnings(value: object) -> object:
    """Accept each form that 3.x has used: a sentence, a list of them, or a list of objects."""
    listed = value if isinstance(value, list) else [value]
    return [{"warning": one} if isinstance(one, str) else one for one in listed if one]


class _Result(Model):
    status: str = ""
    warnings: Annotated[list[_Warning], BeforeValidator(_as_warnings)] = []
    gpu_id: int | str | None = None
    gpu_ids: int | str | None = None
    entity_group: str = "GPU"
    entity_id: int | str | None = None

    def has(self, status: str) -> bool:
        return self.status.lower().startswith(status)

    @property
    def location(self) -> str:
        ids = [one for one in (self.entity_id, self.gpu_id, self.gpu_ids) if one is not None]
        return f" on {self.entity_group} {ids[0]}" if ids else ""


class _Test(Model):
    name: str = ""
    results: list[_Result] = []
    test_summary: _Result = _Result()  # 4.x: the overall status, and errors of no single GPU

    def having(self, status: str) -> list[_Result]:
        found, summary = [one for one in self.results if one.has(status)], self.test_summary
        return (
            [*found, summary] if summary.has(status) and (summary.warnings or not found) else found
        )


class _Category(Model):
    tests: list[_Test] = []


class _Report(Model):
    test_categories: list[_Category] = []
    runtime_error: str = ""


class _Failure(NamedTuple):
    text: str
    is_set_up: bool


def read(code: int, output: str) -> ev.Probe:
    """Grade a run of `dcgmi diag`. Its exit code is the same for a broken GPU and a bad setting."""
    if (report := _find_report(output)) is None:
        return grading.doubtful(
            "dcgm", f"dcgmi {grading.describe_exit(code)} and no report\n{output}"
        )
    tests = [test for category in report.test_categories for test in category.tests]
    failures = [failure for test in tests for failure in _failures(test)]
    if faults := [failure.text for failure in failures if not failure.is_set_up]:
        return grading.failed("dcgm", _listed(faults))
    if failures:
        found = _listed([failure.text for failure in failures])
        return grading.doubtful("dcgm", f"dcgmi could not test this set-up: {found}")
    if report.runtime_error:
        return grading.doubtful("dcgm", f"dcgmi could not run\n{report.runtime_error}")
    if not (ran := [test for test in tests if test.having("pass") or test.having("warn")]):
        return grading.doubtful("dcgm", "dcgmi ran no test")
    if code:
        return grading.doubtful(
            "dcgm", f"dcgmi {grading.describe_exit(code)}, although no test failed"
        )
    warned = ", ".join(test.name for test in ran if test.having("warn"))
    detail = f"{count(len(ran), 'test')} of dcgmi diag"
    return grading.passed("dcgm", f"{detail} (warnings from {warned})" if warned else detail)


def _find_report(output: str) -> _Report | None:
    """Find the JSON among the other lines that dcgmi may print."""
    for start in re.finditer(r"(?m)^\{", output):
        try:
            document, _ = json.JSONDecoder().raw_decode(output, start.start())
            for root in document.keys() & _ROOTS:
                error = {"runtime_error": document.get("runtime_error", "")}
                return _Report.model_validate(error | document[root])
        except (ValueError, TypeError, RecursionError):
            continue
    return None


def _failures(test: _Test) -> Iterator[_Failure]:
    for result in test.having("fail"):
        for warning in result.warnings or [_Warning(warning="failed")]:
            text = f"{test.name}{result.location}: {' '.join(warning.warning.split())}"
            yield _Failure(text, _is_set_up(test, warning))


def _is_set_up(test: _Test, warning: _Warning) -> bool:
    if warning.error_id in _SET_UP_ERRORS:
        return True
    if warning.error_severity in (_ISOLATE, _RESET):
        return False
    if warning.error_severity == _CONFIG or warning.error_category in _SET_UP_CATEGORIES:
        return True
    return not warning.error_id and bool(_SET_UP_WORDS.search(f"{test.name} {warning.warning}"))


def _listed(texts: list[str]) -> str:
    more = f"; and {len(texts) - _SHOWN} more" if len(texts) > _SHOWN else ""
    return "; ".join(texts[:_SHOWN]) + more
