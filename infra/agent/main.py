"""The agent's entry point, and its dispatch of the controller's commands and workers' reports."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from regrow.core.common.fields import is_s3
from regrow.core.common.text import Redactor
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.recovery import generation_plan
from regrow.infra.agent import job_agent
from regrow.infra.agent.checkpoints.snapshot_service import SnapshotService
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.health import spot
from regrow.infra.agent.health.hardware_monitor import HardwareMonitor
from regrow.infra.agent.health.log_monitor import LogMonitor
from regrow.infra.agent.health.probe_runner import ProbeRunner
from regrow.infra.agent.health.reachability import ReachabilityPort
from regrow.infra.agent.job_agent_runner import JobAgentRunner
from regrow.infra.agent.link.controller_client import ControllerClient
from regrow.infra.agent.rendezvous import RendezvousStores
from regrow.infra.agent.shutdown import EXIT_SECONDS, FINAL_SAVE_SECONDS, NodeShutdown
from regrow.infra.agent.workers import preload
from regrow.infra.agent.workers.child_main import run_child
from regrow.infra.agent.workers.fork_server import ForkServer
from regrow.infra.agent.workers.launcher_relay import LauncherRelay
from regrow.infra.agent.workers.preload import ScriptTraits
from regrow.infra.agent.workers.scratch import NodeScratch
from regrow.infra.agent.workers.worker_group import WorkerGroup
from regrow.infra.agent.workers.worker_monitor import WorkerMonitor
from regrow.infra.agent.workers.worker_process import WorkerFactory
from regrow.infra.system import debug_log, forking

if TYPE_CHECKING:
    from regrow.infra.storage.node_storage import NodeStorage

_POLL_SECONDS = 0.2
_LOG = logging.getLogger(__name__)


def run_agent(settings: AgentSettings, spec: JobSpec, script: ScriptTraits) -> NoReturn:
    """Start the fork server, and run this process as the node's agent until it must exit."""
    ours, theirs = forking.channel()
    if os.fork() == 0:  # before this process has a thread
        ours.close()
        run_child(forking.serve(theirs, outlive_client=False), spec.command, _run_job_agent)
    theirs.close()

    async def serve() -> None:
        await Agent(settings, spec, script, ours).serve()

    try:
        asyncio.run(serve())
    except Exception:  # noqa: BLE001 - the controller sees the connection drop
        _LOG.exception("The agent has failed")
        os._exit(1)
    os._exit(0)


def _run_job_agent(link: int) -> NoReturn:
    settings, spec = job_agent.prepare(link)
    run_agent(settings, spec, preload.preload(spec))


