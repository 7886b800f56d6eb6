"""`regrow launch`: runs one node of a job, in place of torchrun or hyperpodrun."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection

from regrow.cli.common.job_view import JobView
from regrow.cli.jobs import run
from regrow.core.common.errors import BadInput
from regrow.core.common.units import count, format_seconds
from regrow.core.compat import launch_flags, torchrun
from regrow.core.compat.launch_flags import LaunchOptions
from regrow.core.config.providers.registry import LaunchSpec
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.recovery import takeover
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.launch_naming import open_launched_job
from regrow.infra.jobs.opening import OpenedJob, open_job
from regrow.infra.prefect import local_server
from regrow.infra.providers.launched import election, protocol
from regrow.infra.providers.launched.console import LauncherConsole, say
from regrow.infra.providers.launched.endpoint import (
    ConnectFailed,
    RendezvousEndpoint,
    RendezvousTimeout,
)
from regrow.infra.providers.launched.hooks import check_hook, run_hook
from regrow.infra.providers.launched.participant import Participant, join_request
from regrow.infra.providers.launched.rendezvous_server import RendezvousServer

_POLL_SECONDS = 0.1
_STANDARD_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_HELP = """\
Usage: regrow launch [FLAGS] SCRIPT [ARGS]...

Run this on each node, in place of torchrun or hyperpodrun. It takes their flags, with dashes or
underscores, and their PET_ variables. A flag that has no effect here says so.

  --nnodes N|MIN:MAX       Nodes that train. Any more that come are spares
  --nproc-per-node N       Or auto, cpu or gpu
  --standalone             One node, with no endpoint
  --rdzv-backend c10d      With --rdzv-endpoint HOST:PORT. The node there runs the flow
  --node-rank N            Or a static rendezvous, with --master-addr and --master-port
  --max-restarts N         The script's own crashes. A lost node never counts
  -m, --no-python          SCRIPT is a module, or any program
  --tee 3, --log-dir DIR   Also --redirects and --local-ranks-filter
  --pre-train-script FILE  Also --pre-train-args, --post-train-script and --post-train-args

Regrow's own:
  --name NAME              By default the script's stem
  --job FILE               A job file with further settings, such as checkpoints or health
  --resume, --fresh, --from CHECKPOINT    As for `regrow run`

