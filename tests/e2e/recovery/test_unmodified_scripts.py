"""Scripts written for torchrun, which know nothing of Regrow."""

import json
import os
import signal
import sys

import pytest
import torch

from harness import SCRIPTS, assert_same, nodes_with, read_lines, wait_for

OWN_LOOP = str(SCRIPTS / "own_loop.py")


def test_it_is_restarted_on_a_fresh_store_and_resumes_from_its_own_checkpoint(site):
    (calm := site.folder / "calm").mkdir()
    site.regrow("run", "--name=calm", "--nodes=2", "--nproc-per-node=2", OWN_LOOP, calm)
    faults = ["5:0:kill", "10:3:kill-node", "14:1:kill-node", "20:2:kill", "25:0:kill-node"]
    job = site.job([OWN_LOOP, site.folder, *faults], nodes=2, procs_per_node=2, spares=1)
    job.run()
    assert len(list(site.folder.glob("fired-*"))) == 5
    assert_same(torch.load(site.folder / "own.pt"), torch.load(calm / "own.pt"))
    assert job.values("diagnosed", "counted") == [False] * 5

    entries = read_lines(site.folder / "entries.jsonl")
    assert sorted((entry["attempt"], entry["RANK"]) for entry in entries) == [
        (attempt, rank) for attempt in range(6) for rank in range(4)
    ]
    assert {entry["visits"] for entry in entries} == {1}
    assert len({entry["random"] for entry in entries}) == len(entries)
    for entry in entries:
        assert divmod(entry["RANK"], 2) == (entry["GROUP_RANK"], entry["LOCAL_RANK"])
        assert (entry["WORLD_SIZE"], entry["LOCAL_WORLD_SIZE"]) == (4, 2)


SLOW_UPLOAD = """
import os, pathlib, time
if os.environ["RANK"] == "0":
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    pathlib.Path("upload").write_text("whole")
"""


def test_rank_0_may_work_on_after_the_others_have_left(site):
    job = site.script(SLOW_UPLOAD, nodes=3).start()
    wait_for(lambda: len(job.events("worker_finished")) == 2)
    site.regrow("fault", "job", "kill-node", "--node", "node-3")
    job.until(lambda status: nodes_with(status, "out"))
    (site.folder / "go").touch()
    job.wait()
    assert (site.folder / "upload").read_text() == "whole"
    assert not job.events("diagnosed")


def test_sigterm_to_one_node_takes_it_out(site):
    job = site.script(SLOW_UPLOAD.replace('== "0"', '!= ""'), nodes=2).start()
    first, _ = nodes_with(job.until_training(step=0), "active")
    os.killpg(first["pid"], signal.SIGTERM)
    job.until(lambda status: first["id"] in [node["id"] for node in nodes_with(status, "out")])
    (site.folder / "go").touch()
    job.wait()
    assert not any(job.values("diagnosed", "counted"))


LIKE_PYTHON = """
import atexit, multiprocessing, pickle, sys, tasks
class Own: pass
def square(x): return x * x
if __name__ == "__main__":
    atexit.register(lambda: print("exit handler", pickle.loads(pickle.dumps(Own)).__name__))
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.map(square, [3]), tasks.NAME, sys.argv[2:])
"""


def test_a_forked_worker_behaves_as_python_does(site):
    (project := site.folder / "my project").mkdir()
    (project / "tasks.py").write_text("NAME = 'my own tasks'")
    (project / "train.py").write_text(LIKE_PYTHON)
    words = ["spawn", "--nodes", "$(touch pwned)", "a b", ""]
    output = site.regrow("run", "my project/train.py", *words).stdout
    assert f"[9] my own tasks {words[1:]}" in output
    assert "exit handler Own" in output

    job = site.job(["python", "-m", "train", "fork"], workdir="my project")
    assert "[9] my own tasks []" in job.run().stdout


@pytest.mark.soak
def test_a_shell_script_can_start_a_script_that_uses_the_api(site):
    job = site.trainer({"faults": [{"rank": 1, "step": 5, "at": "forward", "do": "kill"}]})
    command = site.regrow("validate", "job.yaml", "--json").stdout
    words = ["sh", "-c", '"$@"', "sh", sys.executable, *json.loads(command)["command"]]
    site.job(words, nodes=2).run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
