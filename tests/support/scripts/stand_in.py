"""The logic around CUDA and NCCL, with stand-ins for them. Each try needs a new process."""

import importlib
import os
import socket
import threading
from contextlib import closing, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from regrow.core.health import stragglers
from regrow.core.protocol import failure_reports
from regrow.core.protocol.messages import Address
from regrow.core.protocol.vitals import StepTiming
from regrow.training.checkpoint.memory import staging_buffer
from regrow.training.checkpoint.memory.manifest import lay_out
from regrow.training.distributed import nccl, process_group
from regrow.training.health import step_timer
from regrow.training.util import devices

GPU = torch.device("cuda", 0)


def choose_kernels():
    torch.backends.cudnn.benchmark = True
    devices.use_repeatable_kernels(torch.device("cpu"))
    assert torch.get_deterministic_debug_mode() == 0
    devices.use_repeatable_kernels(GPU)
    assert (torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark) == (2, False)
    try:
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    except RuntimeError as error:
        advice = failure_reports.from_exception(error, generation=1, step=1).traceback
    assert "Exact reduction turns deterministic kernels on" in advice
    torch.use_deterministic_algorithms(True, warn_only=True)
    devices.use_repeatable_kernels(GPU)
    assert torch.get_deterministic_debug_mode() == 1


def abort_and_form_again():
    import pytest  # the GPU kit uses this file too, and has no pytest

    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as torchrun's users often set it
    for _ in range(2):
        formed, _server = _form_as_if_on_a_gpu()
        assert (
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == os.environ["NCCL_NVLS_ENABLE"] == "0"
        )
        groups, aborted, together = (
            [dist.group.WORLD, dist.new_group([0])],
            [],
            threading.Barrier(2),
        )

        def abort(one, aborted=aborted, together=together):
            together.wait(30)
            aborted.append(one)

        with mock.patch.object(dist.ProcessGroup, "abort", abort):
            formed.communicators.confirm()
            formed.abort()
            with pytest.raises(dist.DistBackendError, match="was aborted"):
                formed.communicators.confirm()
            assert dist.get_world_size(groups[1]) == 1
            assert formed.close()
        assert sorted(aborted, key=id) == sorted(groups, key=id)
        assert not dist.is_initialized()


def abort_for_ever():
    formed, _server = _form_as_if_on_a_gpu()
    nccl.ABORT_SECONDS = 0.1
    with mock.patch.object(dist.ProcessGroup, "abort", side_effect=threading.Event().wait):
        assert not formed.close()


class _TimingEvent:
    """Of a GPU whose clock is `_TimingEvent.now`, and which has got as far as `reached`."""

    now = reached = 0.0

    def __init__(self, *, enable_timing):
        assert enable_timing

    def record(self, _):
        self.time = _TimingEvent.now

    def query(self):
        return self.time <= _TimingEvent.reached

    def elapsed_time(self, end):
        assert end.query()
        return 1000 * (end.time - self.time)


def time_steps_on_a_gpu():
    """The GPU is two steps behind the host, which has no way to wait for it here."""
    torch.cuda.Event, torch.cuda.current_stream = _TimingEvent, lambda _: None
    stragglers.WINDOW_SECONDS = 0
    watch = step_timer.StepTimer(GPU, shared_machine=False)
    for _ in range(stragglers.WINDOWS + 2):
        for kind, seconds, batches in [("batch", 6, 2), ("waiting", 3, 0), ("other", 1, 0)]:
            _TimingEvent.now += seconds
            watch.lap(kind, batches)
        _TimingEvent.reached = _TimingEvent.now - 20
        pace = watch.step()
    assert pace == StepTiming(batches=2, batch_seconds=3, other_seconds=1, best_seconds=7)


@contextmanager
def stage_for(tensors, device):
    with os.fdopen(os.memfd_create("stage"), "r+b") as file:
        file.truncate(lay_out(tensors)[1])
        with closing(
            staging_buffer.StagingBuffer(f"/proc/self/fd/{file.fileno()}", device)
        ) as stage:
            yield stage


def is_refused(copied):
    try:
        copied.synchronize()
    except OSError:
        return True
    return False


class _Event:
    def __init__(self, **_):
        pass

    record = synchronize = mock.Mock()


def copy_aside():
    torch.cuda.Event = _Event
    torch.cuda.set_device = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    torch.cuda.cudart = lambda: runtime
    importlib.reload(staging_buffer)
    tensors = {
        "model.turned": torch.randn(5, 3).t()[1:],
        "model.half": torch.tensor([torch.nan, 1, 2], dtype=torch.bfloat16),
        "model.scalar": torch.tensor(3.0),
        "model.empty": torch.empty(0, 4),
        "optimizer.step": torch.tensor(7),
    }
    with stage_for(tensors, GPU) as stage:
        stage._device = torch.device("cpu")
        copied, views = stage.fill(tensors, mock.Mock()), stage.prepare(tensors)
        assert not is_refused(copied)
        torch.testing.assert_close(views, [*tensors.values()], rtol=0, atol=0, equal_nan=True)
        views[0][1:] += 1  # as if it had been written when half of it was copied
        assert is_refused(copied)
    [address, *_] = runtime.cudaHostRegister.call_args.args
    runtime.cudaHostUnregister.assert_called_once_with(address)


def _form_as_if_on_a_gpu():
    server = _open_store()
    nccl.BACKEND = "gloo"
    process_group._rendezvous = lambda store, _, held: process_group.Rendezvous(
        store, [held], own_gpus=True
    )
    formed = process_group.GenerationGroup(Address(host="127.0.0.1", port=server.port))
    formed.form(process_group.RankInfo(0, 1, torch.device("cpu")), None)
    return formed, server


def _open_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    serving = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore("127.0.0.1", port, **serving)
