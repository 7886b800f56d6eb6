"""`regrow validate`: prints a resolved job or cluster file, or every error in it."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.common.model import Model


def validate_file(file: Path, overrides: Mapping[str, object], *, as_json: bool) -> None:
    """Print a job or cluster file with its defaults filled in, and any warnings."""
    from regrow.core.health.config_warnings import config_warnings
    from regrow.infra.cluster import cluster_file
    from regrow.infra.jobs import specs

    try:
        if cluster_file.is_cluster_file(file):
            _print_resolved(cluster_file.load(file), as_json=as_json)
            return
        spec, remarks, obstacles, secrets = specs.load(file, overrides)
    except BadInput as error:
        if as_json:
            problems = error.problems if isinstance(error, specs.InvalidJob) else [str(error)]
            print(json.dumps({"errors": problems}, indent=2))
        raise
    for problem in [*specs.missing_secrets(spec, secrets), *config_warnings(spec)]:
        print(f"Warning: {problem}", file=sys.stderr)
    for obstacle in obstacles:
        print(f"Warning: it cannot run yet. {obstacle}", file=sys.stderr)
    for remark in remarks:
        print(remark, file=sys.stderr)
    _print_resolved(spec, as_json=as_json)


def _print_resolved(spec: Model, *, as_json: bool) -> None:
    from ruamel.yaml import YAML

    if as_json:
        print(json.dumps(spec.model_dump(mode="json"), indent=2))
    else:
        YAML().dump(spec.model_dump(mode="json"), sys.stdout)
