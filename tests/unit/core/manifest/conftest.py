import json
import os
from pathlib import Path
from unittest import mock

import pytest

from regrow.infra.jobs import specs


@pytest.fixture(autouse=True)
def _few_variables(_own_folder_and_home):
    """Placeholders are filled from the environment, and running a manifest adds to it."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "REGROW_HOME")}
    kept |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    with mock.patch.dict(os.environ, {**kept, "KUBECONFIG": os.devnull}, clear=True):
        yield


@pytest.fixture
def manifest():
    """Builds one. A string for `command` is a `bash -c` block."""

    def build(command=("hyperpodrun", "train.py"), env=None, replicas=2, container=None, **spec):
        words = ["bash", "-c", command] if isinstance(command, str) else list(command)
        entries = [
            {"name": name, "valueFrom" if isinstance(value, dict) else "value": value}
            for name, value in (env or {}).items()
        ]
        main = {"name": "main", "image": "trainer:1", "command": words, "env": entries}
        pod = {"containers": [main | (container or {})], **spec.pop("pod", {})}
        return {
            "apiVersion": "sagemaker.amazonaws.com/v1",
            "kind": "HyperPodPyTorchJob",
            "metadata": spec.pop("metadata", {"name": "tuning"}),
            "spec": {"replicaSpecs": [{"replicas": replicas, "template": {"spec": pod}}], **spec},
        }

    return build


@pytest.fixture
def write():
    def to_file(*documents):
        texts = [one if isinstance(one, str) else json.dumps(one, indent=1) for one in documents]
        (path := Path("job.yaml")).write_text("\n---\n".join(texts))
        return path

    return to_file


@pytest.fixture
def load(manifest, write):
    return lambda *words, **fields: specs.load(write(manifest(*words, **fields)))
