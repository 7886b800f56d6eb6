"""A job whose checkpoints would end with its pods."""

import pytest

from regrow.core.common.errors import BadInput
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import lookup
from regrow.infra.state.default_store import with_default_store
from regrow.infra.state.home import home


@pytest.mark.parametrize(
    ("volume", "path"),
    [
        (None, None),
        (None, "/data/a"),
        ({"emptyDir": {}}, "/data/a"),
        ({"persistentVolumeClaim": {"claimName": "a"}}, "/elsewhere"),
        ({"persistentVolumeClaim": {"claimName": "a", "readOnly": True}}, "/data/a"),
    ],
)
def test_it_is_refused_and_nothing_is_made(load, monkeypatch, volume, path):
    monkeypatch.setattr(lookup, "with_defaults", with_default_store)  # these two ask the cluster
    monkeypatch.setattr(lookup, "preflight", lambda spec: spec)
    container = {"name": "main", "image": "i"}
    pod = {"containers": [container]}
    if volume:
        container["volumeMounts"] = [{"name": "v", "mountPath": "/data"}]
        pod["volumes"] = [{"name": "v", **volume}]
    provider = {"kind": "kubernetes", "template": {"spec": pod}}
    with pytest.raises(BadInput, match="would end with the pods"):
        open_job(load(provider=provider, checkpoints={"path": path}))
    assert not (home() / "jobs").exists()