Off loopback the nodes need a secret: a REGROW_HOME that they share, or REGROW_LAUNCH_SECRET.
If they share it, another node takes over when the one with the flow is lost.
Exit code: 0 succeeded, 1 failed or stopped, 2 bad input."""


def launch(words: Sequence[str]) -> NoReturn:
    """Run this node from torchrun's arguments, between its hooks, and exit with the job's code."""
    given = torchrun.parse(words, os.environ)
    if "help" in given.flags:
        print(_HELP)
        sys.exit(0)
    options = launch_flags.interpret(given, os.environ)
    settings = _settings(options)
    fields = launch_flags.job_fields(options, settings) | {"procs_per_node": _procs(options)}
    for note in options.notes:
        say(note)
    check_hook("--pre-train-script", options.pre_train)
    _handle_signals(options.signals, _exit_on_signal)
    try:
        rendezvous = RendezvousEndpoint(options.rendezvous, say)
        if not run_hook("--pre-train-script", options.pre_train):
            sys.exit(1)
        check_hook("--post-train-script", options.post_train)  # the first may have fetched it
        provider = LaunchSpec(one_machine=rendezvous.one_machine)
        spec = specs.from_command(options.command, fields).model_copy(update={"provider": provider})
        environment = dict(os.environ)
        os.environ.update(spec.env_secrets)  # this node may take over, from the stored spec
        code = _run_node(options, spec, rendezvous, named="name" in fields)
    except RendezvousTimeout as error:
        say(str(error))
        sys.exit(1)
    os.environ.clear()  # Prefect's settings were added to it
    os.environ.update(environment)
    run.exit_now(code or int(not run_hook("--post-train-script", options.post_train)))


def _settings(options: LaunchOptions) -> dict[str, object]:
    return specs.read_fields(Path(path)) if (path := options.flags.get("job")) else {}


def _procs(options: LaunchOptions) -> str:
    if (asked := options.procs_per_node).isdecimal():
        return asked
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if asked != "cpu" and not hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        return "auto"
    if asked == "gpu":
        raise BadInput("--nproc-per-node gpu: this machine shows no GPU. Give a number, or auto.")
    return str(len(os.sched_getaffinity(0)))


def _handle_signals(names: str, handle: Callable[..., object], *, standard: bool = True) -> None:
    for name in {*names.replace(" ", "").split(","), *_STANDARD_SIGNALS} - {""}:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise BadInput(
                f"--signals-to-handle: {name!r:.40} is no signal that can be handled. Write "
                "SIGTERM,SIGUSR1, say."
            )
        ignored = signal.getsignal(signal.Signals[name]) == signal.SIG_IGN  # as under nohup
        if not ignored and (standard or name not in _STANDARD_SIGNALS):
            signal.signal(signal.Signals[name], handle)


def _exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(f"regrow: received {signal.Signals(number).name}")


def _run_node(
    options: LaunchOptions, spec: JobSpec, rendezvous: RendezvousEndpoint, *, named: bool
) -> int:
    """Join the rendezvous, run this node's agent, and lead the job if elected. Return its code."""
    plan, timeout = rendezvous.plan, spec.recovery.orphan_timeout
    terms = {
        "Regrow": version("regrow"),
        "--rdzv-id": str(plan.id),
        "--nnodes": f"{plan.min_nodes}:{plan.max_nodes}",
        "--nproc-per-node": str(spec.procs_per_node),
        "the rendezvous": "c10d" if plan.node_rank is None else "static",
    }
    rendezvous.retry(lambda: rendezvous.find_address(_location(election.find(spec.name, plan))))
    server, console = (
        RendezvousServer(rendezvous, terms, timeout),
        LauncherConsole(options.logs, plan.id),
    )
    participant = Participant(options, spec, rendezvous, console, os.environ)
    try:
        if console.folder and options.logs.writes_files:
            say(f"the workers' logs are in {console.folder}")
        link, request = rendezvous.retry(partial(_connect, spec, rendezvous, server, terms))
        participation = _in_thread(partial(participant.run, link, request))
        opened = (
            _open_as_first_leader(options, spec, server, named=named) if server.is_open else None
        )
        while opened := opened or _wait_to_lead(options, participant, participation):
            if (code := _lead(options, opened, server, participant)) is not None:
                return code
            opened = None
        exit_request = participation.result()
    finally:
        participant.close()
        console.close()
    if exit_request.code == protocol.EXIT_CODES["refused"]:
        raise BadInput(exit_request.reason)
    say(exit_request.reason)
    return exit_request.code


def _location(record: election.ServerRecord | None) -> protocol.ServerAddress | None:
    return record.location if record else None


def _connect(
    spec: JobSpec, rendezvous: RendezvousEndpoint, server: RendezvousServer, terms: dict[str, str]
) -> tuple[ClientConnection, protocol.JoinRequest]:
    """Connect to the rendezvous server, starting it unless this endpoint's job already runs."""
    record = None if server.is_open else election.find(spec.name, rendezvous.plan)
    if not (record or server.is_open) and (listener := rendezvous.bind_endpoint()):
        server.open(listener)
    link = rendezvous.connect_to(_location(record), spec.recovery.orphan_timeout)
    request = join_request(rendezvous, terms, is_host=server.is_open)
    try:
        link.send(request.model_dump_json())
    except WebSocketException:
        raise ConnectFailed("it has closed the link") from None
    return link, request


def _in_thread(work: Callable[[], protocol.ExitRequest]) -> Future[protocol.ExitRequest]:
    """Run `work` in a daemon thread. An executor's thread would keep the launcher from exiting."""
    result: Future[protocol.ExitRequest] = Future()

    def target() -> None:
        try:
            result.set_result(work())
        except Exception as error:  # noqa: BLE001 - it is raised in the main thread
            result.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    return result


