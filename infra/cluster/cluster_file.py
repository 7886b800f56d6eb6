"""Loads a cluster file into a spec whose paths are absolute and exist."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.config import job_file
from regrow.core.config.spec import JobSpec, name_from_stem
from regrow.core.scheduler import cluster_parsing
from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.infra.cluster import claim_windows
from regrow.infra.jobs import specs
from regrow.infra.system import files


def is_cluster_file(path: Path) -> bool:
    """Return whether a file has a key that only cluster files have, and nothing to run."""
    with contextlib.suppress(OSError, BadInput):
        if not path.is_file():  # a pipe can be read only once
            return False
        own = ClusterSpec.model_fields.keys() - JobSpec.model_fields.keys()
        text = files.read_text(path, "the file")
        keys = set(job_file.parse_yaml(text, str(path)) if any(key in text for key in own) else ())
        return bool(keys & own) and not keys & {"command", "recipe"}
    return False


def load(path: Path) -> ClusterSpec:
    """Load a cluster file. Like a job file, it raises `InvalidJob` with every problem."""
    text = files.read_text(path, "the cluster file")
    fields = {"name": name_from_stem(path.stem), **cluster_parsing.parse_yaml(text, str(path))}
    given = {key: fields.pop(key) for key in cluster_parsing.NODE_KEYS if key in fields}
    resolved, node_problems = _resolve_node_keys(given, path.absolute().parent)
    cluster, problems = cluster_parsing.check_cluster(fields | resolved)
    for index, claim in enumerate(cluster.claims if cluster else ()):
        problems += [f"claims.{index}.{problem}" for problem in claim_windows.problems(claim)]
    if cluster is None or problems or node_problems:
        raise specs.InvalidJob(str(path), problems + node_problems)
    return cluster


def _resolve_node_keys(given: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], list[str]]:
    """Validate the keys as those of a minimal job, so that both files obey the same rules."""
    fields = {key: value for key, value in given.items() if key != "checks"}
    fields |= {"workdir": str(folder), "health": {"checks": given.get("checks", {})}}
    try:
        job = specs.from_command(["-m", "regrow"], fields)
    except specs.InvalidJob as error:
        return {}, [
            problem.removeprefix("health.").replace(", or keep `checkpoints.path` in S3", "")
            for problem in error.problems
        ]
    problems = [
        f"env.{name}: is a secret, which every job on the cluster could print. Export it where "
        "`regrow govern` runs, and name it in the `secrets` of each job that needs it."
        for name in job.env_secrets
    ]
    return {key: getattr(job.health if key == "checks" else job, key) for key in given}, problems
