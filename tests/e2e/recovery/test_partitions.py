"""Jobs whose network is cut. No process is touched, and packets vanish without an error."""

import json
import os
import signal
import time

import psutil
import pytest

from harness import ENDLESS, Site, nodes_with, wait_for
from namespaces import CONTROLLER, Network, why_unavailable
from regrow.core.checkpoint.layout import MARKER
from regrow.core.config.spec import RecoverySpec
from regrow.infra.system.processes import is_alive

pytestmark = pytest.mark.extended

LONG_CUT_SECONDS = 3 * RecoverySpec().heartbeat_timeout


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network:
        yield network


@pytest.fixture
def site(tmp_path, network):
    """With a Prefect server of its own, as the shared one is out of reach."""
    with Site(tmp_path) as site:
        site.program = network.program()
        yield site
        network.heal()  # after a failure, so that stopping the job waits for no cut node


def cut(network, place, side="all"):
    network.cut(place, side)
    assert_only_cut(network, place, side)


def assert_only_cut(network, place, side):
    nodes = network.addresses.keys() - {CONTROLLER}
    others = {"peers": nodes, CONTROLLER: {CONTROLLER}, "all": nodes | {CONTROLLER}}[side] - {place}
    assert network.dropped() == {pair for one in others for pair in ((place, one), (one, place))}


def heal(network):
    network.heal()
    wait_for(lambda: not network.dropped(), "packets to pass")


def node_of(rank, job, network):
    [node] = [node for node in job.until(bool)["nodes"] if rank in node["ranks"]]
    assert {network.place_of(pid) for pid in (node["pid"], *node["worker_pids"])} == {node["id"]}
    return node


def until_without(job, node, *, spares):
    def has_recovered(status):
        lost = node["id"] in job.values("node_lost", "node")
        active = [one["id"] for one in nodes_with(status, "active")]
        ready = status["state"] == "training" and len(nodes_with(status, "spare")) >= spares
        return lost and ready and node["id"] not in active

    job.until(has_recovered)
    return job.until_more_steps()


def last_step_made(job, pids=None):
    """By the trainer's own notes, which need no network."""
    return max(note["step"] for note in job.notes("samples") if not pids or note["pid"] in pids)


def checkpoints_of(job, generation):
    paths = job.folder.glob(f"checkpoints/step-*/{MARKER}")
    markers = [json.loads(path.read_text()) for path in paths]
    return {(one["step"], one["time"]) for one in markers if one["generation"] == generation}


def losses(job):
    return [(event["node"], event["how"]) for event in job.events("node_lost")]


def diagnoses(job):
    return [(event["node"], event["cause"], event["counted"]) for event in job.events("diagnosed")]


@pytest.mark.soak
def test_each_kind_of_cut_drops_its_own_packets_in_silence_until_it_is_healed(network):
    assert not network.dropped()
    for side in ("peers", CONTROLLER, "all"):
        cut(network, "node-2", side)
        network.heal("node-2", side)
    cut(network, CONTROLLER)
    network.cut("node-1")
    network.heal(CONTROLLER)
    assert_only_cut(network, "node-1", "all")
    heal(network)


@pytest.mark.soak
def test_a_node_cut_off_from_everything_is_replaced_and_is_fenced_when_it_is_back(site, network):
    site.program = network.program(release_kills=False)
    checkpoints = {"every": "50 steps", "keep": 10**4}  # so that a stale one would stay
    job = site.trainer(ENDLESS, nodes=2, spares=1, checkpoints=checkpoints).start()
    job.until_training(spares=1)

    def lose_rank_0(generation, *, told_to_go):
        wait_for(lambda: checkpoints_of(job, generation), "a checkpoint")
        job.until(lambda status: 0 < status["step"] % 50 < 20)  # it will hold an unsaved step
        node = node_of(0, job, network)
        spares = {one["id"] for one in nodes_with(job.until(bool), "spare")}
        peers = {one["id"] for one in nodes_with(job.until(bool), "active")}
        [worker] = map(psutil.Process, node["worker_pids"])
        cut(network, node["id"])
        assert until_without(job, node, spares=1)["generation"] == generation + 1
        assert spares & {node_of(rank, job, network)["id"] for rank in (0, 1)}
        assert is_alive(worker)
        saved, step = checkpoints_of(job, generation), last_step_made(job, [worker.pid])
        # Its peers first, so that it meets them before the controller can tell it anything.
        network.heal(node["id"], "peers")
        old_links = {(node["id"], peer) for peer in peers - {node["id"]}}
        wait_for(lambda: not old_links & network.connected(), "it to find its peers gone")
        if told_to_go:  # an agent that then finds its link dead has rank 0 save what it holds
            os.kill(node["pid"], signal.SIGTERM)
        heal(network)
        wait_for(lambda: not is_alive(worker), "the worker of the old generation to end")
        job.until_more_steps()
        assert checkpoints_of(job, generation) == saved
        # What its peers sent before the cut may still arrive, and complete one reduction.
        assert last_step_made(job, [worker.pid]) <= step + 1
        return node["id"]

    first = lose_rank_0(1, told_to_go=False)
    job.until(lambda status: first in [node["id"] for node in nodes_with(status, "spare")])
    second = lose_rank_0(2, told_to_go=True)
    job.finish()
    job.assert_undisturbed_result()
    assert losses(job)[:2] == [(first, "silent"), (second, "silent")]
    assert diagnoses(job) == [(first, "node_silent", False), (second, "node_silent", False)]
    assert job.values("generation_started", "generation") == [1, 2, 3]


