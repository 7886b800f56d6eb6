"""The agent: one to a node. It carries out the controller's orders and reports what it sees."""

import asyncio
import contextlib
import os
import signal
import socket
import time
import traceback
from collections.abc import Coroutine
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from regrow.core import events as ev
from regrow.core import launch
from regrow.core import messages as msg
from regrow.core.fields import is_s3
from regrow.core.spec import JobSpec
from regrow.core.text import Redactor
from regrow.infra import forker
from regrow.infra.agent import spot
from regrow.infra.agent.beacon import Beacon
from regrow.infra.agent.bedside import Bedside
from regrow.infra.agent.children import Template
from regrow.infra.agent.crew import Crew
from regrow.infra.agent.custody import Custody
from regrow.infra.agent.examiner import Examiner
from regrow.infra.agent.lodging import Lodging
from regrow.infra.agent.log_watch import LogWatch
from regrow.infra.agent.lookout import Lookout
from regrow.infra.agent.preload import Script
from regrow.infra.agent.premises import Premises
from regrow.infra.agent.relay import Relay
from regrow.infra.agent.runner import run_child
from regrow.infra.agent.settings import Settings
from regrow.infra.agent.stores import open_store
from regrow.infra.agent.uplink import Uplink

if TYPE_CHECKING:
    from regrow.infra.aws.node_storage import NodeStorage

_LAST_SAVE_SECONDS = 600.0
_LAST_GRACE_SECONDS = 30.0
_LAST_OUTPUT_SECONDS = 60.0
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 3.0
_HANDOVER_SECONDS = 5.0