class Agent:
    """Connects a node's workers, monitors and snapshot store to the controller."""

    def __init__(
        self, settings: AgentSettings, spec: JobSpec, script: ScriptTraits, channel: socket.socket
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._script = script
        self._terminated = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._storage: NodeStorage | None = None
        self._opening_storage = asyncio.Lock()
        self._snapshot_addresses: list[msg.SnapshotAddress] = []
        client = self._client = ControllerClient(settings, lambda c: self._spawn(self._answer(c)))
        fork_server = ForkServer(channel, on_lost=lambda: os._exit(1))
        launcher = settings.launcher
        self._stores = RendezvousStores(settings.host, launcher.store_port if launcher else 0)
        self._scratch = NodeScratch(Path(settings.scratch), drills=not spec.own_machines)
        self._reachability = ReachabilityPort(settings.host)
        self._snapshots = SnapshotService(settings, spec, fork_server, client.send)
        self._monitor = WorkerMonitor(client)
        relay = LauncherRelay(launcher, lambda text: client.redact(text)) if launcher else None
        self._factory = WorkerFactory(fork_server, self._scratch, relay, client.send)
        self._workers = WorkerGroup(
            self._factory, script, self._scratch, self._monitor, self._report, self._ask_store
        )
        self._shutdown = NodeShutdown(spec, client, self._workers, self._snapshots, self._report)
        dedicated = spec.own_machines and not spec.pooled  # the pool has run the long probes
        self._probes = ProbeRunner(
            fork_server, spec.health.checks, settings.node, settings.scratch, dedicated
        )
        self._job_agent = JobAgentRunner(fork_server, settings)
        self._hardware = HardwareMonitor(spec.health, client)
        self._log_monitor = LogMonitor(spec.health.log_rules, client.send)

    async def serve(self) -> None:
        """Run until SIGTERM or until no controller answers, and then save what can be saved."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminated.set)
        with contextlib.suppress(OSError):  # the disk probe reports a disk that is unfit
            self._scratch.prepare()
            self._scratch.on_new_uses(self._send_file_uses)
        self._start_monitors()
        client = self._client
        client.reachability_address = self._reachability.address
        client.snapshot_address = self._snapshots.address
        connected = asyncio.create_task(self._stay_connected())
        terminated = asyncio.create_task(self._terminated.wait())
        await asyncio.wait([connected, terminated], return_when=asyncio.FIRST_COMPLETED)
        if client.connected:
            await self._shutdown.drain()
        if not client.connected:
            await self._shutdown.stop_without_controller()
        await self._job_agent.evict(FINAL_SAVE_SECONDS)
        if not self._terminated.is_set():
            _LOG.error(
                "No controller answers at %s: %s", self._settings.controller.url, client.last_error
            )

    def _start_monitors(self) -> None:
        if self._spec.provider.traits.spot_notices:
            self._spawn(spot.watch(self._shutdown.give_notice))
        self._spawn(self._hardware.follow_kernel(Path(self._settings.kernel_log)))
        self._spawn(self._log_monitor.run())
        self._spawn(self._monitor.run())
        self._spawn(self._client.follow_leader())
        # Local nodes share their GPUs, so a replacement would get the same ones.
        if self._spec.own_machines:
            self._spawn(self._hardware.follow_gpus())
        else:
            drill = Path(self._settings.scratch, msg.DRILL_FILE)
            self._spawn(self._reachability.await_drill(drill))

    async def _stay_connected(self) -> None:
        """Keep a pool's node up while a job runs on it, even if its governor is gone."""
        await self._client.stay_connected()
        while self._job_agent.is_running:
            await self._client.stay_connected()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # From the workers to the controller.

    def _report(self, message: msg.NodeMessage) -> None:
        def send_unless_node_is_terminated() -> None:
            if not self._terminated.is_set():
                self._client.send(message)

        if isinstance(message, ev.Event):
            _LOG.debug("Reporting %s", type(message).__name__)
            self._send_file_uses()  # ahead of a report that may end the run
        self._feed_monitors(message)
        if isinstance(message, ev.StopRequested):  # a worker has received SIGTERM
            asyncio.get_running_loop().call_later(_POLL_SECONDS, send_unless_node_is_terminated)
        elif self._storage and isinstance(message, ev.CheckpointSaved):
            self._storage.on_saved(message)
        elif isinstance(message, ev.WorkerFinished):
            self._spawn(self._report_finished(message))
        else:
            self._client.send(message)

    async def _report_finished(self, finished: ev.WorkerFinished) -> None:
        await self._log_monitor.catch_up()
        await self._shutdown.report_finished(finished)

    def _send_file_uses(self) -> None:
        if self._client.connected and (uses := self._scratch.new_uses()):
            self._client.send(uses)

    def _feed_monitors(self, message: msg.NodeMessage) -> None:
        if isinstance(message, ev.WorkerFailed):
            self._hardware.examine_failure(f"{message.error}\n{message.traceback}")
        elif isinstance(message, ev.WorkerReturned | ev.WorkerFinished):
            self._log_monitor.mark_done(message.rank)
        elif isinstance(message, msg.Output) and self._log_monitor.active:
            for rank, line in message.lines:
                if rank is not None:
                    self._log_monitor.add_line(rank, self._client.redact(line))

    async def _ask_store(self, request: msg.StoreRequest) -> msg.StoreReply:
        assert self._storage
        return await self._storage.answer(request)

    # From the controller.

    async def _answer(self, call: msg.Call) -> None:
        kind = call.command.kind
        _LOG.debug("Command %d: %s", call.id, kind)
        try:
            reply = await self._execute(call.command) or msg.Reply()
        except Exception as error:  # noqa: BLE001 - the controller must get a reply
            _LOG.exception("The command %s has failed", kind)
            reply = msg.Reply(error=f"{self._settings.node} failed at {kind}: {error}")
        _LOG.debug("Command %d is done: %s", call.id, kind)
        if msg.wants_reply(call.command):
            self._client.send(reply.model_copy(update={"id": call.id}))

    async def _execute(self, command: msg.Command) -> msg.Reply | None:  # noqa: C901 - a flat match
        if isinstance(command, msg.Interrupt | msg.Pause | msg.SaveAndExit | msg.Halt | msg.Retire):
            self._log_monitor.end()
        match command:
            case msg.Welcome():
                self._on_welcome(command)
                await self._open_storage(command)
            case msg.OpenStore():
                return msg.Reply(store=self._stores.open(command.purpose))
            case msg.Check():
                return msg.Reply(probe_results=await self._check(command))
            case msg.ProbePeers():
                return msg.Reply(reached=await self._reachability.reach(command))
            case msg.ProbeLinks():
                return msg.Reply(probe_results=await self._probe_links(command))
            case msg.Warm():
                self._workers.warm(command)
            case msg.Assign():
                await self._assign(command)
            case msg.Interrupt():
                self._workers.interrupt(command)
            case msg.Pause():
                return msg.Reply(held=await self._shutdown.pause(command))
            case msg.AskIfListening():
                return msg.Reply(listening=self._workers.has_listened)
            case msg.SaveAndExit():
                await self._workers.request_exit()
            case msg.Retire():
                await self._shutdown.retire()
            case msg.Save():
                await self._shutdown.save(command)
            case msg.Dismiss():
                self._workers.dismiss()
            case msg.Halt():
                await self._shutdown.halt(command)
            case msg.StartJobAgent():
                return await self._job_agent.run(command)
            case msg.StopJobAgent():
                await self._job_agent.evict(command.save_seconds)
        return None

    def _on_welcome(self, welcome: msg.Welcome) -> None:
        client, secrets = self._client, welcome.secrets
        client.heartbeat_seconds = welcome.heartbeat_seconds
        client.orphan_seconds = welcome.orphan_seconds
        client.redact = Redactor(secrets.values())
        hidden = [*secrets.values(), self._settings.controller.token, self._snapshots.key]
        debug_log.configure(welcome.log_level, client.write_log, hidden)
        self._factory.log_level = welcome.log_level
        self._factory.secrets = self._probes.secrets = secrets
        self._workers.rejoin_seconds = welcome.rejoin_seconds
        os.environ.update({name: secrets[name] for name in welcome.env_secrets})
        self._shutdown.on_welcome(welcome)
        self._scratch.run = welcome.run
        self._scratch.write_record(welcome.inputs)
        if own := self._scratch.write_code(welcome.code, self._script.code, self._spec.workdir):
            client.send(own)
        if welcome.last_report is None:
            self._hardware.resend_persistent()

    async def _open_storage(self, welcome: msg.Welcome) -> None:
        locations = [self._spec.checkpoints.path, welcome.init_from, welcome.start_from]
        async with self._opening_storage:
            if self._storage is None and (welcome.output_store or any(map(is_s3, locations))):
                # In a thread, or loading boto3 would hold up the heartbeats.
                module = await asyncio.to_thread(import_module, lazy_modules.S3_STORAGE)
                scratch = Path(self._settings.scratch)
                self._storage = module.NodeStorage(self._spec, scratch, welcome, self._client.send)
                self._shutdown.storage = self._storage

    async def _assign(self, command: msg.Assign) -> None:
        plan = command.plan
        _LOG.info("Joining generation %d as node rank %d", plan.generation, command.node_rank)
        self._scratch.write_record(command.inputs)
        self._probes.end_link_probes()
        self._hardware.begin(plan.generation)
        self._log_monitor.begin(plan.generation)
        self._client.output.nodes = self._monitor.nodes = plan.rendezvous.nodes
        self._snapshot_addresses = generation_plan.apply_new_addresses(
            self._snapshot_addresses, command
        )
        plan = plan.with_restore(
            snapshot_key=self._snapshots.key, snapshot_addresses=self._snapshot_addresses
        )
        plan = self._storage.localize(plan) if self._storage else plan
        command = command.model_copy(update={"plan": plan})
        if self._storage:
            self._spawn(self._storage.take_rank(command))
        await self._workers.assign(command)
        self._spawn(self._detect_own_loop(command))

    async def _detect_own_loop(self, command: msg.Assign) -> None:
        """Notice a script that names `resilient` without using it, and joins the store itself."""
        generation, in_use = command.plan.generation, False
        while self._script.looks_resilient and (store := self._stores.of_generation(generation)):
            if store.check([msg.ARRIVED_KEY]) or self._workers.assignment is not command:
                return
            if in_use:
                await self._workers.report_started(reports_steps=False)
                return
            in_use = store.num_keys() > 0
            await asyncio.sleep(_POLL_SECONDS)

    async def _probe_links(self, command: msg.ProbeLinks) -> msg.ProbeResults:
        probing = asyncio.create_task(self._probes.probe_links(command, left := asyncio.Event()))
        if command.halt:
            await self._workers.halt(msg.Halt(grace_seconds=EXIT_SECONDS))
        else:
            await self._workers.pause(msg.Pause(final=False, flush=False))
        left.set()
        return await probing

    async def _check(self, command: msg.Check) -> msg.ProbeResults:
        found = await self._probes.check(command)
        async with self._opening_storage:
            if not (self._storage and command.self_test):
                return found
        return found.model_copy(update={"probes": [*found.probes, await self._storage.probe()]})
