"""`regrow demo`: train, break things, resize, and compare with a run that nothing disturbed."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from regrow.cli.common.job_view import JobView
from regrow.cli.common.terminal_text import format_time
from regrow.cli.jobs import run
from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.job.narrate import format_recovery_times, narrate
from regrow.core.job.status import role_of
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import drills, resizing, specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.prefect import local_server

NAME = "regrow-demo"
_RECIPE = "regrow.training.recipes.byte_gpt"
_DIGEST = "weights.sha256"
_MIN_TEXT_BYTES = 1024
_LOSS_LINES = 10
_NODES = 4


class _Drill:
    """Kills a worker and then rank 0's whole node, shrinks the job, and grows it again."""

    def __init__(self, steps: int, view: JobView) -> None:
        self._view = view
        self._steps = steps
        acts = [_kill("kill-worker", 2), _kill("kill-node", 0), _scale(_NODES - 1), _scale(_NODES)]
        self._acts = [(steps * turn // 6, act) for turn, act in enumerate(acts, start=1)]
        self.losses: list[tuple[int, float]] = []

    def __call__(self, job: Controller) -> None:
        state, live = job.state, job.meter.latest
        every = self._steps // _LOSS_LINES
        if live.loss is not None and (not self.losses or live.step >= self.losses[-1][0] + every):
            self.losses.append((live.step, live.loss))
        has_spare = any(role_of(state, node) == "spare" for node in state.nodes.values())
        steady = state.phase == "training" and not (
            state.incidents.current or state.is_resizing or state.stop
        )
        settled = state.elasticity.requested_size in (None, state.elasticity.size)
        if self._acts and has_spare and steady and settled and live.step >= self._acts[0][0]:
            with contextlib.suppress(BadInput):  # another fault came first, so try again
                done = self._acts[0][1](job)
                self._view.say(
                    f"{format_time()} drill at step {live.step}: {done}", style="magenta"
                )
                del self._acts[0]


def _kill(kind: str, node_rank: int) -> Callable[[Controller], str]:
    return lambda job: drills.inject(job.folder, kind, job.state.members[node_rank])


def _scale(nodes: int) -> Callable[[Controller], str]:
    return lambda job: resizing.request(job.folder, nodes)


def run_demo(data: Path | None, steps: int) -> NoReturn:
    """Run the demo job with its drills, and compare its weights with an undisturbed run."""
    words = ["-m", _RECIPE, "--steps", str(steps), *(["--data", _checked(data)] if data else [])]
    # The two runs must round alike, and CPU kernels are deterministic as they come.
    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    settings = {"name": NAME, "nodes": _NODES, "spares": 1, "procs_per_node": 1, "env": env}
    settings["elastic"] = {"min_nodes": 2}
    # Away from the user's folder, whose modules `-m` would put first on the path.
    spec = specs.from_command(words, {**settings, "workdir": str(Path(__file__).parent)})
    local_server.require_users_server()
    opened = open_job(spec, fresh=True)
    view = JobView(opened, with_output=False)
    source = data or "Python's own documentation and library source"
    view.say(f"Training a small byte-level GPT on {source}, on {_NODES} nodes with a spare.")
    drill = _Drill(steps, view)
    state = run.control_job(opened, view, drill)
    if code := run.report_end(state, opened.folder, view):
        run.exit_now(code)

    view.say("", "Loss: " + ", ".join(f"{loss:.2f} at step {step}" for step, loss in drill.losses))
    for cause, healed in view.incidents:
        redone = count(healed.steps_redone or 0, "step")
        view.say(f"Incident {healed.incident}: {cause}.")
        view.say(f"  Healed in {format_recovery_times(healed)}; {redone} redone; {healed.reason}.")
    for number, resized in enumerate(state.elasticity.resizes, start=1):
        view.say(f"Resize {number}: {narrate(resized)}.")
    view.say("", "Training again in one undisturbed process, to compare...")
    try:
        undisturbed = _train_alone(words, opened.environment | env)
    except KeyboardInterrupt:
        run.exit_now(run.EXIT_CODES["stopped"])
    healed_digest = (opened.folder.output / _DIGEST).read_text()
    resizes = count(len(state.elasticity.resizes), "resize")
    disturbances = f"{count(len(view.incidents), 'incident')}, {resizes}"
    view.say(
        f"  sha256 {healed_digest}  with {disturbances}", f"  sha256 {undisturbed}  undisturbed"
    )
    if healed_digest != undisturbed:
        run.print_error("The final weights DIFFER from those of the undisturbed run.")
        run.exit_now(run.EXIT_CODES["failed"])
    view.say("The final weights are identical to the undisturbed run's, bit for bit.", style="bold")
    view.say(f"The timeline: {state.url}", f"`regrow report {NAME}` writes it as one page.")
    view.say("`regrow down` stops Regrow's Prefect server.")
    run.exit_now(0)


def _checked(data: Path) -> str:
    if not (data.is_file() and os.access(data, os.R_OK)):
        raise BadInput(f"--data {data}: that is not a file that can be read. Name a text file.")
    if (size := data.stat().st_size) < _MIN_TEXT_BYTES:
        raise BadInput(
            f"--data {data}: it has {size} bytes. Name one of {_MIN_TEXT_BYTES} or more."
        )
    return str(data.resolve())


def _train_alone(words: list[str], environment: dict[str, str]) -> str:
    environment = {name: value for name, value in environment.items() if name != "RANK"}
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            run.print_error(f"{result.stderr}\nThe undisturbed run failed.")
            run.exit_now(run.EXIT_CODES["failed"])
        return next(Path(folder).rglob(_DIGEST)).read_text()
