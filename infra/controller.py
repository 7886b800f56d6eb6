"""One running job: its state, its journal and its links. The tasks act through it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from regrow.core import events as ev
from regrow.core import (
    launch,
    leaving,
    log_rules,
    pool,
    recovery,
    reports,
    succession,
    survey,
)
from regrow.core import messages as msg
from regrow.core.adapters import RUN_STEPS
from regrow.core.cautions import cautions
from regrow.core.errors import BadInput
from regrow.core.fold import apply
from regrow.core.kubernetes_volumes import submitted_output
from regrow.core.state import JobState
from regrow.infra import curve, history, live, logs, ownership, processes
from regrow.infra.agent.settings import Dial
from regrow.infra.claim import Claim
from regrow.infra.coordinator import Coordinator
from regrow.infra.home import replace_file
from regrow.infra.identity import Post, own_release
from regrow.infra.inputs import RunInputs
from regrow.infra.live import Meter
from regrow.infra.metrics.sender import Sender
from regrow.infra.providers import lookup
from regrow.infra.providers.base import Fencer, Grievances, Heir, Provider, ProviderError
from regrow.infra.shelf import open_shelf
from regrow.infra.step_history import StepHistory
from regrow.infra.vigil import Vigil

# By default, one then falls between two reports of vitals, which count as heartbeats too.
_HEARTBEATS_PER_TIMEOUT = 5
# Decisions that depend on the time are looked at again this often.
_POLL_SECONDS = 0.05
# The share of a core that one waiting thread may take, with no news and with much.
_IDLE_SHARE, _BUSY_SHARE = 0.005, 0.1
_CHEAP_SECONDS = 0.0003
_FILES_SECONDS = 0.1
_SLOW_RELEASE_SECONDS = 20.0


class Controller:
    def __init__(
        self, claim: Claim, open_provider: Callable[[Grievances], Provider] | None = None
    ) -> None:
        self.spec, self.folder, self.state = claim.spec, claim.folder, claim.state
        self.retraining = claim.retraining
        self.journal_offset = claim.journal_offset
        self.meter = Meter(live.read(self.folder) if claim.post else None)
        self.vaults: dict[str, msg.Vault] = {}
        self.closed = threading.Event()
        self.environment = claim.environment
        self.taken_over = claim.post is not None
        self.lent: Collection[str] = ()  # of a pool's nodes, those that other jobs work on
        self._claim = claim
        self._inputs = RunInputs(self.spec, self.folder)
        self._changed = threading.Condition()
        self._told: dict[str, list[msg.Vault]] = {}  # what each node has heard of, on its link
        self._deposed = False
        self._blackout, self._holding = -math.inf, False
        self._highest = (0, 0)  # the generation and step that any rank is known to have completed
        self._unheard: Mapping[str, float] = {}
        self._steps = StepHistory(self.folder)
        self._vigil = Vigil(self.spec, self.call)
        self._barred = succession.barred_lives(self.state)
        self._unstarted: dict[tuple[str, str], int] = {}
        self._curve = curve.Writer(
            self.folder.curve, self.state, whole=bool(self.spec.metrics.trackers)
        )
        self._log = logs.Writer(self.folder.log)
        processes.remember(self.folder.controller_pid, os.getpid())
        self.provider = (open_provider or self._open_provider)(self.grievance)
        msg.build_schemas()
        self._closing = threading.Event()
        self.dial = self._listen(claim.post)
        self._awaited = set(succession.awaited(self.state))
        if claim.post:
            assert isinstance(self.provider, Heir)
            held = self.state.having("requested", "joined", "admitted", "lost", "retired")
            self.provider.adopt({node.id: node.machine for node in held}, self.dial)
        if claim.post and (last := claim.last_event):
            self.decide(lambda state: reports.consequence(state, last))
        self._links.start(sorted(self._awaited))
        self._close_once = threading.Lock()
        self._writing, self._written = threading.Lock(), self.meter.latest
        self._files = threading.Thread(target=self._tend_files, daemon=True)
        self._files.start()
        self._sender = Sender(claim, self.record) if self.spec.metrics.sinks else None
        self._renewal = ownership.Renewal(self.spec, self.record, self.state.epoch)
        if not claim.post:
            self._caution()

    def _caution(self) -> None:
        if self.spec.elastic and self.spec.elastic.scale_config:
            reason = "with elastic.scale_config, the result depends on the sizes that the job has"
            self.record(ev.Notice(reason=reason))
        for caution in [*cautions(self.spec), *filter(None, [self._curve.refusal])]:
            self.record(ev.Notice(reason=caution))

    def _open_provider(self, grievances: Grievances) -> Provider:
        return lookup.open_provider(self.spec, self.folder, self.environment, grievances)

    def _listen(self, earlier: Post | None) -> Dial:
        epoch, term = self.state.epoch, self.state.term
        self._links = Coordinator(self, epoch, term, self.provider.controller_host, earlier)
        url, identity = self._links.url, self._links.identity
        if isinstance(self.provider, Heir):
            asked, ours = self._claim.asked, own_release()
            post = Post(
                url=url, epoch=epoch, term=term, asked=asked, release=ours, identity=identity
            )
            replace_file(self.folder.post, post.model_dump_json())
        return Dial(
            url=url,
            certificate=identity.certificate,
            token=identity.token,
            epoch=epoch,
            post=str(self.folder.post),
        )

    def record(self, event: ev.Event) -> None:
        with self._changed:
            if self._closing.is_set() or (self.state.ended and isinstance(event, ev.JobEnded)):
                return
            stamp: dict[str, object] = {"time": time.time()}
            if isinstance(event, ev.Tallied):
                stamp["tally"] = self.meter.latest.tally
            if isinstance(event, ev.GenerationEnded):
                stamp["step"] = max(self.state.progress.step, self.meter.latest.step)
            elif isinstance(event, ev.JobEnded):
                stamp["step"] = recovery.last_step(self.state, self.meter.latest.step)
            event = event.model_copy(update=stamp)
            self._claim.writer.append(event)
            if self._claim.writer.superseded:
                self.on_superseded()
                return
            self.state = apply(self.state, event)
            self._changed.notify_all()
            self._follow_up(event)

    def _follow_up(self, event: ev.Event) -> None:
        history.note(self.state, event)
        if isinstance(event, ev.NodeReleased):
            self._told.pop(event.node, None)
            self._vigil.forget(event.node)
            self._forget_old_nodes()
        if isinstance(event, ev.NodeLost) and event.kept:
            self._fence(event.node)
        if isinstance(event, ev.NodeLost) and event.node in self._awaited:
            self._awaited.remove(event.node)
            self._links.drop(event.node)
        if isinstance(event, ev.NodeLost) and event.how in ("faulty", "isolated"):
            self.bar(event.node)
            self._links.drop(event.node)
        elif isinstance(event, ev.NodeLaunched) and event.machine:
            self.decide(lambda _: history.recall(event, event.time))

    def _forget_old_nodes(self) -> None:
        """Those that the state no longer has. None of them can dial in again."""
        known = self.state.nodes
        if not (old := (self.vaults.keys() | self._vigil.beacons.keys()) - known.keys()):
            return
        for node in old:
            self._links.drop(node)
            self.vaults.pop(node, None)
            self._vigil.beacons.pop(node, None)
            self._vigil.forget(node)
        self._barred &= {node.life for node in known.values()}
        self._unstarted = {key: one for key, one in self._unstarted.items() if key[0] in known}

    def _is_present(self, node: str) -> bool:
        known = self.state.nodes.get(node)
        return known is not None and known.status in ("joined", "admitted")

    def _fence(self, node: str) -> None:
        """Its workers would wake in an old generation, and could write over the new one's files."""
        number, ranks = self.state.generation.number, list(range(self.state.world_size))
        self._links.drop(node, msg.Interrupt(generation=number, kill=ranks))  # SIGTERM may save
        if isinstance(self.provider, Fencer):
            self.provider.end_workers(node)

    def decide(self, rule: Callable[[JobState], ev.Event | None]) -> ev.Event | None:
        """Record what `rule` makes of the state, before anything else can change it."""
        with self._changed:
            if event := rule(self.state):
                self.record(event)
            return None if self._closing.is_set() else event  # or a loop over it would never end

    def wait_for(self, condition: Callable[[JobState], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with self._changed:
                began = time.thread_time()
                if condition(self.state) or self._closing.is_set() or time.monotonic() > deadline:
                    return
                cost = time.thread_time() - began
                self._changed.wait(max(_POLL_SECONDS, cost / _IDLE_SHARE))
            # A thousand replies may each wake it, and a look at a thousand nodes takes a while.
            if cost > _CHEAP_SECONDS:
                time.sleep(cost / _BUSY_SHARE)

    def grievance(self, node: str) -> pool.Grievance | None:
        return pool.grievance(known) if (known := self.state.nodes.get(node)) else None

    def bar(self, node: str) -> None:
        """Its agent may still be running, and must not come back as the node."""
        with self._changed:
            if life := self.state.nodes[node].life:
                self._barred.add(life)

    def call(self, node: str, order: msg.Order) -> Future[msg.Reply]:
        reply = self._links.call("" if self._deposed else node, order)
        if msg.wants_reply(order):
            reply.add_done_callback(lambda _: self._wake())
        return reply

    def assign(self, plan: msg.GenerationPlan, members: Sequence[str]) -> list[Future[msg.Reply]]:
        with self._changed:
            vaults, replies = [self.vaults[node] for node in members], []
            read = self._inputs.for_workers()
            news: dict[int, str] = {}  # most nodes know the very same list
            for rank, node in enumerate(members):
                if id(known := self._told.get(node, ())) not in news:
                    news[id(known)] = launch.new_vaults(known, vaults)
                order = msg.Assign(plan=plan, node_rank=rank, vaults=news[id(known)], inputs=read)
                replies.append(self.call(node, order))
            self._told |= dict.fromkeys(members, vaults)
        return replies

    def close(self, *, release: bool = True) -> None:
        """Ends every node and frees the job's name. Any thread may call it, more than once.

        Without `release` the nodes go on, for a successor to take over.
        """
        with self._close_once:
            if self.closed.is_set():
                return
            if release:
                self.record(ev.JobEnded(outcome="failed", reason="the controller was shut down"))
            if release and not (self._deposed or self._claim.writer.superseded):
                self.folder.post.unlink(missing_ok=True)
                self._release_all()
                self._fetch_output()
            finished = bool(self.state.ended and self.state.ended.outcome == "succeeded")
            self._renewal.end(release=release and not self._deposed, finished=finished)
            if self._sender:
                self._write_files()
                self._sender.finish()
            with self._changed:
                self._closing.set()
                # Not in the journal, but whatever works for the job must end.
                if not (release or self.state.closing):
                    self.state = replace(self.state, stop=ev.StopRequested(reason=""))
            self._links.close()
            self._files.join()
            self._log.flush()
            if not self._deposed:
                self._steps.save()
            self._claim.writer.close()
            self._claim.lock.close()
            self.closed.set()

    def _release_all(self) -> None:
        slow = ev.Notice(reason="waiting for the provider to take back what the job holds")
        (timer := threading.Timer(_SLOW_RELEASE_SECONDS, self.record, [slow])).start()
        try:
            self.provider.close()
        except ProviderError as error:
            advice = f"It may still be {'billed' if self.spec.aws else 'held'}: run `regrow down`"
            self.record(ev.Notice(reason=f"not all was given back: {error}. {advice}"))
            return
        finally:
            timer.cancel()
        for node in self.state.having("requested", "joined", "admitted", "lost", "retired"):
            self.record(ev.NodeReleased(node=node.id))

    @property
    def output_store(self) -> str | None:
        """Where remote nodes keep `run.output_dir`."""
        assert self.state.started
        aws, run = self.spec.aws, self.state.started.run_id
        if not aws:
            return submitted_output(self.spec, run)
        return f"s3://{aws.bucket}/regrow/outputs/{self.spec.name}/{run}"

    def _fetch_output(self) -> None:
        if self.output_store and self.state.members:
            shelf = open_shelf(self.output_store, self.spec)
            try:
                with shelf.as_bad_input("run.output_dir"):
                    shelf.download_all(self.folder.output)
            except (BadInput, OSError) as error:
                self.record(ev.Notice(reason=f"the output was not copied to this machine: {error}"))

    def on_hello(self, hello: msg.Hello) -> msg.Welcome | None:
        with self._changed:
            if self.state.ended or hello.node not in self.state.nodes or hello.life in self._barred:
                return None
            self._vigil.beacons |= {hello.node: hello.beacon} if hello.beacon else {}
            self.vaults |= {hello.node: hello.vault} if hello.vault else {}
            heard = succession.heard(self.state, hello) if hello.node in self._awaited else None
            if heard is None:
                self.on_dropped(hello.node, "was restarted")  # if its old link still seems alive
                self._links.drop(hello.node)
                self.record(succession.joining(hello))
            self._awaited.discard(hello.node)
            self._told.pop(hello.node, None)
        limits = self.spec.recovery
        return msg.Welcome(
            heartbeat_seconds=limits.heartbeat_timeout / _HEARTBEATS_PER_TIMEOUT,
            rejoin_seconds=limits.rejoin_timeout,
            orphan_seconds=limits.orphan_timeout,
            grace_seconds=leaving.grace_seconds(replace(self.state, adapter=RUN_STEPS), self.spec),
            secrets={name: self._claim.environment[name] for name in self.spec.secrets},
            env_secrets=list(self.spec.env_secrets),
            start_from=self.state.progress.start_from,
            init_from=self.retraining.init_from,
            output_store=self.output_store,
            heard=heard,
            code=self._inputs.code,
            inputs=self._inputs.for_workers(),
            run=f"{self.state.started and self.state.started.run_id}-{self.state.epoch}",
        )

    def on_superseded(self) -> None:
        """From here on it records nothing, orders nothing and releases nothing."""
        with self._changed:
            self._deposed = True
            self._closing.set()
            ended = ev.JobEnded(outcome="failed", reason=succession.DEPOSED, time=time.time())
            self.state = apply(self.state, ended)
            self._changed.notify_all()

    def on_dropped(self, node: str, why: str) -> None:
        with self._changed:
            if self._is_present(node) and not self.state.ended:
                self.record(ev.NodeLost(node=node, how="link_dropped", reason=why))

    def on_message(self, node: str, message: msg.NodeMessage) -> None:
        if isinstance(message, msg.Output):
            self._write_output(node, message)
        elif isinstance(message, msg.Progress):
            self._note_progress(message)
        elif isinstance(message, msg.StepsSeen):
            self._note_steps_seen(message)
        elif isinstance(message, msg.Recap):
            self._note_recap(message)
        elif isinstance(message, msg.Vitals):
            self._note_vitals(node, message)
        elif isinstance(message, msg.Leaving):
            self._note_leaving(node, message)
        elif isinstance(message, msg.NoFirstLine):
            self._note_no_first_line(node, message)
        elif isinstance(message, msg.InputsUsed):
            self._note_inputs(node, message)
        elif isinstance(message, ev.Event):
            self._note_report(node, message)

    def on_tick(self, silences: Mapping[str, float], unheard: Mapping[str, float]) -> None:
        with self._changed:
            if self.state.ended:
                return
            now, self._unheard = time.time(), unheard
            self._note_blackout(silences, now)
            for lost in pool.overdue(self.state, self.spec, now, silences, self._blackout):
                self.record(lost)
                self._links.drop(lost.node)
            vouched = {
                n: unheard[n] for n in unheard if silences[n] < self.spec.recovery.heartbeat_timeout
            }
            for notice in self._vigil.out_of_touch(self.state, vouched):
                self.record(notice)
            for event in self._vigil.look(self.state, self.meter.step_seconds):
                self.record(event)
            for warming in pool.spares_to_warm(self.state):
                self.record(warming)
                nodes, procs = len(self.state.members), self.state.generation.procs_per_node
                self.call(warming.node, msg.Warm(nodes=nodes, procs_per_node=procs))

    def _note_blackout(self, silences: Mapping[str, float], now: float) -> None:
        timeout = self.spec.recovery.heartbeat_timeout
        if pool.is_blackout(self.spec, silences):
            self._blackout = now
        silent = sum(
            seconds > timeout and seconds >= now - self._blackout for seconds in silences.values()
        )
        holding, self._holding = (
            self._holding,
            silent > 0 and (self._holding or now < self._blackout + timeout),
        )
        if self._holding and not holding:
            reason = "so many nodes have fallen silent at once that the controller's own network"
            self.record(
                ev.Notice(reason=f"{reason} is the likelier cause, and none is replaced yet")
            )

    def _note_inputs(self, node: str, used: msg.InputsUsed) -> None:
        for reason in self._inputs.hear(node, used, self.state):
            self.record(ev.Notice(reason=reason))

    def _note_vitals(self, node: str, vitals: msg.Vitals) -> None:
        with self._changed:
            self._vigil.hear(node, vitals)
            done = max((one.pulse.done for one in vitals.ranks if one.pulse), default=0)
            if vitals.generation != self.state.generation.number or not done:
                return
            self._vouch(done)
            # Rank 0 reports the steps, unless its node cannot. A rank may be one step ahead.
            first = self.state.members[0]
            cut_off = self._unheard.get(first, 0) > self.spec.recovery.heartbeat_timeout / 2
            if cut_off and self.state.running and done - 1 > self.meter.latest.step:
                self._note_step(msg.Progress(generation=vitals.generation, step=done - 1))

    def _vouch(self, step: int) -> None:
        """No step ends without every member."""
        if (reached := (self.state.generation.number, step)) > self._highest:
            self._highest = reached
            self._links.vouch_for(self.state.members)

    def _note_report(self, node: str, report: ev.Event) -> None:
        with self._changed:
            if node not in self.state.nodes:
                return
            if recorded := self.decide(lambda state: reports.worth_recording(state, node, report)):
                self.decide(lambda state: reports.consequence(state, recorded))

    def _note_no_first_line(self, node: str, news: msg.NoFirstLine) -> None:
        with self._changed:
            self._unstarted[node, news.rule] = news.generation
            told = {self._unstarted.get((one, news.rule)) for one in self.state.members}
            if told == {news.generation}:
                failed = log_rules.never_started(self.spec.health, news.rule, news.generation)
                self._note_report(self.state.members[0], failed)

    def _note_leaving(self, node: str, notice: msg.Leaving) -> None:
        finding = survey.Finding(node, "release", notice.detail, notice.deadline, notice.signalled)
        self.decide(lambda state: survey.judge(state, finding, time.time()))
        if not self._is_present(node):
            self.call(node, msg.Retire())  # it need not wait for anything

    def _note_progress(self, progress: msg.Progress) -> None:
        with self._changed:
            if progress.generation == self.state.generation.number:
                self._vouch(progress.step)
                self._note_step(progress)
                self._curve.note(progress, time.time(), self.meter.latest.samples_per_second)
            elif progress.generation == 0:  # an earlier step, whose first report may have been lost
                self._curve.note(progress, time.time(), None)

    def _note_steps_seen(self, seen: msg.StepsSeen) -> None:
        with self._changed:
            self.decide(lambda state: self._steps.beginning(state, seen))
            if progress := self._steps.progress(self.state, seen):
                self._note_step(progress)

    def _note_recap(self, recap: msg.Recap) -> None:
        with self._changed:
            if recap.progress.generation == self.state.generation.number:
                self._note_step(recap.progress, recap.age_seconds)

    def _note_step(self, progress: msg.Progress, age_seconds: float = 0.0) -> None:
        self.meter.note(progress, time.monotonic() - age_seconds)
        if self.state.phase == "resuming" and self.state.is_new_step(progress.step):
            self.record(ev.StepsFlowing(generation=progress.generation, step=progress.step))

    def _write_output(self, node: str, output: msg.Output) -> None:
        text = "".join(
            f"[{node if rank is None else f'rank {rank}'}] {line}\n" for rank, line in output.lines
        )
        self._log.add(text)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _tend_files(self) -> None:
        """Apart from the links and the tasks, so that a slow disk holds up neither."""
        last_round = False
        while not last_round:
            last_round = self._closing.wait(_FILES_SECONDS)
            if self._claim.writer.superseded:
                self.on_superseded()
            if self._deposed:
                return
            self._take_request(self.folder.stop_request, ev.StopRequested)
            self._take_request(self.folder.scale_request, ev.ScaleRequested)
            self._write_files()
            self._log.flush()
            logs.cut_back(self.folder.controller_log)

    def _write_files(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            if (latest := self.meter.latest) is not self._written:
                replace_file(self.folder.progress, latest.model_dump_json())
                self._written = latest
            self._claim.writer.sync()
            self._curve.flush()

    def _take_request(self, path: Path, kind: type[ev.Event]) -> None:
        with contextlib.suppress(OSError, ValidationError):
            # Moved first, so that a request which comes just now is not deleted unread.
            taken = path.replace(path.with_suffix(".taken"))
            self.record(kind.model_validate_json(taken.read_bytes()))
            taken.unlink()
