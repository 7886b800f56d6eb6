"""Turns what the agents send, or fail to send, into journal events. Lost nodes are noticed here.

A killed node's connection closes, which reaches `MessageHandler.on_dropped`. A node that freezes or
loses power falls silent, which `MessageHandler.on_tick` sees. Either records a `NodeLost`. That
wakes the `train` task, and `regrow.flows.train` goes on to `detect_failure`.
"""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from regrow.core.common.adapters import RUN_STEPS
from regrow.core.health import log_rules, provider_status
from regrow.core.job import events as ev
from regrow.core.job import grace_periods
from regrow.core.protocol import messages as msg
from regrow.core.recovery import generation_plan, node_pool, reports, takeover
from regrow.infra.controller.health_monitor import HealthMonitor
from regrow.infra.controller.job_files import JobFiles
from regrow.infra.controller.recorder import JobRecorder
from regrow.infra.controller.server import ControllerServer
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.state.inputs import InputsRecorder
from regrow.infra.system import debug_log

# With the default timeout, one heartbeat falls between two `Vitals`, which count as heartbeats too.
_HEARTBEATS_PER_TIMEOUT = 5


class MessageHandler:
    """The controller's side of its agents: it admits them, records their reports and commands them.

    `server` calls the `on_` methods in its own thread.
    """

    def __init__(
        self,
        job: JobRecorder,
        opened: OpenedJob,
        files: JobFiles,
        host: str,
        output_store: str | None,
    ) -> None:
        self.snapshot_addresses: dict[str, msg.SnapshotAddress] = {}
        self._job, self._opened, self._files, self._output_store = job, opened, files, output_store
        self._inputs = InputsRecorder(job.spec, job.folder)
        self._health = HealthMonitor(job.spec, self.call)
        # What each node has been sent on its current connection.
        self._sent_addresses: dict[str, list[msg.SnapshotAddress]] = {}
        # The agent processes that may not reconnect. An incarnation is one start of an agent.
        self._banned = takeover.banned_incarnations(job.state)
        self._expected = set(takeover.awaited_nodes(job.state))  # the previous controller's nodes
        self._not_started: dict[tuple[str, str], int] = {}  # the generation, by node and log rule
        self._highest_step = (
            0,
            0,
        )  # the generation and step that any rank is known to have completed
        self._unheard: Mapping[str, float] = {}
        self._last_blackout, self._in_blackout = -math.inf, False
        self.server = ControllerServer(
            self, job.state.run_epoch, job.state.term, host, opened.previous_leader
        )

    def start(self) -> None:
        """Start accepting agents."""
        self.server.start(sorted(self._expected))

    def call(self, node: str, command: msg.Command) -> Future[msg.Reply]:
        """Send a command to a node's agent. The reply wakes the threads that wait on the job."""
        reply = self.server.call("" if self._job.superseded else node, command)
        if msg.wants_reply(command):
            reply.add_done_callback(lambda _: self._job.wake())
        return reply

    def assign(self, plan: msg.GenerationPlan, members: Sequence[str]) -> list[Future[msg.Reply]]:
        """Send each member the plan, its node rank and the snapshot addresses that have changed."""
        with self._job.lock:
            addresses, replies = [self.snapshot_addresses[node] for node in members], []
            read = self._inputs.for_workers()
            changes: dict[int, str] = {}  # most nodes know the very same list
            for rank, node in enumerate(members):
                if id(known := self._sent_addresses.get(node, ())) not in changes:
                    changes[id(known)] = generation_plan.encode_new_addresses(known, addresses)
                changed = changes[id(known)]
                command = msg.Assign(
                    plan=plan, node_rank=rank, new_snapshot_addresses=changed, inputs=read
                )
                replies.append(self.call(node, command))
            self._sent_addresses |= dict.fromkeys(members, addresses)
        return replies

    def ban(self, node: str) -> None:
        """Keep a node's current agent process, which may still be running, from reconnecting."""
        with self._job.lock:
            if incarnation := self._job.state.nodes[node].incarnation:
                self._banned.add(incarnation)

    def disconnect(self, lost: ev.NodeLost) -> None:
        """Close the connection to a lost node, where the node would otherwise keep it open."""
        state, node = self._job.state, lost.node
        if lost.kept:  # it may only have stalled
            # Its workers would wake in an old generation, and could overwrite the new one's files.
            # They are killed outright, since a handler of SIGTERM may save.
            ranks = list(range(state.world_size))
            self.server.drop(node, msg.Interrupt(generation=state.generation.number, kill=ranks))
        if node in self._expected:
            self._expected.remove(node)
            self.server.drop(node)
        if lost.how in ("faulty", "isolated"):
            self.ban(node)
            self.server.drop(node)

    def forget(self, released: str) -> None:
        """Free what is kept for a released node, and for the nodes that the state has dropped."""
        self._sent_addresses.pop(released, None)
        self._health.forget(released)
        known = self._job.state.nodes
        if not (old := {*self.snapshot_addresses, *self._health.probe_addresses} - known.keys()):
            return
        for node in old:  # none of them can connect again
            self.server.drop(node)
            self.snapshot_addresses.pop(node, None)
            self._health.probe_addresses.pop(node, None)
            self._health.forget(node)
        self._banned &= {node.incarnation for node in known.values()}
        self._not_started = {key: one for key, one in self._not_started.items() if key[0] in known}

    def on_hello(self, hello: msg.Hello) -> msg.Welcome | None:
        """Admit a connecting agent and return its settings, or return None to refuse it."""
        job, node = self._job, hello.node
        with job.lock:
            if job.state.ended or node not in job.state.nodes or hello.incarnation in self._banned:
                return None
            self._health.probe_addresses |= (
                {node: hello.reachability_address} if hello.reachability_address else {}
            )
            self.snapshot_addresses |= (
                {node: hello.snapshot_address} if hello.snapshot_address else {}
            )
            last_report = takeover.last_report(job.state, hello) if node in self._expected else None
            if last_report is None:
                self.on_dropped(node, "was restarted")  # if its old connection still seems alive
                self.server.drop(node)
                job.record(takeover.joining(hello))
            self._expected.discard(node)
            self._sent_addresses.pop(node, None)
        spec, state = job.spec, job.state
        return msg.Welcome(
            heartbeat_seconds=spec.recovery.heartbeat_timeout / _HEARTBEATS_PER_TIMEOUT,
            rejoin_seconds=spec.recovery.rejoin_timeout,
            orphan_seconds=spec.recovery.orphan_timeout,
            grace_seconds=grace_periods.grace_seconds(replace(state, adapter=RUN_STEPS), spec),
            secrets={name: self._opened.environment[name] for name in spec.secrets},
            env_secrets=list(spec.env_secrets),
            start_from=state.progress.start_from,
            init_from=self._opened.retraining.init_from,
            output_store=self._output_store,
            last_report=last_report,
            code=self._inputs.code,
            inputs=self._inputs.for_workers(),
            run=f"{state.started and state.started.run_id}-{state.run_epoch}",
            log_level=debug_log.level_from(self._opened.environment),
        )

    def on_superseded(self) -> None:
        """Step down, because an agent knows of a newer controller."""
        self._job.step_down()

    def on_dropped(self, node: str, why: str) -> None:
        """Record a node as lost because its connection has closed, as it does when it is killed."""
        with self._job.lock:
            if self._is_present(node) and not self._job.state.ended:
                self._job.record(ev.NodeLost(node=node, how="link_dropped", reason=why))

    def on_tick(self, silences: Mapping[str, float], unheard: Mapping[str, float]) -> None:
        """Record silent nodes as lost, look for hung and slow ranks, and warm the spares.

        `unheard` has the seconds since each node's last message. `silences` is the same, except
        that a completed step also resets it for every node that took part.
        """
        job = self._job
        with job.lock:
            if job.state.ended:
                return
            now, self._unheard = time.time(), unheard
            self._check_for_blackout(silences, now)
            for lost in node_pool.overdue(job.state, job.spec, now, silences, self._last_blackout):
                job.record(lost)
                self.server.drop(lost.node)
            timeout = job.spec.recovery.heartbeat_timeout
            alive = {node: unheard[node] for node in unheard if silences[node] < timeout}
            for notice in self._health.connectivity_notices(job.state, alive):
                job.record(notice)
            for event in self._health.check(job.state, job.meter.step_seconds):
                job.record(event)
            for warming in node_pool.spares_to_warm(job.state):
                job.record(warming)
                nodes, procs = len(job.state.members), job.state.generation.procs_per_node
                self.call(warming.node, msg.Warm(nodes=nodes, procs_per_node=procs))

    def on_message(self, node: str, message: msg.NodeMessage) -> None:
        """Handle an agent's message. Events, such as a worker's death, go to the journal."""
        match message:
            case msg.Output():
                self._files.add_output(node, message)
            case msg.StepProgress():
                self._handle_progress(message)
            case msg.StepsSeen():
                self._handle_steps_seen(message)
            case msg.LatestProgress():
                self._handle_latest_progress(message)
            case msg.Vitals():
                self._handle_vitals(node, message)
            case msg.PreemptionNotice():
                self._handle_preemption_notice(node, message)
            case msg.LogRuleTimeout():
                self._handle_log_rule_timeout(node, message)
            case msg.InputsUsed():
                self._handle_inputs(node, message)
            case ev.Event():
                self._handle_report(node, message)

    def _is_present(self, node: str) -> bool:
        known = self._job.state.nodes.get(node)
        return known is not None and known.status in ("joined", "admitted")

    def _check_for_blackout(self, silences: Mapping[str, float], now: float) -> None:
        """Tell the user, once, of a blackout: so many nodes are silent that none is blamed."""
        timeout = self._job.spec.recovery.heartbeat_timeout
        if node_pool.is_blackout(self._job.spec, silences):
            self._last_blackout = now
        since, before = self._last_blackout, self._in_blackout
        silent = any(seconds > timeout and seconds >= now - since for seconds in silences.values())
        self._in_blackout = silent and (before or now < since + timeout)
        if self._in_blackout and not before:
            reason = "so many nodes have fallen silent at once that the controller's own network"
            self._job.record(
                ev.Notice(reason=f"{reason} is the likelier cause, and none is replaced yet")
            )

    def _handle_report(self, node: str, report: ev.Event) -> None:
        job = self._job
        with job.lock:
            if node not in job.state.nodes:
                return
            if recorded := job.decide(lambda state: reports.worth_recording(state, node, report)):
                job.decide(lambda state: reports.consequence(state, recorded))

    def _handle_vitals(self, node: str, report: msg.Vitals) -> None:
        job = self._job
        with job.lock:
            self._health.add_report(node, report)
            done = max((one.watchdog.done for one in report.ranks if one.watchdog), default=0)
            if report.generation != job.state.generation.number or not done:
                return
            self._mark_members_alive(done)
            # Rank 0 reports the steps, unless its node cannot. A rank may be one step ahead.
            first = job.state.members[0]
            cut_off = self._unheard.get(first, 0) > job.spec.recovery.heartbeat_timeout / 2
            if cut_off and job.state.running and done - 1 > job.meter.latest.step:
                self._count_step(msg.StepProgress(generation=report.generation, step=done - 1))

    def _handle_log_rule_timeout(self, node: str, report: msg.LogRuleTimeout) -> None:
        job = self._job
        with job.lock:
            self._not_started[node, report.rule] = report.generation
            reported = {self._not_started.get((one, report.rule)) for one in job.state.members}
            if reported == {report.generation}:
                failed = log_rules.never_started(job.spec.health, report.rule, report.generation)
                self._handle_report(job.state.members[0], failed)

    def _handle_inputs(self, node: str, used: msg.InputsUsed) -> None:
        for reason in self._inputs.add_uses(node, used, self._job.state):
            self._job.record(ev.Notice(reason=reason))

    def _handle_preemption_notice(self, node: str, notice: msg.PreemptionNotice) -> None:
        finding = provider_status.NodeFinding(
            node, "release", notice.detail, notice.deadline, notice.signalled
        )
        self._job.decide(
            lambda state: provider_status.event_for_finding(state, finding, time.time())
        )
        if not self._is_present(node):
            self.call(node, msg.Retire())  # it need not wait for anything

    def _handle_progress(self, progress: msg.StepProgress) -> None:
        job = self._job
        with job.lock:
            if progress.generation == job.state.generation.number:
                self._mark_members_alive(progress.step)
                self._count_step(progress)
                self._files.curve.note(progress, time.time(), job.meter.latest.samples_per_second)
            elif progress.generation == 0:  # an earlier step, whose first report may have been lost
                self._files.curve.note(progress, time.time(), None)

    def _handle_steps_seen(self, seen: msg.StepsSeen) -> None:
        with self._job.lock:
            self._job.decide(lambda state: self._files.steps.beginning(state, seen))
            if progress := self._files.steps.progress(self._job.state, seen):
                self._count_step(progress)

    def _handle_latest_progress(self, latest: msg.LatestProgress) -> None:
        with self._job.lock:
            if latest.progress.generation == self._job.state.generation.number:
                self._count_step(latest.progress, latest.age_seconds)

    def _mark_members_alive(self, step: int) -> None:
        """Count a new step as a sign of life from every member, since it needed all of them."""
        state = self._job.state
        if (reached := (state.generation.number, step)) > self._highest_step:
            self._highest_step = reached
            self.server.mark_alive(state.members)

    def _count_step(self, progress: msg.StepProgress, age_seconds: float = 0.0) -> None:
        job = self._job
        job.meter.note(progress, time.monotonic() - age_seconds)
        if job.state.phase == "resuming" and job.state.is_new_step(progress.step):
            job.record(ev.StepsFlowing(generation=progress.generation, step=progress.step))
