"""A shared cluster whose pool is on a remote provider, driven through its commands."""

import json

from elasticity import AT_ONCE
from harness import ENDLESS, nodes_with, wait_for
from regrow.infra.jobs.status import read_status
from regrow.infra.state.home import JobFolder

GENTLE = {**ENDLESS, "batch_seconds": 0.1}
PATIENT = {"heartbeat_timeout": 60}


def describe(site, **fields):
    """In a folder of its own, of which AWS nodes get a copy."""
    (path := site.folder / "cluster/shared.yaml").parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(fields))
    return path


def govern(site, **fields):
    governor = site.start("govern", describe(site, **fields))
    wait_for(lambda: (site.home / "cluster/book.json").exists() or governor.poll() is not None)
    assert governor.poll() is None, (site.folder / "terminal.txt").read_text()
    return governor


def submit(site, kind, name, options=GENTLE, **fields):
    job = site.trainer(options, name, provider={"kind": kind}, recovery=PATIENT, **fields)
    site.regrow("submit", f"{name}.yaml")
    return job


def until_success(job):
    status = job.until(lambda now: now["state"] in ("succeeded", "failed", "refused"))
    assert status["state"] == "succeeded", status["reason"]
    wait_for(lambda: not JobFolder(job.name).running)


def finish(job):
    (job.out / "finish").touch()
    until_success(job)


def pool():
    nodes = read_status(JobFolder("shared.pool")).nodes
    return {node.id: (node.machine, node.pid) for node in nodes}


def assert_shared_and_healed(site, kill_machine, **fields):
    """Returns the elastic job, once `regrow down` has ended a cluster that has no governor."""
    kind = fields["provider"]["kind"]
    governor = govern(site, nodes=2, **fields)
    long = submit(site, kind, "long", nodes=2, elastic={"min_nodes": 1, "max_nodes": 2, **AT_ONCE})
    long.until(lambda status: len(nodes_with(status, "active")) == 2)
    resizes, before = long.until_more_steps(3)["resizes"], pool()
    governor.kill()
    long.until_more_steps(5)

    governor = govern(site, nodes=2, **fields)
    urgent = submit(site, kind, "urgent", priority=100)
    urgent.until_training()
    long.until_size(1, resizes=resizes + 1)
    finish(urgent)
    victim = nodes_with(long.until_size(2, resizes=resizes + 2), "active")[-1]["machine"]
    assert pool() == before
    assert not long.events("diagnosed")
    long.assert_no_step_redone()

    kill_machine(victim)
    long.until_event("node_lost")
    long.until(
        lambda now: len({one["machine"] for one in nodes_with(now, "active")} - {victim}) > 1
    )
    long.until_more_steps(3)
    finish(long)
    for job in (long, urgent):
        job.assert_undisturbed_result()
    governor.kill()
    assert "that had no controller" in site.regrow("down").stdout
    return long
