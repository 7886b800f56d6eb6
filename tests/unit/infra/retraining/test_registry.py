"""The model registry and the data's fingerprint, in a folder and in S3."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import FIXTURES
from regrow.core.checkpoint import registry as records
from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.infra.retraining import registry as registries
from regrow.infra.retraining.fingerprint import fingerprint
from regrow.infra.retraining.retrainer import CandidateModel, Retrainer
from regrow.infra.storage.factory import open_object_store


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    return (
        str(tmp_path)
        if request.param == "folder"
        else request.getfixturevalue("aws") and "s3://team-bucket"
    )


@pytest.fixture
def spec(root):
    retrain = {"data": f"{root}/data", "metric": "loss", "registry": f"{root}/models"}
    spec = JobSpec(name="job", command=["t.py"], retrain=retrain)
    open_object_store(spec.retrain.data, spec).write("a/one", b"1")
    return spec


def begin(spec, force=False):
    retrainer = Retrainer(spec, force=force)
    return retrainer, retrainer.begin()


def promote(retrainer):
    Path("export").mkdir(exist_ok=True)
    Path("export/model.safetensors").write_text(retrainer.attempt.job)
    return retrainer.promote(Path("export"), CandidateModel("export", 10, False), 0.5, None)


def test_a_fingerprint_follows_names_and_content_alone(spec, root):
    data = open_object_store(spec.retrain.data, spec)
    seen = [fingerprint(data.location, spec)]
    for name, content in [("a/one", b"1"), (".cache/x", b""), ("a/one", b"2"), ("a/two", b"")]:
        data.write(name, content)
        seen.append(fingerprint(data.location, spec))
    open_object_store(f"{root}/data2", spec).write("beside", b"")
    assert [seen.index(one) for one in seen] == [0, 0, 0, 3, 4]
    assert (
        fingerprint(data.location, spec) == seen[-1] != fingerprint(f"{data.location}/a/one", spec)
    )
    with pytest.raises(BadInput, match="holds no file"):
        fingerprint(f"{root}/dat", spec)


def test_a_crash_at_any_point_of_a_promotion_gives_one_version(spec, monkeypatch):
    first, _ = begin(spec)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(first.registry._store, "swap", lambda *_: 1 / 0)
        promote(first)
    assert first.registry.current() is None
    second, _ = begin(spec)
    assert (second.resuming, second.attempt.job, promote(second)) == (True, first.attempt.job, 1)
    third, skipped = begin(spec)
    assert skipped == "nothing has changed since version 1"
    assert third.registry.last_attempt().outcome == "promoted"


def test_latest_moves_only_from_the_version_that_was_beaten(spec):
    slow, _ = begin(spec)
    slow.note(outcome="failed")
    quick, _ = begin(spec)
    promote(quick)
    with pytest.raises(BadInput, match="was changed while"):
        promote(slow)
    assert slow.registry.current().job == quick.attempt.job


def test_a_rejected_model_is_not_trained_again_until_something_changes(spec):
    begin(spec)[0].note(outcome="rejected")
    assert begin(spec)[1].endswith("whose model was rejected")
    assert begin(spec.model_copy(update={"command": ["t.py", "--lr=1"]}))[0].attempt.number == 2
    assert [begin(spec, force)[0].attempt.number for force in (True, True, False)] == [3, 4, 4]


def test_another_machine_is_shut_out_until_the_lease_ends(spec, monkeypatch):
    def holder_seen_from(home):
        with monkeypatch.context() as patch:
            patch.setenv("REGROW_HOME", os.path.abspath(home))  # noqa: PTH100
            with registries.ModelRegistry(spec).exclusively() as other:
                return other

    with registries.ModelRegistry(spec).exclusively() as other:
        assert other is None
        assert holder_seen_from("home") == holder_seen_from("elsewhere") is not None
    assert holder_seen_from("elsewhere") is None


def test_a_registry_of_format_1_opens_and_a_later_one_is_refused():
    shutil.copytree(FIXTURES / "registry-1", "models")
    retrain = {"data": "data", "metric": "loss", "registry": "models"}
    registry = registries.ModelRegistry(JobSpec(name="job", command=["t.py"], retrain=retrain))
    assert (registry.current().number, registry.current().metric) == (1, "average_error")
    assert registry.last_attempt().outcome == "promoted"
    Path("models", records.LATEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(BadInput, match="Upgrade Regrow"):
        registry.current()
