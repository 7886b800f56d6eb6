"""The commands that need no running job."""

import json
import shutil
import sys

import pytest

from harness import FIXTURES


@pytest.fixture
def ended(bare_site):
    (folder := bare_site.home / "jobs" / "fixture").mkdir(parents=True)
    shutil.copy(FIXTURES / "journal-1.jsonl", folder / "journal.jsonl")
    (bare_site.folder / "train.py").touch()
    return bare_site


@pytest.mark.parametrize("words", [["--help"], ["status"], ["status", "fixture", "--json"]])
def test_help_and_status_load_neither_torch_nor_prefect(ended, words):
    ended.program = [sys.executable, "-X", "importtime", "-m", "regrow"]
    imports = ended.regrow(*words).stderr.splitlines()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "typer" in packages
    assert not packages & {"torch", "prefect"}


def test_an_ended_job_can_be_read(ended):
    assert ended.regrow("status").stdout.splitlines()[1].split()[:3] == [
        "fixture",
        "succeeded",
        "6",
    ]
    events = [
        json.loads(line) for line in ended.regrow("events", "fixture", "--json").stdout.splitlines()
    ]
    assert all({"time", "kind"} <= event.keys() for event in events)
    assert len(ended.regrow("events", "fixture").stdout.splitlines()) == len(events)
    assert "not running" in ended.regrow("stop", "fixture").stdout
    assert "Nothing was running" in ended.regrow("down").stdout


def test_validate_prints_a_job_file_that_means_the_same(ended):
    ended.job(["train.py", "3e-4", "no"], checkpoints={"every": "10m"}, nodes=2)
    resolved = json.loads(ended.regrow("validate", "job.yaml", "--json").stdout)
    assert (resolved["name"], resolved["nodes"], resolved["spares"]) == ("job", 2, 0)
    (ended.folder / "again.yaml").write_text(ended.regrow("validate", "job.yaml").stdout)
    assert json.loads(ended.regrow("validate", "again.yaml", "--json").stdout) == resolved
    ended.job(["train.py"], node=2, spares=-1)
    assert (
        len(json.loads(ended.regrow("validate", "job.yaml", "--json", code=2).stdout)["errors"])
        == 2
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["status", "../fixture"], "The jobs there are: fixture"),
        (["logs", "absent"], "no job named 'absent'"),
        (["fault", "fixture", "melt"], "kill-worker, kill-node, freeze-worker"),
        (["fault", "fixture", "kill-node"], "its state is succeeded"),
        (["run", "absent.yaml"], "Cannot read the job file"),
        (["run", "absent.py"], "there is no 'absent.py'"),
        (["run", "--nodes", "0", "train.py"], "nodes: 0 must be"),
        (["run", "--name", "a/b", "train.py"], "name: 'a/b' must be"),
        (["run", "--fresh", "--resume", "train.py"], "Choose one"),
        (["run", "--from", "nowhere", "train.py"], "not a checkpoint"),
        (["run", "--name", "fixture", "train.py"], "another command"),
        (["demo", "--data", "train.py"], "it has 0 bytes"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(ended, words, said):
    before = {path: path.read_bytes() for path in ended.home.glob("jobs/*/*")}
    assert said in ended.regrow(*words, code=2).stderr
    assert {path: path.read_bytes() for path in ended.home.glob("jobs/*/*")} == before
