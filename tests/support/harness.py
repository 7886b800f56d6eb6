"""Drives Regrow as a user does, through its commands, and checks that nothing is left behind."""

import contextlib
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from ruamel.yaml import YAML

import trainer
from regrow.infra.jobs.status import read_status
from regrow.infra.state.home import JobFolder
from regrow.training.distributed import ddp_teardown

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SCRIPTS = ROOT / "tests" / "support" / "scripts"
PATIENCE_SECONDS = 200
ENDLESS = {"steps": 10**6, "until_told": True}


def wait_for(condition, what="the condition", poll_seconds=0.05):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(poll_seconds)
    return result


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def example_job(name):
    """The keys of a job file in `examples/`."""
    return YAML(typ="safe").load(ROOT / "examples" / f"{name}.yaml")


class Site:
    """A working folder with a REGROW_HOME of its own."""

    def __init__(self, folder, api=None):
        self.folder = folder
        self.home = folder / "home"
        self.program = [sys.executable, "-m", "regrow"]
        self.env = {**os.environ, "REGROW_HOME": str(self.home)}
        if api:
            self.env |= {"PREFECT_API_URL": api, "PREFECT_HOME": str(folder / "prefect")}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.processes():
            self.regrow("down", "--force", code=None)
        for process in self._started:
            process.wait(PATIENCE_SECONDS)
        self.assert_nothing_left()

    def processes(self):
        """Whatever was started under this home, however it has since been reparented."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                marked = process.environ().get("REGROW_HOME") == str(self.home)
                if marked and "multiprocessing" not in " ".join(process.cmdline()):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def assert_nothing_left(self):
        wait_for(lambda: not self.processes(), "every process to end")

    def regrow(self, *words, code=0):
        result = subprocess.run(
            [*self.program, *map(str, words)],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        assert code in (None, result.returncode), result.stdout + result.stderr
        if code == 2:
            assert "Traceback" not in result.stderr
        return result

    def start(self, *words, **options):
        with (self.folder / "terminal.txt").open("a") as terminal:
            options = {
                "stdout": terminal,
                "stderr": terminal,
                "stdin": subprocess.DEVNULL,
            } | options
            command = [*self.program, *map(str, words)]
            self._started.append(
                subprocess.Popen(command, cwd=self.folder, env=self.env, **options)
            )
        return self._started[-1]

    def job(self, command, name="job", **fields):
        (self.folder / f"{name}.yaml").write_text(
            json.dumps({"command": list(map(str, command)), **fields})
        )
        return Job(self, name)

    def script(self, source, **fields):
        (self.folder / "script.py").write_text(source)
        return self.job(["script.py"], **fields)

    def trainer(self, options, name="job", **fields):
        (out := self.folder / f"{name}-out").mkdir(exist_ok=True)
        text = json.dumps({"out": str(out), **options})
        script = SCRIPTS / "trainer.py"
        if (
            fields.get("provider", {}).get("kind", "local") != "local"
        ):  # remote nodes get a copy of the working folder
            (self.folder / "project").mkdir(exist_ok=True)
            script, fields["workdir"] = (
                Path(shutil.copy(script, self.folder / "project")).name,
                "project",
            )
        job = self.job([script, text], name, **fields)
        job.options, job.out = options, out
        return job


class Job:
    def __init__(self, site, name):
        self.site, self.name = site, name
        self.folder = site.home / "jobs" / name
        self.process = None

    def run(self, *flags, code=0):
        return self.site.regrow("run", f"{self.name}.yaml", *flags, code=code)

    def start(self, *flags, **options):
        self.process = self.site.start("run", f"{self.name}.yaml", *flags, **options)
        return self

    def wait(self, code=0):
        assert self.process.wait(PATIENCE_SECONDS) == code, self.terminal()

    def terminal(self):
        return (self.site.folder / "terminal.txt").read_text()

    def status(self):
        return json.loads(self.site.regrow("status", self.name, "--json").stdout)

    def until(self, condition):
        def check():
            assert self.process is None or self.process.poll() is None, self.terminal()
            # What the command prints, without starting a process twenty times a second.
            status = read_status(JobFolder(self.name)).model_dump()
            return status if condition(status) else None

        return wait_for(check, "a status", 0.1)  # as often as the controller writes the step

    def until_training(self, *, spares=0, generation=1, step=3):
        return self.until(
            lambda status: (
                (status["state"], status["generation"]) == ("training", generation)
                and status["step"] >= step
                and len(nodes_with(status, "spare")) == spares
            )
        )

    def until_size(self, size, *, resizes, steps=3):
        """Until it has changed its nodes so often, and then made a few steps at this size."""

        def is_there(status):
            facts = (status["state"], len(nodes_with(status, "active")), status["resizes"])
            return facts == ("training", size, resizes)

        step = self.until(is_there)["step"]
        return self.until(lambda status: is_there(status) and status["step"] >= step + steps)

    def sizes(self):
        return [(event["before"], event["nodes"]) for event in self.events("resized")]

    def finish(self):
        (self.out / "finish").touch()
        self.wait()

    def events(self, kind=None):
        events = read_lines(self.folder / "journal.jsonl")
        return [event for event in events if kind in (None, event["kind"])]

    def values(self, kind, key):
        return [event[key] for event in self.events(kind)]

    def until_event(self, kind, count=1):
        self.until(lambda _: len(self.events(kind)) >= count)
        return self.events(kind)[count - 1]

    def until_more_steps(self, steps=20):
        step = self.until(bool)["step"]
        return self.until(lambda now: now["state"] == "training" and now["step"] >= step + steps)

    def until_steps_span(self, seconds):
        """For what must not happen: until the job has trained on for that long."""
        end = time.monotonic() + seconds
        self.until(lambda _: time.monotonic() > end)
        return self.until_more_steps(3)

    def verdicts(self):
        return [(one["cause"], one["action"], one["node"]) for one in self.events("diagnosed")]

    def notes(self, kind):
        return read_lines(self.out / f"{kind}.jsonl")

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    def assert_faults_fired(self):
        fired = {int(path.name.split("-")[1]) for path in self.out.glob("fired-*")}
        assert fired == set(range(len(self.options["faults"])))

    def assert_undisturbed_result(self):
        result, options = torch.load(self.out / "result.pt"), self.options
        if options.get("until_told"):
            options = options | {"steps": result["values"]["step"]}
        (calm := self.out / "undisturbed").mkdir()
        assert_same(result, undisturbed(options, calm), exact=not options.get("ddp"))
        assert history(self.out) == history(calm)

    def assert_no_step_redone(self):
        made = [(note["step"], note["rank"]) for note in self.notes("samples")]
        assert len(made) == len(set(made))


def fault(rank, step, at, do="kill", **more):
    return {"rank": rank, "at": at, "do": do, **({"step": step} if step else {}), **more}


def nodes_with(status, role):
    return [node for node in status["nodes"] if node["role"] == role]


def history(out):
    """Each step's samples, epoch and learning rate, from the last time that it was made."""
    tries = {}
    for note in read_lines(Path(out, "batches.jsonl")):
        tries.setdefault(note["step"], {}).setdefault(note["entry"], []).append(note)
    kept = [list(entries.values())[-1] for _, entries in sorted(tries.items())]
    return [
        {
            "seen": [i for note in sorted(notes, key=lambda n: n["rank"]) for i in note["seen"]],
            "epoch": notes[0]["epoch"],
            "lr": {note["lr"] for note in notes},
        }
        for notes in kept
    ]


