"""Finds settings of Slurm or of the file system that would break a recovery."""

import re
from collections.abc import Iterator

from regrow.core.common.units import format_seconds
from regrow.core.config.providers.slurm import SlurmSpec, limit_minutes
from regrow.core.config.spec import JobSpec
from regrow.core.providers.slurm import MAX_LEAD_FRACTION, SlurmJob
from regrow.infra.providers.slurm.client import SlurmClient
from regrow.infra.state.home import home
from regrow.infra.system import mounts

_NO_KILL = re.compile(r"^#SBATCH.*\s(--no-kill|-k)(\s|$)", re.MULTILINE)


def find(
    spec: JobSpec, section: SlurmSpec, job: SlurmJob | None, client: SlurmClient
) -> Iterator[str]:
    """Yield a warning for each such setting. `job` is the controller's own Slurm job, if any."""
    # Slurm does not show this setting, so only a script can confirm it.
    if job and job.nodes != "1" and not _NO_KILL.search(client.script_of(job)):
        yield (
            f"unless Slurm job {job.id} was started with --no-kill, Slurm ends all of it when one "
            "machine fails, and the node cannot be replaced"
        )
    grace = spec.recovery.stop_timeout or 0.0
    if spec.elastic and "grace" in spec.elastic.model_fields_set:
        grace = max(grace, spec.elastic.grace)
    limit = 60.0 * limit_minutes(section.time_limit) if section.time_limit else float("inf")
    if (lead := MAX_LEAD_FRACTION * min(limit, job.span if job else limit)) < grace:
        yield (
            f"a save may take {format_seconds(grace)}, but it begins only {format_seconds(lead)} "
            "before Slurm's time limit, which is a quarter of it. Raise the limit"
        )
    if option := mounts.local_locks(home()):
        yield (
            f"{home()} is mounted with {option}, so other machines cannot see that this job is "
            "running. Use `regrow` for it on this machine only"
        )