def test_a_node_cut_off_from_its_peers_is_the_only_one_lost(site, network):
    job = site.trainer(ENDLESS, nodes=3, spares=1, recovery={"max_restarts": 0}).start()
    job.until_training(spares=1)
    isolated = []
    for rank in (1, 0):  # rank 0's node also has the generation's store
        node = node_of(rank, job, network)
        isolated.append(node["id"])
        cut(network, node["id"], "peers")
        until_without(job, node, spares=1)
        assert losses(job) == [(one, "isolated") for one in isolated]
        heal(network)
    job.finish()
    job.assert_undisturbed_result()
    assert losses(job) == [(one, "isolated") for one in isolated]
    assert diagnoses(job) == [(one, "node_isolated", False) for one in isolated]


def ride_out(job, network, place, side, *, words, steps_show):
    """A long cut from the controller, which must cost the job nothing."""
    nodes = [node["id"] for node in nodes_with(job.until(bool), "active")]
    links = {(node, CONTROLLER) for node in nodes if place in (node, CONTROLLER)}
    earlier, requested = len(job.events("notice")), job.events("node_requested")

    def until(condition):
        job.until(lambda _: job.events("node_lost") or condition())
        assert not job.events("node_lost")

    def is_told():
        reasons = job.values("notice", "reason")[earlier:]
        return any(all(word in reason for word in words) for reason in reasons)

    cut(network, place, side)
    end = time.monotonic() + LONG_CUT_SECONDS
    until(lambda: links <= network.stalled())
    until(is_told)
    until(lambda: time.monotonic() > end)
    step = last_step_made(job)
    until(lambda: last_step_made(job) > step + 50)
    if steps_show:
        until(lambda: job.status()["step"] > step)
    heal(network)
    # Until TCP tries again the node is as silent as before, and the next cut would add to this.
    until(lambda: not any(CONTROLLER in pair for pair in network.stalled()))
    step = last_step_made(job)
    until(lambda: job.status()["step"] > step)
    assert job.values("generation_started", "generation") == [1]
    assert job.events("node_requested") == requested


@pytest.mark.soak
def test_two_nodes_train_on_without_the_controller_and_need_a_tiebreaker_when_parted(site, network):
    job = site.trainer(ENDLESS, nodes=2, recovery={"max_restarts": 0}).start()
    job.until_training()
    for rank in (1, 0):
        name = node_of(rank, job, network)["id"]
        ride_out(job, network, name, CONTROLLER, words=[name, "steps go on"], steps_show=True)
    ride_out(job, network, CONTROLLER, "all", words=["own network"], steps_show=False)

    # Each of the two sees the same, that the other is gone. Only a third can tell them apart.
    node = node_of(1, job, network)
    cut(network, node["id"], "peers")
    until_without(job, node, spares=0)
    job.finish()
    job.assert_undisturbed_result()
    kinds = [event["kind"] for event in job.events()]
    meanwhile = kinds[kinds.index("witness_wanted") : kinds.index("node_lost")]
    assert meanwhile.count("node_requested") == 1
    assert losses(job) == [(node["id"], "isolated")]
    assert diagnoses(job) == [(node["id"], "node_isolated", False)]