def assert_each_sample_once(steps, length):
    """In every epoch but the last, which may be cut short."""
    epochs = {}
    for step in steps:
        epochs.setdefault(step["epoch"], []).extend(step["seen"])
    *whole, last = epochs.values()
    assert whole
    assert all(sorted(seen) == list(range(length)) for seen in whole)
    assert len(set(last)) == len(last)


def undisturbed(options, out=None):
    """The trainer's result in this one process, with no fault and no wrapper."""
    calm = {"faults": [], "until_told": False, "ddp": False, "num_workers": 0, "batch_seconds": 0}
    with tempfile.TemporaryDirectory() as scratch:
        out = str(out or scratch)
        trainer.main(json.dumps({**options, **calm, "out": out}))
        return torch.load(Path(out, "result.pt"))


def assert_same(actual, expected, *, exact=True):
    rtol, atol = (0, 0) if exact else (1e-4, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch._dynamo", "regrow.training.api.entry"])


def in_child(function, *args):
    """Runs `function` in a new process, and returns the exit code."""
    process = _FORKS.Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


def on_ranks(world_size, function, *args):
    """Runs `function` in processes that have torchrun's variables."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    ranks = [
        _FORKS.Process(target=_as_rank, args=(rank, world_size, store.port, function, args))
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    try:
        wait_for(lambda: all(p.exitcode == 0 for p in ranks) or any(p.exitcode for p in ranks))
        assert [process.exitcode for process in ranks] == [0] * world_size
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _as_rank(rank, world_size, port, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    ddp_teardown.keep_groups()  # or torch may deadlock as the function's model is dropped
    function(*args)
