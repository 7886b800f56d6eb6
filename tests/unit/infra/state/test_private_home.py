"""The home is closed to other users, and a name stays inside it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import FIXTURES, ROOT
from in_process_cli import regrow
from other_user import STRANGER, by_stranger, needs_root, open_folder, within_reach
from regrow.core.common.errors import BadInput
from regrow.flows.outcomes import load_job
from regrow.infra.state.home import JobFolder, make_folder

ESCAPES = ["../../o", "..", "a/../../../o", "/proc/self/cwd/o"]


@pytest.fixture
def place(monkeypatch):
    with open_folder() as folder:
        monkeypatch.setenv("REGROW_HOME", str(folder / "deep" / "home"))
        yield folder / "deep" / "home"


def modes(*paths):
    return [path.stat().st_mode & 0o7777 for path in paths]


def test_a_new_home_is_closed_whatever_the_umask(place):
    make_folder(JobFolder("job").nodes, "REGROW_HOME")
    assert modes(place.parent, place, place / "jobs") == [0o755, 0o700, 0o700]


@needs_root
def test_an_open_home_of_an_earlier_release_is_closed_and_what_else_it_holds_is_left(place):
    for name in ("jobs/old/journal.jsonl", "prefect/prefect.db", "models/m/latest", "mine/notes"):
        (place / name).parent.mkdir(parents=True)
        (place / name).touch()
    assert place / "prefect" / "prefect.db" in by_stranger(within_reach, place)
    make_folder(place / "locks", "REGROW_HOME")
    assert sorted(by_stranger(within_reach, place)) == [place / "mine", place / "mine" / "notes"]


@needs_root
@pytest.mark.parametrize("planted", ["folder", "link"])
def test_a_home_like_tmp_stays_as_it_is_but_another_user_s_folder_in_it_is_refused(place, planted):
    place.mkdir(parents=True)
    place.chmod(0o1777)
    make_folder(place / "locks", "REGROW_HOME")
    assert modes(place, place / "locks") == [0o1777, 0o700]
    plant = os.mkdir if planted == "folder" else lambda path: path.symlink_to(place.parent)
    assert by_stranger(plant, place / "jobs") is None
    Path("train.py").touch()
    said = regrow("run", "train.py", code=2)
    assert f"{place / 'jobs'} belongs to another user (uid {STRANGER})" in said
    assert modes(place.parent) == [0o777]


@pytest.mark.parametrize("name", [*ESCAPES, "", ".", ".serve", "a\0"])
def test_no_job_has_a_folder_outside_jobs(name):
    with pytest.raises(BadInput, match="no job's name"):
        JobFolder(name)


def write(path, **fields):
    Path(path).write_text(json.dumps(fields))
    return path


def commands_with(name):
    """`checkpoints` and `export` are not among them, as they take a folder by design."""
    job = {"command": ["train.py"]}
    plain, named = write("plain.yaml", **job), write("named.yaml", name=name, **job)
    retrain = {"data": ".", "metric": "loss"}
    retrained = write("retrained.yaml", name=name, retrain=retrain, **job)
    by_name = ("status", "events", "logs", "report", "metrics", "stop", "ui", "release")
    return [
        *([command, name] for command in by_name),
        *(["scale", name, 2], ["fault", name, "kill-node"], ["down", "--job", named]),
        *([command, "--name", name, plain] for command in ("run", "validate", "submit", "send")),
        *([command, named] for command in ("run", "validate", "submit", "send")),
        *(["retrain", retrained], ["schedule", retrained, "--cron", "0 3 * * *"]),
        ["submit", write("team.yaml", team=name, **job)],
        ["govern", write("cluster.yaml", name=name, nodes=1, teams={"a": {"quota": 1}})],
        ["govern", write("teams.yaml", nodes=1, teams={name: {"quota": 1}})],
        ["claim", name, "--nodes", 1, "--team", "a"],
        ["launch", "--standalone", "--name", name, "train.py"],
    ]


@pytest.mark.parametrize("name", ESCAPES)
def test_every_command_and_flow_refuses_a_name_that_leads_out(name, tmp_path):
    Path("train.py").touch()
    shutil.copytree(FIXTURES / "cluster-1", tmp_path / "home" / "cluster")
    for folder in (tmp_path / "o", tmp_path / "home"):  # where they lead, it looks like a job
        (folder / "jobs" / "a").mkdir(parents=True)
        (folder / "journal.jsonl").touch()
    commands, before = commands_with(name), set(tmp_path.rglob("*"))
    for words in commands:
        assert repr(name) in regrow(*words, code=2), words
    with pytest.raises(BadInput, match="must be 1 to 63 letters"):
        load_job(str(tmp_path / "plain.yaml"), {"name": name})
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ESCAPES)
def test_a_manifest_s_name_is_made_to_fit(name, monkeypatch):
    manifest = (ROOT / "examples" / "hyperpod_job.yaml").read_text()
    Path("job.yaml").write_text(manifest.replace("name: elastic-tokens", f"name: {name}"))
    monkeypatch.setenv("NUM_NODES", "2")
    monkeypatch.setenv("IMAGE", "image")
    assert re.search(r'"name": "\w[\w.-]*"', said := regrow("validate", "job.yaml", "--json"))
    assert f'"name": "{name}"' not in said
