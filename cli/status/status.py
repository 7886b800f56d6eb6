"""`regrow status`: prints one job with its nodes, or a table of all jobs."""

import json
import sys

from regrow.cli.common.terminal_text import format_table, progress_line
from regrow.core.common.errors import BadInput
from regrow.core.common.text import printable
from regrow.core.common.units import count
from regrow.infra.jobs.status import JobStatus, read_status
from regrow.infra.state.cluster_store import is_pool
from regrow.infra.state.home import JobFolder, home

_OUT_NODES_SHOWN = 5


def print_status(name: str | None, *, as_json: bool) -> None:
    """Print the named job's status, or every job's."""
    if name is not None:
        one = read_status(JobFolder.existing(name))
        print(json.dumps(_strict(one), indent=2) if as_json else _details(one))
        return
    jobs = []
    for folder in [folder for folder in JobFolder.all() if not is_pool(folder)]:
        try:
            jobs.append(read_status(folder))
        except BadInput as error:  # one damaged journal should not hide the other jobs
            print(f"Warning: {printable(str(error))}", file=sys.stderr)
    if as_json:
        print(json.dumps([_strict(job) for job in jobs], indent=2))
    elif jobs:
        rows = [[job.name, job.state, job.step, job.world_size, job.incidents] for job in jobs]
        print(format_table(["NAME", "STATE", "STEP", "WORKERS", "INCIDENTS"], rows))
    else:
        print(f"There is no job under {home()}. Try `regrow demo`.")


def _strict(job: JobStatus) -> object:
    """Return a status as strict JSON data, in which a NaN loss is null."""
    return json.loads(job.model_dump_json(), parse_constant=lambda _: None)


def _details(job: JobStatus) -> str:
    incidents = count(job.incidents, "incident")
    facts = {
        "reason": job.reason,
        "progress": progress_line(job) if job.step else None,
        "generation": f"{job.generation}, world size {job.world_size}, {incidents}",
        "checkpoint": job.checkpoint,
        "output": job.output_dir,
        "log": job.log,
        "Prefect": job.url,
    }
    lines = [f"{job.name}: {job.state}"]
    lines += [f"  {key:<11}{value}" for key, value in facts.items() if value]
    out = [node for node in job.nodes if node.role == "out"][-_OUT_NODES_SHOWN:]
    rows = [
        [
            node.id,
            node.role,
            node.pid or "",
            _listed(node.ranks),
            _listed(node.worker_pids),
            node.machine or "",
        ]
        for node in [node for node in job.nodes if node.role != "out"] + out
    ]
    if len(rows) > len(out):
        machine = "MACHINE" if any(node.machine for node in job.nodes) else ""
        lines += ["", format_table(["NODE", "ROLE", "PID", "RANKS", "WORKERS", machine], rows)]
    return printable("\n".join(lines))


def _listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))
