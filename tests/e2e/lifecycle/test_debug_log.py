"""`REGROW_LOG_LEVEL`, from the command line to the controller, an agent and a worker."""

import re
import sys

import pytest

SECRET = "hunter2-but-longer"
SCRIPT = """
import logging, os
logging.basicConfig(level=logging.DEBUG, format="script's %(name)s: %(message)s")
logging.getLogger("mine").debug("hello")
logging.getLogger("regrow.example").debug("Traceback with %s", os.environ["PASSWORD"])
"""
LINE = re.compile(r"[\d :,-]+ [A-Z]+ (?P<package>\w+)[\w.]*: ")
RULE = {"name": "no debug lines", "pattern": ".*(DEBUG|Traceback)", "fault_on_match": True}


def run(site, command):
    site.env["PASSWORD"] = SECRET
    (site.folder / "script.py").write_text(SCRIPT)
    job = site.job(command, secrets=["PASSWORD"], health={"log_rules": [RULE]})
    job.run()
    return (
        job,
        (job.folder / "controller.log").read_text(),
        (job.folder / "workers.log").read_text(),
    )


@pytest.mark.parametrize(
    "command", [["script.py"], ["env", sys.executable, "script.py"]], ids=["forked", "exec"]
)
def test_the_switch_shows_lines_of_all_three_kinds_of_process(site, command):
    site.env["REGROW_LOG_LEVEL"] = "Debug"
    job, controller, workers = run(site, command)
    # A record begins with its time, and may go on for more lines.
    lines = [LINE.match(line) for line in controller.splitlines() if line[:1].isdigit()]
    assert all(lines), controller
    assert {line["package"] for line in lines} >= {"regrow", "prefect"}
    assert re.search(
        r"\[node-\d+\] .* DEBUG regrow\.infra\.agent\..*: Command \d+: assign", workers
    )
    assert re.search(r"\[rank 0\] .* DEBUG regrow\.example: Traceback with \*\*\*", workers)
    assert "script's mine: hello" in workers
    assert "script's regrow" not in workers
    assert "regrow.links" not in controller  # the frames of the agents' connections
    assert not job.events("worker_failed")
    for log in job.folder.rglob("*.log"):
        assert SECRET not in log.read_text()


def test_without_the_switch_a_verbose_script_sees_no_line_of_regrow_s(site):
    _, controller, workers = run(site, ["script.py"])
    assert "script's mine: hello" in workers
    assert not re.search(r"regrow\.\w+[\w.]*: ", controller + workers)


def test_a_level_that_does_not_exist_is_refused(site):
    site.env["REGROW_LOG_LEVEL"] = "loud"
    said = site.script("").run(code=2).stderr
    assert "REGROW_LOG_LEVEL is 'loud'. Set it to debug, info, warning or error" in said
