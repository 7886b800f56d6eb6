"""`@regrow.resilient`, the decorator that makes a training function recoverable."""

import functools
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from regrow.core.common.adapters import RUN_STEPS
from regrow.core.common.errors import BadInput
from regrow.training.api.run import Run
from regrow.training.data import loaders
from regrow.training.discovery import frames
from regrow.training.distributed import transfer
from regrow.training.distributed.process_group import RankInfo, start_unsupervised
from regrow.training.runtime.session import Session, standalone_output_dir
from regrow.training.runtime.supervised_session import SupervisedSession
from regrow.training.runtime.worker import Worker
from regrow.training.util.agent_link import AgentLink
from regrow.training.util.devices import claim_device

P = ParamSpec("P")
R = TypeVar("R")

_DEFAULT_THREADS = torch.get_num_threads()
_served = False


def resilient(function: Callable[Concatenate[Run, P], R]) -> Callable[P, R]:
    """Call `function(run, ...)` on every worker, and again after each recovery.

    The default process group is ready on entry. Build the model and optimizer inside.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        def enter(run: Run) -> R:
            return function(run, *args, **kwargs)

        if link := AgentLink.inherited():
            frames.read_ahead(function)
        try:
            return _supervised(link, enter) if link else _unsupervised(enter)
        finally:
            loaders.close_kept()

    return call


def _supervised(link: AgentLink, enter: Callable[[Run], R]) -> R:
    global _served
    if _served:
        raise BadInput(
            "A @regrow.resilient function was called a second time. A job has one, called once. "
            "Make each phase a job of its own."
        )
    if dist.is_initialized():
        raise BadInput(
            "The script calls init_process_group before its @regrow.resilient function, where no "
            "recovery can repeat it. Remove the call: the group is ready inside the function."
        )
    _served = True

    def enter_generation(session: SupervisedSession, rank_info: RankInfo) -> R:
        run = Run(session.plan.run_id, Path(session.plan.output_dir), rank_info, session)
        try:
            return enter(run)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                run._rewind()
            raise

    result: R = Worker(link, RUN_STEPS, enter_generation).serve()
    if isinstance(result, SystemExit):
        raise result
    return result


def _unsupervised(enter: Callable[[Run], R]) -> R:
    # The thread count changes how sums round. `regrow run` and torchrun default to one as well.
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() == _DEFAULT_THREADS:
        torch.set_num_threads(1)
    device, ours = claim_device(), not dist.is_initialized()
    if ours:
        start_unsupervised(device)
    try:
        rank_info = RankInfo(dist.get_rank(), dist.get_world_size(), device)
        output_dir = standalone_output_dir()
        return enter(
            Run(transfer.from_rank_zero(uuid.uuid4().hex), output_dir, rank_info, Session())
        )
    finally:
        if ours and dist.is_initialized():
            dist.destroy_process_group()
