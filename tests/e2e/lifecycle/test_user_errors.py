"""A bug in the script blames no node."""

import pytest


def bug(rank, step, at="forward", **more):
    return {"rank": rank, "step": step, "at": at, "do": "raise", **more}


def assert_no_node_blamed(job):
    assert not job.events("node_lost")
    assert set(job.values("diagnosed", "node")) == {None}


def test_a_lasting_bug_ends_the_job_with_the_first_failing_rank_s_traceback(site):
    options = {"faults": [bug(1, 5, always=True)]}
    job = site.trainer(options, nodes=3, spares=1, recovery={"max_restarts": 2})
    said = job.run(code=1).stderr
    assert "ZeroDivisionError: a bug on rank 1" in said
    assert "in maybe_fail" in said
    assert "gloo" not in said
    assert str(job.folder / "workers.log") in said
    assert len(job.events("generation_started")) == 3
    assert_no_node_blamed(job)
    assert job.checkpoints()[-1] == 4
    assert "ZeroDivisionError" in site.regrow("logs", "job", "--rank", 1).stdout


def test_passing_bugs_are_forgiven_once_a_new_step_follows(site):
    faults = [bug(0, 1), bug(1, 4), bug(1, 7, "stepped"), bug(0, 10, "reduced")]
    job = site.trainer({"faults": faults}, nodes=2, recovery={"max_restarts": 1})
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert_no_node_blamed(job)


def test_a_bug_after_the_optimizer_is_not_skipped_by_healing_from_a_peer(site):
    options = {"faults": [bug(1, 3, "stepped", always=True)]}
    job = site.trainer(options, nodes=2, recovery={"max_restarts": 1})
    assert "in step 3" in job.run(code=1).stderr


CRASH_IN_TURN = """
import os, sys, threading
if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) == int(os.environ["RANK"]):
    sys.exit("my last words")
threading.Event().wait()
"""


def test_the_restart_budget_is_the_job_s_and_not_each_node_s(site):
    job = site.script(CRASH_IN_TURN, nodes=5, recovery={"max_restarts": 3})
    assert "my last words" in job.run(code=1).stderr
    assert job.values("diagnosed", "rank") == [0, 1, 2, 3]
    assert_no_node_blamed(job)


SLOW_EXIT = """
import atexit, os, pathlib, sys, time, regrow

def linger():
    while not pathlib.Path("attempt-1").exists():
        time.sleep(0.01)

@regrow.resilient
def train(run):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        atexit.register(linger if run.rank else lambda: None)
        sys.exit(1)

pathlib.Path("attempt-" + os.environ["TORCHELASTIC_RESTART_COUNT"]).touch()
train()
"""


def test_a_rank_that_is_slow_to_exit_does_not_count_against_the_next_generation(site):
    job = site.script(SLOW_EXIT, nodes=2, recovery={"max_restarts": 1})
    job.run()
    assert job.values("diagnosed", "counted") == [True]


@pytest.mark.parametrize(
    ("source", "error"),
    [("import no_such_module", "ModuleNotFoundError"), ("def broken(:", "SyntaxError")],
)
def test_an_import_or_syntax_error_is_not_retried(site, source, error):
    job = site.script(source, nodes=2, spares=1)
    said = job.run(code=1).stderr
    assert error in said
    assert 'script.py", line 1' in said
    assert len(job.events("generation_started")) == 1
    assert_no_node_blamed(job)


LEAVES_EARLY = """
import torch, regrow

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = run.data(torch.ones(4, 1), global_batch=4, micro_batch=2)
    for step in run.steps(9, data=data, model=model, optimizer=optimizer):
        for x in step.micro_batches():
            step.backward(model(x).mean())
        if step.number == 3 and run.rank == 1:
            break
train()
"""


def test_a_break_on_one_rank_only_is_an_error_and_not_a_hang(site):
    said = site.script(LEAVES_EARLY, nodes=2).run(code=1).stderr
    assert "rank 1 returned while rank 0 needed it" in said


LEAKS = """
import os
print("token", os.environ["MY_TOKEN"], "\\x1b]0;title\\x07\\x1b[2J[bold]text\\x08")
raise ValueError(f"rejected {os.environ['MY_TOKEN']!r}")
"""


def test_a_secret_reaches_the_script_and_no_file_and_output_stays_text(site):
    job = site.script(LEAKS, secrets=["MY_TOKEN"], recovery={"max_restarts": 0})
    assert "MY_TOKEN is not set" in job.run(code=2).stderr
    site.env["MY_TOKEN"] = "hunter2-hunter2"
    result = job.run(code=1)
    assert "token *** [bold]text\\x08" in result.stdout
    assert "rejected '***'" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr
    for path in site.home.rglob("*"):
        assert path.is_dir() or b"hunter2" not in path.read_bytes(), path


@pytest.mark.extended
def test_a_job_whose_nodes_cannot_start_fails_and_says_where_to_look(site):
    job = site.script("", env={"PYTHONHOME": "/nowhere"})
    assert "nursery.log" in job.run(code=1).stderr
