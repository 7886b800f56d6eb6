"""The check's two files, written again after each row so that a call that is cut off has them."""

import threading
from collections import Counter

from gpu import evidence
from gpu.table import FAILED, MISSED, NOT_RUN, Outcome

REPORT, FAILURES = "report.md", "failures.tar.gz"
_REHEARSAL = "**A rehearsal on CPUs, over gloo. It shows nothing about CUDA, NCCL or their speed.**"


class Report:
    def __init__(self, out, machine, parts):
        self._out, self._machine, self._parts = out, machine, parts
        unreached = Outcome(NOT_RUN, "the check ended before this row did")
        self.outcomes = {row.name: unreached for part in parts for row in part.rows}
        self._part_seconds, self._failures, self._lock = {}, [], threading.Lock()
        out.mkdir(parents=True, exist_ok=True)
        (out / FAILURES).unlink(missing_ok=True)
        self._write(REPORT, self.text().encode())

    def add(self, row, outcome, evidence_folder=None):
        with self._lock:
            self.outcomes[row.name] = outcome
            print(f"{outcome.result}: {row.name} ({outcome.seconds:.0f} s)", flush=True)
            self._write(REPORT, self.text().encode())
            if outcome.result == FAILED and evidence_folder:
                self._failures.append(evidence_folder)
                self._write(FAILURES, evidence.pack(self._failures))

    def end_part(self, part, seconds):
        self._part_seconds[part.name] = seconds
        self._write(REPORT, self.text().encode())

    def exit_code(self):
        """A rehearsal's timings are not held to goals that are set for GPUs."""
        bad = {FAILED, NOT_RUN, MISSED} if self._machine.gpus else {FAILED, NOT_RUN}
        return int(any(one.result in bad for one in self.outcomes.values()))

    def text(self):
        lines = ["# GPU check", "", *([] if self._machine.gpus else [_REHEARSAL, ""])]
        lines += [self._machine.description]
        for part in self._parts:
            took = self._part_seconds.get(part.name)
            lines += ["", f"## {part.name}" + ("" if took is None else f" ({took:.0f} s)"), ""]
            lines += ["| Row | Result | Seconds | Seen |", "| --- | --- | --- | --- |"]
            for row in part.rows:
                result, detail, seconds = self.outcomes[row.name]
                detail = " ".join(detail.replace("|", "\\|").split())
                lines.append(f"| {row.name} | {result} | {seconds:.0f} | {detail} |")
        counts = Counter(one.result for one in self.outcomes.values())
        lines += ["", ", ".join(f"{count} {name.lower()}" for name, count in counts.items()) + "."]
        lines += [f"Each failure's logs and stacks are in {FAILURES}."] * (FAILED in counts)
        return "\n".join(lines) + "\n"

    def _write(self, name, content):
        (unfinished := self._out / f"{name}.tmp").write_bytes(content)
        unfinished.replace(self._out / name)
