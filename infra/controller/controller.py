"""The controller of one running job, through which the flow's tasks act.

- `JobRecorder`, its base class, has the state and the journal: `record`, `decide` and `wait_for`.
- `MessageHandler` talks to the agents, and notices a node that was killed or has fallen silent.
- `JobFiles` writes the job's other files.
"""

import logging
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace

from regrow.core.common.errors import BadInput
from regrow.core.health.config_warnings import config_warnings
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.recovery import node_pool, reports
from regrow.infra.controller.job_files import JobFiles
from regrow.infra.controller.message_handler import MessageHandler
from regrow.infra.controller.recorder import JobRecorder
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.metrics.sender import MetricsProcess
from regrow.infra.providers import lookup
from regrow.infra.providers.base import (
    Adoptable,
    Provider,
    ProviderError,
    RemovalReasons,
    WorkerKiller,
)
from regrow.infra.state import machine_history
from regrow.infra.state.home import replace_file
from regrow.infra.state.identity import LeaderRecord, own_release
from regrow.infra.storage import ownership
from regrow.infra.storage.factory import open_object_store
from regrow.infra.system import debug_log, processes

_SLOW_RELEASE_SECONDS = 20.0

_LOG = logging.getLogger(__name__)


class Controller(JobRecorder):
    """One running job: its state and journal, its provider, its agents and its files."""

    def __init__(
        self, opened: OpenedJob, open_provider: Callable[[RemovalReasons], Provider] | None = None
    ) -> None:
        log_level = debug_log.level_from(opened.environment)
        super().__init__(opened)
        self.retraining, self.environment = opened.retraining, opened.environment
        self.journal_offset = opened.journal_offset
        self.taken_over = opened.previous_leader is not None
        self.lent: Collection[str] = ()  # of a shared cluster's nodes, those that jobs are using
        self.closed = threading.Event()
        self._opened, self._close_once = opened, threading.Lock()
        self._files = JobFiles(self)
        processes.write_pid_file(self.folder.controller_pid, os.getpid())
        self.provider = (open_provider or self._open_provider)(self.removal_reason)
        msg.build_schemas()
        host = self.provider.controller_host
        self.agents = MessageHandler(self, opened, self._files, host, self.output_store)
        self.endpoint = self._publish_endpoint()
        secrets = [self.endpoint.token, *(self.environment[name] for name in self.spec.secrets)]
        debug_log.configure_controller(log_level, self.folder.controller_log, secrets)
        if self.taken_over:
            self._adopt_nodes()
        self.agents.start()
        self._files.start()
        self._metrics = MetricsProcess(opened, self.record) if self.spec.metrics.sinks else None
        self._renewal = ownership.LeaseRenewer(self.spec, self.record, self.state.run_epoch)
        if not self.taken_over:
            self._record_warnings()

    def _open_provider(self, removal_reasons: RemovalReasons) -> Provider:
        return lookup.open_provider(self.spec, self.folder, self.environment, removal_reasons)

    def _publish_endpoint(self) -> ControllerEndpoint:
        """Write the leader record for a successor, and return what agents need to connect."""
        epoch, term = self.state.run_epoch, self.state.term
        url, identity = self.agents.server.url, self.agents.server.identity
        if isinstance(self.provider, Adoptable):
            asked, ours = self._opened.spec_digest, own_release()
            leader = LeaderRecord(
                url=url, epoch=epoch, term=term, asked=asked, release=ours, identity=identity
            )
            replace_file(self.folder.leader_record, leader.model_dump_json())
        return ControllerEndpoint(
            url=url,
            certificate=identity.certificate,
            token=identity.token,
            epoch=epoch,
            post=str(self.folder.leader_record),
        )

    def _adopt_nodes(self) -> None:
        """Take over the previous controller's nodes, and follow up on its last event."""
        assert isinstance(self.provider, Adoptable)
        held = self.state.nodes_with("requested", "joined", "admitted", "lost", "retired")
        _LOG.debug("asking the provider to adopt %d nodes", len(held))
        self.provider.adopt({node.id: node.machine for node in held}, self.endpoint)
        if last := self._opened.last_event:
            self.decide(lambda state: reports.consequence(state, last))

    def _record_warnings(self) -> None:
        if self.spec.elastic and self.spec.elastic.scale_config:
            reason = "with elastic.scale_config, the result depends on the sizes that the job has"
            self.record(ev.Notice(reason=reason))
        for warning in [*config_warnings(self.spec), *filter(None, [self._files.curve.refusal])]:
            self.record(ev.Notice(reason=warning))

    def _on_recorded(self, event: ev.Event) -> None:
        machine_history.note(self.state, event)
        if isinstance(event, ev.NodeReleased):
            self.agents.forget(event.node)
        elif isinstance(event, ev.NodeLost):
            self.agents.disconnect(event)
            if event.kept and isinstance(self.provider, WorkerKiller):
                self.provider.end_workers(event.node)
        elif isinstance(event, ev.NodeLaunched) and event.machine:
            self.decide(lambda _: machine_history.recall(event, event.time))

    def call(self, node: str, command: msg.Command) -> Future[msg.Reply]:
        """Send a command to a node's agent, and return its future reply."""
        return self.agents.call(node, command)

    def removal_reason(self, node: str) -> node_pool.RemovalReason | None:
        """Return what was wrong with a lost node, for its provider to report."""
        return node_pool.removal_reason(known) if (known := self.state.nodes.get(node)) else None

    @property
    def output_store(self) -> str | None:
        """Where remote nodes keep `run.output_dir`."""
        assert self.state.started
        return lookup.plugin(self.spec.provider).output_store(self.spec, self.state.started.run_id)

    def close(self, *, release: bool = True) -> None:
        """Release every node and unlock the job's name. Any thread may call it, more than once.

        Without `release` the nodes keep running, for a successor to take over.
        """
        with self._close_once:
            if self.closed.is_set():
                return
            if release:
                self.record(ev.JobEnded(outcome="failed", reason="the controller was shut down"))
            if release and not (self.superseded or self.journal.superseded):
                self.folder.leader_record.unlink(missing_ok=True)
                self._release_all()
                self._fetch_output()
            finished = bool(self.state.ended and self.state.ended.outcome == "succeeded")
            self._renewal.end(release=release and not self.superseded, finished=finished)
            if self._metrics:
                self._files.flush()
                self._metrics.finish()
            with self.lock:
                self.sealed.set()
                # This stop is not journaled. It only ends the threads that work for the job.
                if not (release or self.state.closing):
                    self.state = replace(self.state, stop=ev.StopRequested(reason=""))
                self.wake()
            self.agents.server.close()
            self._files.close()
            self.journal.close()
            self._opened.lock.close()
            self.closed.set()

    def _release_all(self) -> None:
        slow = ev.Notice(reason="waiting for the provider to take back what the job holds")
        (timer := threading.Timer(_SLOW_RELEASE_SECONDS, self.record, [slow])).start()
        _LOG.debug("asking the provider to release everything")
        try:
            self.provider.close()
        except ProviderError as error:
            still = "billed" if self.spec.provider.traits.billed else "held"
            advice = f"It may still be {still}: run `regrow down`"
            self.record(ev.Notice(reason=f"not all was given back: {error}. {advice}"))
            return
        finally:
            timer.cancel()
        for node in self.state.nodes_with("requested", "joined", "admitted", "lost", "retired"):
            self.record(ev.NodeReleased(node=node.id))

    def _fetch_output(self) -> None:
        if self.output_store and self.state.members:
            store = open_object_store(self.output_store, self.spec)
            try:
                with store.as_bad_input("run.output_dir"):
                    store.download_all(self.folder.output)
            except (BadInput, OSError) as error:
                self.record(ev.Notice(reason=f"the output was not copied to this machine: {error}"))