def _open_as_first_leader(
    options: LaunchOptions, spec: JobSpec, server: RendezvousServer, *, named: bool
) -> OpenedJob:
    try:
        local_server.require_users_server()
        return open_launched_job(spec, options.flags, named=named)
    except BadInput as error:
        server.exit_all(
            protocol.ExitRequest(code=protocol.EXIT_CODES["refused"], reason=str(error))
        )
        raise


def _wait_to_lead(
    options: LaunchOptions, participant: Participant, participation: Future[protocol.ExitRequest]
) -> OpenedJob | None:
    """Wait until this node takes the job over. Return None if it is told to exit first."""
    _handle_signals(options.signals, lambda *_: participant.leave.set())
    while not wait([participation], _POLL_SECONDS).done:
        if not (candidate := participant.candidate):
            continue
        if participant.leave.is_set() or not participant.leader_lost.is_set():
            candidate.reset_wait()
        elif candidate.should_lead() and (opened := _take_over(candidate)):
            return opened
    return None


def _take_over(candidate: election.Candidate) -> OpenedJob | None:
    try:
        spec = JobSpec.model_validate_json(candidate.folder.spec.read_bytes())
        opened = open_job(spec, takeover_mode="restart")
    except (BadInput, OSError, ValidationError) as error:
        if not candidate.folder.running:
            say(f"this node cannot take the job over: {error}")
            candidate.withdraw()
        return None
    say(f"the node with the flow is gone, so this one takes {spec.name} over")
    if (api := local_server.users_api()) and not local_server.is_reachable(api):
        say(f"{local_server.ui_of(api)} does not answer, so Regrow's own Prefect server is used")
        del os.environ["PREFECT_API_URL"]
    return opened


def _lead(
    options: LaunchOptions, opened: OpenedJob, server: RendezvousServer, participant: Participant
) -> int | None:
    """Control the job and return its exit code, or None if another launcher takes it over."""
    # The controller has its own handlers for the standard signals.
    _handle_signals(options.signals, lambda *_: signal.raise_signal(signal.SIGTERM), standard=False)
    view = JobView(opened, with_output=False, say=say)
    monitor = _NodeCountMonitor(options, server, participant)
    serve = partial(
        server.serve, opened.folder, opened.state, taken_over=bool(opened.previous_leader)
    )
    state = run.control_job(opened, view, monitor.check, serve)
    assert state.ended
    if state.ended.reason == takeover.SUPERSEDED:
        say(takeover.SUPERSEDED)
        if participant.candidate:  # Prefect keeps its settings for as long as the process lives
            participant.candidate.withdraw()
        server.abort()
        return None
    exit_request = protocol.exit_request_after(opened.spec.name, state.ended)
    server.exit_all(exit_request)
    run.report_end(state, opened.folder, view)
    return exit_request.code


class _NodeCountMonitor:
    """Counts launchers beyond the maximum as spares, and stops a job that stays too small."""

    def __init__(
        self, options: LaunchOptions, server: RendezvousServer, participant: Participant
    ) -> None:
        self._plan, self._server, self._participant = options.rendezvous, server, participant
        self._had_enough = time.monotonic()

    def check(self, job: Controller) -> None:
        plan, present = self._plan, self._server.present
        if (spares := max(present - plan.max_nodes, 0)) != job.spec.spares:
            job.spec = job.spec.model_copy(update={"spares": spares})
        if self._participant.leave.is_set() and not job.state.closing:
            job.record(ev.StopRequested(reason="a signal came as this node took the job over"))
        if present >= plan.min_nodes:
            self._had_enough = time.monotonic()
        elif time.monotonic() > self._had_enough + plan.join_seconds and not job.state.closing:
            reason = (
                f"it has had {present} of {count(plan.min_nodes, 'node')} for "
                f"{format_seconds(plan.join_seconds)} (--rdzv-conf join_timeout)"
            )
            job.record(ev.StopRequested(reason=reason))