def run_agent(settings: Settings, spec: JobSpec, script: Script) -> NoReturn:
    ours, theirs = forker.channel()
    if os.fork() == 0:  # before this process has a thread
        ours.close()
        run_child(forker.serve(theirs, outlive_client=False), spec.command)
    theirs.close()

    async def serve() -> None:
        await Agent(settings, spec, script, ours).serve()

    try:
        asyncio.run(serve())
    except Exception:  # noqa: BLE001 - to the node's log; the controller sees the link drop
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Agent:
    def __init__(
        self, settings: Settings, spec: JobSpec, script: Script, channel: socket.socket
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._storage: NodeStorage | None = None
        self._opening = asyncio.Lock()
        self._script = script
        self._leave = asyncio.Event()
        self._uplink = Uplink(settings, lambda call: self._start(self._answer(call)))
        self._template = Template(channel, on_lost=lambda: os._exit(1))
        self._premises = Premises(Path(settings.scratch), drills=not spec.own_machines)
        self._bedside = Bedside(self._uplink)
        self._beacon = Beacon(settings.host)
        self._custody = Custody(settings, spec, self._template, self._uplink.send)
        self._crew = Crew(
            self._template, script, self._premises, self._bedside, self._report, self._ask_store
        )
        if settings.launcher:
            self._crew.relay = Relay(settings.launcher, lambda text: self._uplink.redact(text))
        dedicated = spec.own_machines and not spec.pooled  # the pool has been thorough already
        self._examiner = Examiner(
            self._template, spec.health.checks, settings.node, settings.scratch, dedicated
        )
        self._lodging = Lodging(self._template, settings)
        self._lookout = Lookout(spec.health, self._uplink)
        self._log_watch = LogWatch(spec.health.log_rules, self._uplink.send)
        self._job_is_stopping = False
        self._retired = False
        self._grace_seconds = 0.0
        self._notices: list[msg.Leaving] = []
        self._vaults: list[msg.Vault] = []
        self._stores: dict[str, dist.TCPStore] = {}
        self._store_port = settings.launcher.store_port if settings.launcher else 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._leave.set)
        with contextlib.suppress(OSError):  # the node's check reports a disk that is unfit
            self._premises.prepare()
            self._premises.on_new_uses(self._pass_on_uses)
        if self._spec.provider.traits.spot_notices:
            self._start(spot.keep_watch(self._give_notice))
        self._start(self._lookout.follow_kernel(Path(self._settings.kernel_log)))
        self._start(self._log_watch.keep_watch())
        self._start(self._bedside.keep_watch())
        self._start(self._uplink.follow_post())
        self._uplink.beacon, self._uplink.vault = self._beacon.address, self._custody.address
        # Local nodes share their GPUs, and a new one would get the same.
        if self._spec.own_machines:
            self._start(self._lookout.follow_gpus())
        else:
            self._start(self._beacon.await_drill(Path(self._settings.scratch, msg.DRILL_FILE)))
        linked = asyncio.create_task(self._keep_linked())
        told = asyncio.create_task(self._leave.wait())
        await asyncio.wait([linked, told], return_when=asyncio.FIRST_COMPLETED)
        if self._uplink.connected:
            await self._drain()
        if not self._uplink.connected:
            await self._save_alone()
        await self._lodging.evict(_LAST_SAVE_SECONDS)
        if not self._leave.is_set():
            print(f"No controller answers at {self._settings.dial.url}: {self._uplink.trouble}")

    async def _keep_linked(self) -> None:
        """A pool's node stays for as long as a job runs on it, whatever became of its governor."""
        await self._uplink.keep_linked()
        while self._lodging.occupied:
            await self._uplink.keep_linked()

    async def _drain(self) -> None:
        """After SIGTERM, stay until the controller has moved the ranks or saved their state."""
        deadline = time.time() + self._grace_seconds
        self._give_notice(msg.Leaving(detail="received SIGTERM", deadline=deadline, signalled=True))
        while self._uplink.connected and not self._retired:
            if time.time() > deadline and not self._job_is_stopping:
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _give_notice(self, notice: msg.Leaving) -> None:
        self._notices.append(notice)
        self._uplink.send(notice)

    async def _retire(self) -> None:
        """The agent itself stays, as its machine may be rebooted and come back."""
        await self._crew.halt(msg.Halt(grace_seconds=_EXIT_SECONDS))
        await self._uplink.outlet.flush()
        if self._storage:
            await self._storage.settle(_LAST_GRACE_SECONDS)
        self._retired = True

    async def _pause(self, order: msg.Pause) -> dict[int, int]:
        self._job_is_stopping |= order.final
        held = await self._crew.pause(order)
        if order.flush and not order.final and self._storage:  # its successor needs the files
            await self._storage.settle(_HANDOVER_SECONDS, uploads=False)
        return held

    async def _save_alone(self) -> None:
        grace = self._spec.recovery.stop_timeout or _LAST_GRACE_SECONDS
        halt = msg.Halt(grace_seconds=grace, final=True)
        own_loop = not self._crew.serving
        if own_loop:
            await self._halt(halt)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                await self._crew.pause(msg.Pause())
                await self._have_saved(msg.Save(rank=0, own_loop=own_loop))
                await self._custody.outlast_save()
        if self._storage:
            await self._storage.settle(self._upload_seconds)
        await self._halt(halt)

    async def _save(self, order: msg.Save) -> None:
        await self._have_saved(order)
        if self._storage and order.last:
            await self._storage.settle_last(self._upload_seconds if order.patient else 0)
        elif self._storage:
            await self._storage.settle(self._upload_seconds)

    async def _have_saved(self, order: msg.Save) -> None:
        place = self._crew.assignment
        if not order.own_loop:
            await self._crew.save(order)
        elif place and (order.vaults or place.node_rank == 0):
            await self._custody.save(place.plan, order, self._report)

    async def _halt(self, order: msg.Halt) -> None:
        self._job_is_stopping = order.final
        await self._crew.halt(order)
        if order.final:
            await self._uplink.outlet.flush()
        if order.final and self._storage:
            problem = await self._storage.settle(_LAST_GRACE_SECONDS, uploads=False)
            if problem:
                self._uplink.send(ev.Notice(reason=f"output files may be missing: {problem}"))

    @property
    def _upload_seconds(self) -> float:
        return self._spec.recovery.stop_timeout or _LAST_SAVE_SECONDS

    async def _finish(self, finished: ev.WorkerFinished) -> None:
        """The node is released once the job has succeeded, so its files must be safe by then."""
        await self._log_watch.catch_up()
        await self._uplink.outlet.flush(_LAST_OUTPUT_SECONDS)
        if self._storage and (problem := await self._storage.settle_last(self._upload_seconds)):
            error = f"the job has finished, but its last files are not in S3: {problem.rstrip('.')}"
            self._uplink.send(
                ev.WorkerFailed(
                    generation=finished.generation,
                    rank=finished.rank,
                    how="state_lost",
                    error=error,
                )
            )
        else:
            self._uplink.send(finished)

    async def _ask_store(self, request: msg.StoreRequest) -> msg.StoreReply:
        assert self._storage
        return await self._storage.answer(request)

    def _report(self, message: msg.NodeMessage) -> None:
        def unless_the_node_got_it_too() -> None:
            if not self._leave.is_set():
                self._uplink.send(message)

        if isinstance(message, ev.Event):
            self._pass_on_uses()  # ahead of a report that may end the run
        self._overhear(message)
        if isinstance(message, ev.StopRequested):  # a worker has received SIGTERM
            asyncio.get_running_loop().call_later(_POLL_SECONDS, unless_the_node_got_it_too)
        elif self._storage and isinstance(message, ev.CheckpointSaved):
            self._storage.note(message)
        elif isinstance(message, ev.WorkerFinished):
            self._start(self._finish(message))
        else:
            self._uplink.send(message)

    def _pass_on_uses(self) -> None:
        if self._uplink.connected and (news := self._premises.new_uses()):
            self._uplink.send(news)

    def _overhear(self, message: msg.NodeMessage) -> None:
        if isinstance(message, ev.WorkerFailed):
            self._lookout.examine(f"{message.error}\n{message.traceback}")
        elif isinstance(message, ev.WorkerReturned | ev.WorkerFinished):
            self._log_watch.excuse(message.rank)
        elif isinstance(message, msg.Output) and self._log_watch.active:
            for rank, line in message.lines:
                if rank is not None:
                    self._log_watch.hear(rank, self._uplink.redact(line))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, call: msg.Call) -> None:
        try:
            reply = await self._obey(call.order) or msg.Reply()
        except Exception as error:  # noqa: BLE001 - the controller must get a reply
            traceback.print_exc()
            reply = msg.Reply(error=f"{self._settings.node} failed at {call.order.kind}: {error}")
        if msg.wants_reply(call.order):
            self._uplink.send(reply.model_copy(update={"id": call.id}))

    async def _obey(self, order: msg.Order) -> msg.Reply | None:  # noqa: C901 - one case an order
        if isinstance(order, msg.Interrupt | msg.Pause | msg.Recall | msg.Halt | msg.Retire):
            self._log_watch.end()
        match order:
            case msg.Welcome():
                self._adopt(order)
                await self._open_storage(order)
            case msg.OpenStore():
                return msg.Reply(store=self._open_store(order.purpose))
            case msg.Check():
                return msg.Reply(findings=await self._check(order))
            case msg.Reach():
                return msg.Reply(reached=await self._beacon.reach(order))
            case msg.ProbeLinks():
                return msg.Reply(findings=await self._probe_links(order))
            case msg.Warm():
                self._crew.warm(order)
            case msg.Assign():
                self._premises.keep_record(order.inputs)
                await self._assign(order)
            case msg.Interrupt():
                self._crew.interrupt(order)
            case msg.Pause():
                return msg.Reply(held=await self._pause(order))
            case msg.AskIfListening():
                return msg.Reply(listening=self._crew.has_listened)
            case msg.Recall():
                await self._crew.recall()
            case msg.Retire():
                await self._retire()
            case msg.Save():
                await self._save(order)
            case msg.Dismiss():
                self._crew.dismiss()
            case msg.Halt():
                await self._halt(order)
            case msg.Lodge():
                return await self._lodging.lodge(order)
            case msg.Evict():
                await self._lodging.evict(order.save_seconds)
        return None

    def _adopt(self, welcome: msg.Welcome) -> None:
        self._uplink.heartbeat_seconds = welcome.heartbeat_seconds
        self._uplink.orphan_seconds = welcome.orphan_seconds
        self._uplink.redact = Redactor(welcome.secrets.values())
        self._crew.rejoin_seconds = welcome.rejoin_seconds
        self._crew.secrets = self._examiner.secrets = welcome.secrets
        os.environ.update({name: welcome.secrets[name] for name in welcome.env_secrets})
        self._grace_seconds, self._retired = welcome.grace_seconds, False
        for notice in self._notices:  # what is sent with no link is lost
            self._uplink.send(notice)
        self._premises.run = welcome.run
        self._premises.keep_record(welcome.inputs)
        if own := self._premises.keep_code(welcome.code, self._script.code, self._spec.workdir):
            self._uplink.send(own)
        if welcome.heard is None:
            self._lookout.repeat()

    async def _open_storage(self, welcome: msg.Welcome) -> None:
        places = [self._spec.checkpoints.path, welcome.init_from, welcome.start_from]
        async with self._opening:
            if self._storage is None and (welcome.output_store or any(map(is_s3, places))):
                # In a thread, or loading boto3 would hold up the heartbeats.
                module = await asyncio.to_thread(import_module, "regrow.infra.aws.node_storage")
                scratch = Path(self._settings.scratch)
                self._storage = module.NodeStorage(self._spec, scratch, welcome, self._uplink.send)

    async def _assign(self, order: msg.Assign) -> None:
        self._examiner.end_link_probes()
        self._lookout.begin(order.plan.generation)
        self._log_watch.begin(order.plan.generation)
        self._uplink.outlet.nodes = self._bedside.nodes = order.plan.rendezvous.nodes
        self._vaults = launch.vaults_after(self._vaults, order)
        plan = order.plan.with_restore(vault_key=self._custody.key, vaults=self._vaults)
        plan = self._storage.localize(plan) if self._storage else plan
        order = order.model_copy(update={"plan": plan})
        if self._storage:
            self._start(self._storage.take_rank(order))
        await self._crew.assign(order)
        self._start(self._notice_own_loop(order))

    def _open_store(self, purpose: str) -> msg.Address:
        """A new store each time, so that no rank reads a key of an earlier generation."""
        host = self._settings.host
        if purpose not in self._stores:
            kind = purpose.partition(" ")[0]
            self._stores = {p: s for p, s in self._stores.items() if not p.startswith(kind)}
            # Only the first has the user's port, so that no rank that is astray finds a later one.
            port = self._store_port if kind == "generation" else 0
            self._store_port -= port
            self._stores[purpose] = open_store(host, port)
        return msg.Address(host=host, port=self._stores[purpose].port)

    async def _notice_own_loop(self, order: msg.Assign) -> None:
        """A script can name `resilient` and yet not use it. It then joins the store by itself."""
        purpose = f"generation {order.plan.generation}"
        in_use = False
        while self._script.looks_resilient and (store := self._stores.get(purpose)):
            if store.check([msg.ARRIVED_KEY]) or self._crew.assignment is not order:
                return
            if in_use:
                await self._crew.report_started(reports_steps=False)
                return
            in_use = store.num_keys() > 0
            await asyncio.sleep(_POLL_SECONDS)

    async def _probe_links(self, order: msg.ProbeLinks) -> msg.Findings:
        probing = asyncio.create_task(self._examiner.probe_links(order, left := asyncio.Event()))
        if order.halt:
            await self._crew.halt(msg.Halt(grace_seconds=_EXIT_SECONDS))
        else:
            await self._crew.pause(msg.Pause(final=False, flush=False))
        left.set()
        return await probing

    async def _check(self, order: msg.Check) -> msg.Findings:
        found = await self._examiner.check(order)
        async with self._opening:
            if not (self._storage and order.on_trial):
                return found
        return found.model_copy(update={"probes": [*found.probes, await self._storage.probe()]})
