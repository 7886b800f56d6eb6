"""A node's agent, as `infra/agent/` behaves: its connection, a real report log and one worker."""

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.report_log import ReportLog
from simulation.network import Connection
from simulation.workers import Worker

LATENCY = 0.05
_STORE = msg.Address(host="", port=1)


class Agent:
    def __init__(self, world, node, endpoint, *, healthy):
        self.world, self.node, self.endpoint, self.healthy = world, node, endpoint, healthy
        self.alive, self.frozen, self.latency = True, False, LATENCY
        self.boots_at = world.clock.now + world.random.random() * world.boot_seconds
        self.connection, self.connected = None, False
        self.worker = self.assignment = None
        self.defect = None  # a silent fault
        self.obeyed = 0  # the highest term
        self._url, self._term, self._incarnation = endpoint.url, 0, str(next(world.numbers))
        self._report_log, self._notices, self._overdue = ReportLog(node), [], []

    def soon(self, seconds, work, *args):
        self.world.clock.within(seconds, self._when_awake, work, *args)

    def _when_awake(self, work, *args):
        if self.frozen:
            self._overdue.append((work, *args))
        elif self.alive:
            work(*args)

    def thaw(self):
        self.frozen, overdue, self._overdue = False, self._overdue, []
        for work in overdue:
            self._when_awake(*work)

    def die(self):
        self.alive = self.connected = False
        if self.worker:
            self.worker.end()
        if self.connection and not self.frozen:
            self.connection.close()

    def beats_on(self, connection):
        return self.alive and not self.frozen and connection is self.connection

    def tick(self):
        if not self.connection and self.world.clock.now >= self.boots_at:
            self.soon(0.5, self._connect)
        if (
            (leader := self.world.leader_record)
            and leader.term > self._term
            and self.world.shared_home
        ):
            self.soon(1, self._follow, leader)

    def _follow(self, leader):
        if leader.term > self._term:
            moved, self._url, self._term = leader.url != self._url, leader.url, leader.term
            if self.connection and (moved or self.connected):
                self.connection.close()

    def _connect(self):
        if self.connection or not (links := self.world.listening.get(self._url)):
            return
        self.connection = Connection(self, links)
        links.connections.append(self.connection)
        hello = msg.Hello(
            node=self.node,
            host="",
            pid=1,
            run_epoch=self.endpoint.epoch,
            term=self._term,
            incarnation=self._incarnation,
            reports=self._report_log.count,
            reachability_address=_STORE,
            snapshot_address=msg.SnapshotAddress(node=self.node, host="", port=1),
        )
        self.connection.send(links, hello)

    def send(self, message):
        message = self._report_log.add(message, self.world.clock.now)
        if self.connected:
            self.connection.send(self.connection.links, message)
            if (
                isinstance(message, ev.Event)
                and self.world.random.random() < self.world.repeat_chance
            ):
                self.world.fired["repeated report"] += 1
                self.soon(1, self.connection.send, self.connection.links, message)

    def send_preemption_notice(self, deadline):
        self._notices.append(msg.PreemptionNotice(detail="is being taken away", deadline=deadline))
        self.send(self._notices[-1])

    def receive(self, connection, call):
        self._when_awake(self._receive, connection, call)

    def _receive(self, connection, call):
        if connection is not self.connection:
            return
        if call is None or (call.run_epoch, call.term) < (self.endpoint.epoch, self._term):
            self.world.fired["fenced command"] += call is not None
            connection.close()
            self.connection, self.connected = None, False
            return
        self.connected, self._term = True, call.term
        self.world.invariants.on_command(self, call)

        def reply(**facts):
            if self.alive:
                self.send(msg.Reply(id=call.id, **facts))

        getattr(self, f"_{call.command.kind}")(call.command, reply)

    def _welcome(self, command, reply):
        if command.last_report is not None:
            for missed in self._report_log.since(command.last_report, self.world.clock.now):
                self.world.fired["replayed report"] += isinstance(missed, ev.Event)
                self.connection.send(self.connection.links, missed)
        for notice in self._notices:
            self.send(notice)
        reply()

    def _sync_reports(self, _, reply):
        reply()

    def _probe_peers(self, command, reply):
        def is_reachable(agent):
            return agent and not agent.frozen and agent.defect != "partition"

        machines = self.world.cloud.machines
        peers = [peer for peer in command.peers if is_reachable(machines.get(peer))]
        self.soon(command.seconds, lambda: reply(reached=peers if is_reachable(self) else []))

    def _open_store(self, _, reply):
        reply(store=_STORE)

    def _check(self, _, reply):
        probes = [ev.Probe(name="compute", passed=self.healthy, detail="")]
        self.soon(
            0.5, lambda: reply(probe_results=msg.ProbeResults(probes=probes, platform="simulated"))
        )

    def _warm(self, _, reply):
        self.worker = self.worker or Worker(self, ahead=True)
        reply()

    def _assign(self, command, reply):
        if self.generation < command.plan.generation:
            self.assignment = command
            self.world.invariants.on_rank(self, command)
            if self.worker and not (self.worker.takes_commands or self.worker.on_standby):
                self.worker.end()
            self._place()
        else:
            self.world.fired["repeated command"] += 1
        reply()

    def _place(self):
        self.worker = self.worker or Worker(self, ahead=False)
        self.worker.submit(self.assignment)
        started = {"node": "", "pids": [self.worker.pid], "reports_steps": True}
        self.send(ev.WorkersStarted(generation=self.generation, **started))

    @property
    def generation(self):
        return self.assignment.plan.generation if self.assignment else 0

    def _interrupt(self, command, reply):
        if self.worker and self.worker.group and self.worker.rank in command.kill:
            self.worker.end()
        elif self.worker:
            self.worker.interrupt(command.generation)
        reply()

    def _pause(self, command, reply):
        def tell_held():
            one = self.worker
            holds = one and one.takes_commands and None not in (one.rank, one.held)
            reply(held={one.rank: one.held} if holds else {})

        if self.worker and not self.worker.dismissed:
            self.worker.submit(command, tell_held)
        else:
            tell_held()

    def _save(self, command, reply):
        if self.worker and self.worker.takes_commands and self.worker.rank == command.rank:
            self.worker.submit(command, reply)
        else:
            reply()

    def _dismiss(self, command, reply):
        if self.worker and self.worker.takes_commands:
            self.worker.submit(command)
            self.worker.dismissed = True
        reply()

    def _halt(self, _, reply):
        if self.worker:
            self.worker.end()
        self.soon(0.1, reply)

    _retire = _halt

    def kill_worker(self):
        worker = self.worker
        worker.end()
        if worker.on_standby or worker.rank is None:
            self.send(ev.WarmingFailed(node="", error="was killed", try_again=True))
            if worker.rank is not None:
                self._place()
        elif worker.loaded and worker.joined is not self.assignment:
            self.send(ev.Notice(reason="it was killed before it rejoined"))
            self._place()
        else:
            killed = {"rank": worker.rank, "how": "signal", "error": "was killed"}
            self.send(ev.WorkerFailed(generation=self.generation, **killed))
            if worker.takes_commands:
                self.worker = Worker(self, ahead=True)
