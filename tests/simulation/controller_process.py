"""One controller's process. It runs `flows.train.run_job`, with no Prefect, disk or socket."""

from regrow.core.job import events as ev
from regrow.core.job.fold import apply, fold
from regrow.core.protocol.messages import RetrainingOptions
from regrow.core.recovery import takeover
from regrow.flows import train
from regrow.infra.controller import controller
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.state.identity import LeaderRecord
from simulation import clock
from simulation.job_folder import Journal
from simulation.provider import Provider


class ControllerProcess(clock.Process):
    def __init__(self, world):
        super().__init__(world.clock)
        self.world, self.job, self.links = world, None, None
        self.elsewhere = world.shared_home and world.random.random() < 0.3
        self.pending_fault = None  # a fault that waits for one of the next points of risk
        self.journal = Journal(self)
        self.spawn(self._run)

    def _run(self):
        self.job = controller.Controller(self._claim(), lambda _: Provider(self))
        train.run_job(self.job, [])
        self.world.on_controller_exit(self)
        self.kill()

    def _claim(self):
        world, earlier = self.world, self.journal.earlier
        before, record_file = fold(earlier), world.folder.leader_record
        assert before == world.state, "the journal does not give the state back"
        if record_file.exists() and not before.ended:
            leader = LeaderRecord.model_validate_json(record_file.read_bytes())
            opening = takeover.taking_over(before, leader.term, self.clock.now)
        else:
            world.cloud.end_all()
            record_file.unlink()
            leader, opening = None, self._start_after(before)
        self.journal.append(opening)
        return OpenedJob(
            spec=world.spec,
            folder=world.folder,
            lock=self.journal,
            writer=self.journal,
            state=apply(before, opening),
            journal_offset=0,
            environment={},
            retraining=RetrainingOptions(),
            spec_digest="",
            previous_leader=leader,
            last_event=earlier[-1] if earlier else None,
        )

    def _start_after(self, before):
        spec = self.world.spec
        same = {"name": spec.name, "command": spec.command, "nodes": spec.nodes}
        blank = dict.fromkeys(["run_id", "workdir", "checkpoints", "reason"], "")
        return ev.JobStarted(
            time=self.clock.now, epoch=before.run_epoch + 1, spares=spec.spares, **same, **blank
        )

    def fault_point(self, point, before_dying=None):
        if self.pending_fault and self.world.random.random() < (
            0.7 if "request" in point else 0.25
        ):
            pending_fault, self.pending_fault = self.pending_fault, None
            pending_fault(self, point, before_dying)

    def kill(self):
        if self.links:
            self.links.close()
        super().kill()
