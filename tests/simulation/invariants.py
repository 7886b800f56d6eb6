"""The invariants, which check the journal and the controllers against the simulated truth."""

from regrow.core.job import events as ev
from regrow.core.recovery import takeover


class Invariants:
    def __init__(self, world):
        self._world = world
        self._ranks, self._reports = {}, set()
        self._stopped_unsaved = False

    def _tracked_machines(self):
        """No provider is fenced, so a request that a frozen controller had begun goes through."""
        cloud = self._world.cloud
        return [node for node in cloud.machines if node not in cloud.orphans]

    def on_tick(self):
        world = self._world
        for node in self._tracked_machines():
            known = world.state.nodes.get(node)
            assert known, f"leaked node: {node} runs, and is not in the journal"
            assert known.status != "released", f"leaked node: {node} runs, but counts as released"
        for process in world.controllers:
            if (
                process.alive
                and process.job
                and (event := process.journal.refused)
                and not process.frozen
            ):
                ended = process.job.state.ended
                superseded = ended and ended.reason == takeover.SUPERSEDED
                assert superseded, f"two controllers: one goes on after {event.kind} was refused"

    def on_event(self, before, event, after):
        if isinstance(event, ev.Reported) and event.origin and event.kind != "node_joined":
            report = before.nodes[event.origin[0]].incarnation, event.origin
            assert report not in self._reports, f"a report is recorded twice: {event!r}"
            self._reports.add(report)
        if before.progress.checkpoint:
            step = after.progress.checkpoint.step if after.progress.checkpoint else 0
            goes_back = isinstance(event, ev.CheckpointSaved | ev.StateRestored)
            is_rollback = goes_back and event.step in self._world.rollbacks
            assert step >= before.progress.checkpoint.step or is_rollback, (
                f"lost progress: the checkpoint is now {step}"
            )
        if isinstance(event, ev.NodesPlaced):
            assert len(set(event.members)) == len(event.members), "a node is placed twice"
            self._keep_the_state(before, event.members)
        elif isinstance(event, ev.NodeRetired) and event.node in before.members:
            self._keep_the_state(before, set(before.live_members()) - {event.node})
        elif isinstance(event, ev.StopRequested):  # it does not wait for a run to get going
            self._stopped_unsaved |= not before.progress.has_state
        elif isinstance(event, ev.Diagnosed):
            assert self._world.harmed, f"an incident with no fault of a node: {event.reason}"

    def _keep_the_state(self, state, staying):
        """A node whose worker has died counts as a holder until the controller has been told."""
        world = self._world
        agents = {node: world.cloud.machines.get(node) for node in state.live_members()}
        holders = {
            node
            for node, agent in agents.items()
            if agent and agent.worker and (agent.worker.held or 0) > world.committed
        }
        sound = holders - world.harmed
        kept = (holders | (state.progress.holders & world.harmed)).intersection(staying)
        assert kept or not sound, f"lost progress: only {sorted(sound)} had it, and none stays"

    def on_command(self, agent, call):
        assert call.term >= agent.obeyed, f"two controllers: {agent.node} obeys an earlier one"
        agent.obeyed = call.term

    def on_rank(self, agent, command):
        slot = command.plan.generation, command.node_rank
        holder = self._ranks.setdefault(slot, agent.node)
        assert holder == agent.node, f"rank held twice: {slot} by {holder} and {agent.node}"
        members = self._world.placements.get(command.plan.generation, ())
        is_recorded = members[command.node_rank :][:1] == (agent.node,)
        assert is_recorded, f"rank held twice: the journal does not give {slot} to {agent.node}"

    def on_restore(self, plan, step, tier):
        world = self._world
        if plan.generation < world.fence:
            return
        assert tier != "new" or not world.reached, "lost progress: it starts over"
        assert step >= world.committed, f"lost progress: step {step} of {world.committed} committed"
        excused = world.harmed or self._stopped_unsaved
        assert step == world.reached or excused, "lost progress: with no fault of a node"

    def on_exit(self):
        """Of a controller that has ended the run."""
        world = self._world
        told = any("not all was given back" in getattr(one, "reason", "") for one in world.events)
        assert told or not self._tracked_machines(), (
            f"leaked node: {self._tracked_machines()} run on"
        )

    def on_end(self, ended):
        world = self._world
        if ended.outcome == "succeeded":
            assert world.committed == world.total, "lost progress: the last step is not stored"
        elif world.makes_steps:
            excused = "could not join" in ended.reason or ended.reason.startswith("asked to")
            assert excused, f"the job has {ended.outcome}: {ended.reason}"
