"""Runs a job of the harness with real agents and workers, and no Prefect.

The flow wraps these same calls in tasks, for their retries and their timeline.
"""

import os
import signal
import threading
from contextlib import contextmanager

from harness import PATIENCE_SECONDS
from regrow.core.health import admission
from regrow.core.job import events as ev
from regrow.core.recovery import decisions, node_pool
from regrow.infra.controller import generations, nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import resizing, specs, takeover
from regrow.infra.jobs.opening import open_job
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder


@contextmanager
def controlled(job):
    """Yields the controller while the job runs, and then waits for the job to succeed."""
    controller = Controller(open_job(specs.from_file(job.site.folder / f"{job.name}.yaml")))
    control = _start(_control, controller)
    try:
        yield controller
        control.join(2 * PATIENCE_SECONDS)
        ended = controller.state.ended
        assert ended, f"the job is still {controller.state.phase}"
        assert ended.outcome == "succeeded", ended.reason
    finally:
        controller.close()


def run_until_killed(path, last_words, environment):
    """For a process of its own, which gets SIGKILL around its first event that is news.

    `last_words` is "recorded" for just after that event, and "acted on" for just before the next.
    """
    os.environ.update(environment)
    append, news, folder = journal.JournalWriter.append, [], JobFolder(path.stem)

    def append_and_die(writer, event):
        if news and last_words == "acted on":
            os.kill(os.getpid(), signal.SIGKILL)
        append(writer, event)
        # With no node yet there is nothing to take over, and each new run would die alike.
        if not isinstance(event, ev.TakenOver | ev.JobEnded) and takeover.has_nodes(folder):
            news.append(event)
        if news and last_words == "recorded":
            os.kill(os.getpid(), signal.SIGKILL)

    journal.JournalWriter.append = append_and_die
    _control(Controller(open_job(specs.from_file(path))))


def run(job):
    with controlled(job):
        pass


def until(controller, condition, what):
    controller.wait_for(lambda state: state.closing or condition(state), PATIENCE_SECONDS)
    state = controller.state
    assert not state.closing, (state.fatal_diagnosis or state.ended or state.stop).reason
    assert condition(state), f"gave up waiting for {what}"


def until_steps_flow(controller, *, size, generation):
    """Until a few steps are made on so many nodes, in this generation or a later one."""

    def is_there(state):
        restored = state.generation.restored
        placed = len(state.members) == size and state.generation.number >= generation
        return placed and restored and controller.meter.latest.step > restored.step + 3

    until(controller, is_there, f"steps on {size} nodes")


def resize(controller, size):
    generation = controller.state.generation.number + 1
    resizing.request(controller.folder, size)
    until_steps_flow(controller, size=size, generation=generation)


def _control(controller):
    try:
        if controller.taken_over:
            generations.take_over(controller)
            generations.assign(controller)
        if not controller.state.members:
            nodes.acquire(controller)
            nodes.check(controller)
        _start(_tend, controller, lambda _: nodes.wanted(controller), nodes.acquire)
        _start(_tend, controller, admission.pairs_to_check, nodes.check)
        _start(_tend, controller, node_pool.to_release, nodes.release)
        while not controller.state.closing:
            generations.advance(controller, until=lambda state: state.closing or state.pausing)
            generations.pause(controller)
        if not controller.state.ended:
            generations.save_and_halt(controller)
            controller.decide(lambda state: None if state.ended else decisions.final_event(state))
    finally:
        controller.close()


def _tend(controller, is_due, work):
    while True:
        controller.wait_for(lambda state: state.closing or is_due(state))
        if controller.state.closing:
            return
        work(controller)


def _start(work, *args):
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread
