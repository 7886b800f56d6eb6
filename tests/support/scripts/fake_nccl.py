"""A process group for CPUs that behaves as NCCL does when something fails.

- A collective is queued on the process's one stream, and returns at once. The host waits only when
  it touches that collective's tensors, or synchronizes.
- A lost peer or a dead link leaves it running for ever. NCCL may also report an error, and torch
  then records the collective as completed.
- An abort ends it with finite garbage and no error, here and on every peer.
- A communicator starts with its first collective, and an abort waits until every rank has come.

Floating-point tensors stand for those on a GPU. The others go over gloo, as a CPU's do.
The ranks exchange files in the folder that FAKE_NCCL names, which also has `settings.json`.
"""

import json
import os
import pickle
import random
import signal
import threading
import time
import uuid
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAME = "fake_nccl"
HANG_GPU = signal.SIGUSR1  # to a worker, as if it had called `torch.cuda._sleep`
_POLL_SECONDS = 0.002


def _folder():
    return Path(os.environ["FAKE_NCCL"])


def _setting(name):
    """`seed`, `reports_errors`, `spins`, `starts_early` or `log`."""
    return json.loads((_folder() / "settings.json").read_text()).get(name)


def _note(what):
    (_folder() / f"seen-{what}").touch()


def environment(folder, **settings):
    """The `env` of a job that is to run over this."""
    folder.mkdir(exist_ok=True)
    (folder / "settings.json").write_text(json.dumps(settings))
    here = Path(__file__).parent
    return {"PYTHONPATH": f"{here / 'over_fake_nccl'}:{here}", "FAKE_NCCL": str(folder)}


def cut_link(folder=None, agent=None):
    """NCCL on this node, or on that agent's, reaches no other from now on. TCP still does."""
    ((folder or _folder()) / f"dead-link-{agent or os.getpgid(0)}").touch()


def _as_native(function):
    """torch's own waits are in C++, so a stack ends in the Python that has called them."""
    function.__code__ = function.__code__.replace(co_filename=dist.distributed_c10d.__file__)
    return function


@_as_native
def _wait_in_torch(files, *, spin=False):
    names, modes = list(map(str, files)), [os.F_OK] * len(files)
    while not all(map(os.access, names, modes)):
        os.sched_yield() if spin else time.sleep(_POLL_SECONDS)


class _Stream:
    def __init__(self):
        self._kernels = deque()  # each with the storages that it uses
        self._changed = threading.Condition()
        self._thread = None

    def launch(self, kernel, tensors=()):
        with self._changed:
            self._kernels.append((kernel, {one.untyped_storage()._cdata for one in tensors}))
            self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def synchronize(self, *_):
        with self._changed:
            self._changed.wait_for(lambda: not self._kernels)

    def wait_for(self, values):
        if not self._kernels:
            return
        plain = (one for one in tree_leaves(values) if type(one) in _PLAIN and not one.is_meta)
        used = {one.untyped_storage()._cdata for one in plain}
        with self._changed:
            self._changed.wait_for(lambda: all(used.isdisjoint(its) for _, its in self._kernels))

    def _run(self):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._kernels)
            self._kernels[0][0]()
            with self._changed:
                self._kernels.popleft()
                self._changed.notify_all()


_PLAIN = (torch.Tensor, torch.nn.Parameter)
_stream = _Stream()
_statuses = []


class _InStreamOrder(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and FakeTensor not in types:
            if any(kind not in _PLAIN for kind in types):
                return NotImplemented  # a DTensor comes back with its local tensor
            _stream.wait_for((args, kwargs))
        return operation(*args, **(kwargs or {}))


def _reduced(parts, options):
    stacked, operation = torch.stack(parts), options.reduceOp if options else dist.ReduceOp.SUM
    if operation == dist.ReduceOp.MAX:
        return stacked.amax(0)
    return stacked.mean(0) if operation == dist.ReduceOp.AVG else stacked.sum(0)


class FakeNccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._rank, self._size = rank, size
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        self._shared = _folder() / store.compare_set("id", "", uuid.uuid4().hex).decode()
        self._shared.mkdir(exist_ok=True)
        self._random = random.Random(f"{_setting('seed')} {os.getenv('RANK')} {len(_statuses)}")
        self._starting = threading.Lock()
        self._members = None
        self._aborted = self._failed = False
        self._status = SimpleNamespace(enqueued=0, started=0, completed=0)
        _statuses.append(self._status)

    def _start(self):
        if log := os.environ.get("NCCL_DEBUG_FILE"):
            Path(log).write_text(_setting("log"))
        self._write(f"member-{self._rank}", (os.getpid(), os.getpgid(0)))
        files = [self._shared / f"member-{rank}" for rank in range(self._size)]
        with self._starting:
            _wait_in_torch(files)
            self._members = [pickle.loads(file.read_bytes()) for file in files]

    def _connect(self):
        """The first all-to-all connects every pair. torch polls it, and misses an abort."""
        self._write(f"connected-{self._rank}", None)
        files = [self._shared / f"connected-{rank}" for rank in range(self._size)]
        _wait_in_torch(files, spin=True)

    def _write(self, name, value):
        (partial := self._shared / f".{name}").write_bytes(pickle.dumps(value))
        partial.rename(self._shared / name)

    def _launch(self, inputs, outputs, combine):
        """`combine` makes this rank's outputs from each rank's inputs."""
        if self._aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
        if self._failed:
            raise dist.DistBackendError("NCCL error: remote process exited or a network error")
        if not self._members:
            self._start()
        number = self._status.enqueued = self._status.enqueued + 1
        if _setting("starts_early"):  # as torch records one that has a stream to itself
            self._status.started = number
        delay = self._random.choice([0, 0, 0.002, 0.01])

        def kernel():
            self._status.started = max(self._status.started, number)
            time.sleep(delay)
            own = [one.detach().clone() for one in inputs]
            if everyones := self._exchange(number, own):
                results = combine(everyones)
            else:
                _note("garbage")
                results = _garbage(combine, own, self._size, outputs)
            for output, result in zip(outputs, results, strict=True):
                output.data.copy_(result.view_as(output))
            self._status.completed = max(self._status.completed, number)

        _stream.launch(kernel, [*inputs, *outputs])
        (future := torch.futures.Future()).set_result(outputs)
        return _create_work_from_future(future)

    def _exchange(self, number, own):
        """None if an abort, of any rank, has cut it short."""
        forms = [(one.flatten().view(torch.uint8).numpy(), one.dtype, one.shape) for one in own]
        self._write(f"{number}-{self._rank}", forms)
        files = [self._shared / f"{number}-{rank}" for rank in range(self._size)]
        while not all(self._reaches(rank) and file.exists() for rank, file in enumerate(files)):
            if self._aborted:
                return None
            if (self._shared / "garbage").exists():
                _note("garbage before the rank's own abort")
                return None
            if _setting("reports_errors") and not all(map(self._is_connected, range(self._size))):
                self._failed = True
                self._status.started = self._status.completed = self._status.enqueued
            time.sleep(_POLL_SECONDS)
        (self._shared / f"{number - 2}-{self._rank}").unlink(missing_ok=True)
        return [[_tensor_of(*form) for form in pickle.loads(file.read_bytes())] for file in files]

    def _reaches(self, rank):
        nodes = {self._members[rank][1], os.getpgid(0)}
        return len(nodes) == 1 or not any((_folder() / f"dead-link-{n}").exists() for n in nodes)

    def _is_connected(self, rank):
        return self._reaches(rank) and Path(f"/proc/{self._members[rank][0]}").exists()

    def abort(self):
        time.sleep(self._random.choice([0, 0.05, 0.3]))
        if self._starting.locked():
            _note("abort during start-up")
        with self._starting:
            self._aborted = True
        (self._shared / "garbage").touch()

    def get_error(self):
        return SimpleNamespace(name="COMM_ERROR" if self._failed else "SUCCESS")

    def allreduce(self, tensors, opts=None):
        if not tensors[0].is_floating_point():
            return self._gloo.allreduce(tensors, opts or dist.AllreduceOptions())
        return self._launch(tensors, tensors, lambda each: [_reduced([x for [x] in each], opts)])

    def broadcast(self, tensors, opts):
        if not tensors[0].is_floating_point():
            return self._gloo.broadcast(tensors, opts)
        root = opts.rootRank
        return self._launch(tensors, tensors, lambda each: each[root])

    def allgather(self, outputs, inputs, *opts):
        if not inputs[0].is_floating_point():
            return self._gloo.allgather(outputs, inputs, *opts)
        return self._launch(inputs, outputs[0], lambda each: [x for [x] in each])

    def all_gather_single(self, output, tensor, _=None):
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs, inputs, _=None):
        def combine(each):
            return [torch.cat([x.flatten() for x in of]) for of in zip(*each, strict=True)]

        return self._launch(inputs, outputs, combine)

    def reduce_scatter_single(self, output, tensor, opts):
        def combine(each):
            return [_reduced([x for [x] in each], opts).view(self._size, -1)[self._rank]]

        return self._launch([tensor], [output], combine)

    def all_to_all_single(self, output, tensor, _, splits, __=None):
        if _setting("spins"):
            self._connect()
        return self._launch(
            tensor.split(splits), [output], lambda each: [torch.cat([x[self._rank] for x in each])]
        )

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, *args):
        _stream.wait_for(args)
        return self._gloo.send(*args)

    def recv(self, *args):
        return self._gloo.recv(*args)

    def gather(self, *args):
        return self._gloo.gather(*args)

    def scatter(self, *args):
        return self._gloo.scatter(*args)

    @property
    def _device_types(self):
        return [torch.device("cpu")]

    def barrier(self, *args, **kwargs):
        return self._gloo.barrier(*args, **kwargs)

    def _get_backend(self, _):
        return self

    def getBackendName(self):
        return NAME

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def setGroupDesc(self, _):
        pass

    def getGroupDesc(self):
        return ""


def _tensor_of(data, dtype, shape):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
    return tensor


def _garbage(combine, own, size, outputs):
    """As if every rank had had this one's input, which looks as plausible as garbage can."""
    results = combine([own] * size)
    return [
        result if result.numel() == output.numel() else output.detach().clone()
        for result, output in zip(results, outputs, strict=True)
    ]


def _dump_trace(_):
    timed = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
    groups = {
        str(number): {
            "last_enqueued_collective": str(one.enqueued),
            "last_started_collective": str((one.started or -1) if timed else -1),
            "last_completed_collective": str(one.completed or -1),
        }
        for number, one in enumerate(_statuses)
        if one.enqueued
    }
    return json.dumps({"pg_status": groups}).encode()


def _waiting_first(method):
    def call(tensor, *args, **kwargs):
        _stream.wait_for(tensor)
        return method(tensor, *args, **kwargs)

    return call


def install():
    """In the main thread of the process that agents and workers are forked from."""
    from regrow.infra.agent.probes import link_probes, nccl_probes
    from regrow.training.distributed import nccl

    dist.Backend.register_backend(NAME, FakeNccl, devices=["cpu"])
    nccl.BACKEND = nccl_probes._BACKEND = f"cpu:{NAME}"
    nccl.gpu_id = lambda _: str(os.getpid())
    nccl_probes._open_gpu = lambda _: torch.device("cpu")
    # The probes add integers, which would go over gloo.
    measure = link_probes.measure
    link_probes.measure = lambda *args: _after_a_collective(measure, *args)
    torch._C._distributed_c10d._dump_nccl_trace_json = _dump_trace
    torch.cpu.synchronize = _stream.synchronize
    torch.cuda._sleep = lambda _: _stream.launch(threading.Event().wait)
    signal.signal(HANG_GPU, lambda *_: torch.cuda._sleep(0))
    for name in ("tolist", "numpy"):  # these read memory without the dispatcher
        setattr(torch.Tensor, name, _waiting_first(getattr(torch.Tensor, name)))
    _InStreamOrder().__enter__()


def _after_a_collective(measure, *args):
    dist.all_reduce(torch.ones(1))
    _stream.synchronize()
    return measure(*args)
