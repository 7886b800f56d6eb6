"""Workers, as `training/` behaves. Training is a number here, which a whole group counts up."""

from collections import deque

from regrow.core.checkpoint import peer_transfer
from regrow.core.health import numerics
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg

VICTIM = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"


class Worker:
    def __init__(self, agent, *, ahead):
        self.agent, self._world, self._ahead = agent, agent.world, ahead
        self.pid = next(agent.world.numbers)
        self.alive, self.loaded, self.dismissed = True, False, False
        self.rank = self.held = self.joined = self.group = None
        self.stopping, self.returned, self.ended_generation = False, False, 0
        self._commands, self._busy = deque(), True
        agent.soon(self._world.load_seconds, self._on_loaded)

    @property
    def takes_commands(self):
        return self.loaded and not self.dismissed

    @property
    def on_standby(self):
        return self._ahead and not self.loaded

    def _on_loaded(self):
        if self.alive:
            self.loaded = True
            seconds = self._world.load_seconds
            self.agent.send(ev.ScriptLoaded(node="", pids=[self.pid], seconds=seconds))
            self._idle()

    def submit(self, command, then=None):
        if isinstance(command, msg.Assign):
            self.rank, self.stopping = command.node_rank, False
            self.interrupt(command.plan.generation - 1)
        self.stopping |= isinstance(command, msg.Pause)
        self._commands.append((command, then))
        if not self._busy:
            self._next()

    def interrupt(self, generation):
        self.ended_generation = max(self.ended_generation, generation)
        if self.group and self.group.number <= generation:
            self.leave()

    def leave(self):
        group, self.group = self.group, None
        group.break_up()
        self.agent.soon(0.2, self._idle)

    def end(self):
        self.alive, self.agent.worker = False, None
        if self.group:
            self.leave()
        for _, then in self._commands:
            if then:
                self.agent.soon(0, then)

    def _idle(self):
        """The command at the head of the queue has been carried out, if one was begun."""
        if self.alive:
            if self._busy is not True and (then := self._commands.popleft()[1]):
                then()
            self._busy = False
            self._next()

    def _next(self):
        if not self._commands:
            return
        self._busy = command = self._commands[0][0]
        if isinstance(command, msg.Assign):
            self._join(command)
        elif isinstance(command, msg.Save):
            self.agent.soon(0.5, self._save)
        elif isinstance(command, msg.Dismiss) and self.returned:
            self.agent.soon(0.3, self._finish)
        else:
            self._idle()

    def _join(self, command):
        self.joined, self.returned, groups = command, False, self._world.groups
        if (number := command.plan.generation) > self.ended_generation:
            self.group = groups[number] = groups.get(number) or Group(self._world, command.plan)
            self.group.add(self)
        else:
            self._idle()

    def _save(self):
        if self.alive and self.held:
            self.commit(self.held)
        self._idle()

    def commit(self, step):
        """Storage refuses a generation once a later one has begun to work."""
        world = self._world
        if self.joined.plan.generation >= world.fence and step > world.committed:
            world.committed = step
            self.agent.send(ev.CheckpointSaved(step=step, path="", seconds=0.1))

    def _finish(self):
        if self.alive:
            self.end()
            self.agent.send(ev.WorkerFinished(generation=self.agent.generation, rank=self.rank))


class Group:
    """The workers of one generation. It is broken as soon as one of them has left."""

    def __init__(self, world, plan):
        self._world, self._plan, self.number = world, plan, plan.generation
        self.workers, self.step, self.broken = {}, None, False
        self.stepped_at = world.clock.now

    def add(self, worker):
        self.workers[worker.joined.node_rank] = worker
        if len(self.workers) == self._plan.rendezvous.nodes:
            self._world.clock.within(0.3, self._work)

    def break_up(self):
        self.broken = True

    def _work(self):
        world = self._world
        inside = [one for one in self.workers.values() if one.group is self]
        if self.broken:
            for worker in inside:
                worker.agent.soon(0.1, self._fail, worker)
            return
        if not any(worker.agent.frozen for worker in inside):
            self._restore() if self.step is None else self._take_step()
        if not self.broken:
            world.clock.within(world.step_seconds if self.step else 0.3, self._work)

    def _fail(self, worker):
        if worker.group is self:
            worker.leave()
            victim = {"rank": worker.joined.node_rank, "how": "error", "error": VICTIM}
            worker.agent.send(ev.WorkerFailed(generation=self.number, **victim))

    def _restore(self):
        world, plan = self._world, self._plan
        held = [self.workers[rank].held for rank in range(plan.rendezvous.nodes)]
        holders = peer_transfer.holders(held)
        self.step = held[holders[0]] if holders else world.committed
        tier = "in-process" if holders else "storage" if self.step else "new"
        world.fence = max(world.fence, self.number)
        world.invariants.on_restore(plan, self.step, tier)
        world.verified = min(world.verified, self.step)
        if world.corrupted_from and self.step < world.corrupted_from:
            world.corrupted_from = None
        facts = {"step": self.step, "rung": tier, "batch": world.batch, "sharded": world.sharded}
        self.workers[0].agent.send(ev.StateRestored(generation=self.number, reason=tier, **facts))
        self._after_step(stopping=False)

    def _take_step(self):
        world, first = self._world, self.workers[0]
        defects = [self.workers[rank].agent.defect for rank in range(len(self.workers))]
        is_stuck = not world.makes_steps or "hang" in defects or "partition" in defects
        if is_stuck or self._has_wrong_numbers(defects):
            return
        self.step, self.stepped_at = self.step + 1, world.clock.now
        world.reached = max(world.reached, self.step)
        if self.step in (1, world.total) or self.step % world.checkpoint_every == 0:
            first.commit(self.step)
        first.agent.send(msg.StepProgress(generation=self.number, step=self.step))
        self._after_step(stopping=any(one.stopping for one in self.workers.values()))

    def _has_wrong_numbers(self, defects):
        """NaN shows at once, and corruption only in an audit. Rank 0 reports either."""
        world = self._world
        if "nonfinite" in defects:
            facts = {"how": "nonfinite", "ranks": [defects.index("nonfinite")]}
        elif not self._is_audited():
            if "corruption" in defects:
                world.corrupted_from = world.corrupted_from or self.step + 1
            return False
        elif "corruption" in defects:
            found = numerics.find_disagreement([{str(one)} for one in defects])
            facts = {"how": "corruption", "ranks": found.ranks, "steady": found.steady}
            self._go_back_to_the_verified_step()
        else:
            world.verified = max(self.step, 1)
            return False
        for worker in self.workers.values():
            worker.held = worker.held if "nonfinite" in defects else None
            worker.leave()
        where = {"generation": self.number, "rank": 0, "step": self.step + 1}
        self.workers[0].agent.send(ev.WorkerFailed(**where, **facts, error="wrong numbers"))
        return True

    def _is_audited(self):
        step, dispute = self.step + 1, self._plan.checks.dispute
        is_due = step % self._world.audit_every == 0 or step in (1, self._world.total)
        return is_due or (dispute and dispute.step == step)

    def _go_back_to_the_verified_step(self):
        """Rank 0 saves that step, and sets the later checkpoints aside."""
        world = self._world
        if self.number >= world.fence and world.verified:
            world.committed = 0
            world.rollbacks.add(world.verified)
            self.workers[0].commit(world.verified)

    def _after_step(self, *, stopping):
        done = self.step >= self._world.total
        for rank, worker in self.workers.items():
            worker.held, worker.returned = self.step, done
            if done:
                worker.agent.send(ev.WorkerReturned(generation=self.number, rank=rank))
            if done or stopping:
                worker.leave()
