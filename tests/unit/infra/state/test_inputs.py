"""What counts as a job's code and data, and what is kept of earlier ones."""

import base64
import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import regrow
from harness import FIXTURES
from regrow.core.common.errors import BadInput
from regrow.core.job.state import JobState
from regrow.core.reproducibility import file_checksums
from regrow.core.reproducibility.inputs import FileUse, RunInputs, merge
from regrow.infra.agent.workers.scratch import NodeScratch
from regrow.infra.jobs import specs
from regrow.infra.retraining.retrainer import Retrainer
from regrow.infra.state import inputs, sources
from regrow.infra.state.home import JobFolder
from regrow.training.data import cache, checksum


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def job(**fields):
    (folder := JobFolder("job")).path.mkdir(parents=True, exist_ok=True)
    return specs.from_command(["train.py"], {"name": "job", **fields}), folder


def test_the_code_is_what_imports_lead_to_and_a_large_folder_is_not_read_through(monkeypatch):
    used = {
        "app/train.py": "import os, a as b\nsys.path.append('../lib')\ndef f():\n  import far",
        "app/a.py": "from pkg import (\n  one,\n)",
        "app/pkg/__init__.py": "",
        "app/pkg/one.py": "from .two import half_typed(",
        "app/pkg/two.py": "",
        "lib/far.py": "",
    }
    write(used | {"app/plot.py": "", "app/env/pyvenv.cfg": "", "app/env/library.py": ""})
    write({f"app/data/{number}/deep.py": "" for number in range(50)})
    monkeypatch.setattr(sources, "_ENTRIES", 70)
    found = sources.Sources(job(workdir="app")[0])
    assert set(found.used) == {Path(name).absolute() for name in used}
    names = zipfile.ZipFile(io.BytesIO(base64.b64decode(found.pack()))).namelist()
    assert "plot.py" in names
    assert "env/library.py" not in names
    assert sum(name.startswith("data/") for name in names) < 10


def node(name, given, own):
    (scratch := NodeScratch(Path(name).absolute() / "scratch")).prepare()
    return scratch, scratch.write_code(given, own, ".")


def python(scratch, *words):
    variables = scratch.variables(1, 0) | {"PYTHONPATH": str(scratch.imports)}
    env = os.environ | variables | {"REGROW_WATCH": "1"}
    return subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)


def test_the_first_node_s_code_reaches_later_nodes_and_their_processes_after_a_takeover():
    script = (
        "import multiprocessing, pkg.mod\ndef say(): print(pkg.mod.VALUE)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=say).start()"
    )
    write({"train.py": script, "pkg/mod.py": "VALUE = 'first'"})
    spec, folder = job()
    _, offered = node("one", None, sources.Sources(spec).pack())
    inputs.InputsRecorder(spec, folder).add_uses("one", offered, JobState())
    shutil.rmtree("pkg")
    write({"train.py": "print('second')"})
    later, offered = node(
        "two", inputs.InputsRecorder(spec, folder).code, sources.Sources(spec).pack()
    )
    assert offered is None
    assert python(later, "train.py").stdout == "first\n"


READS = """
import os
from regrow.training.util import input_tracker as reads
for name in ("config.yaml", "state.json", "own.pt"):
    open(name).read()
reads.watched.check(lambda: "same", plain=False)
open("state.tmp", "w").write(str(os.getpid()))
os.replace("state.tmp", "state.json")
"""


def test_changed_settings_are_refused_and_the_script_s_own_files_are_not():
    write({"train.py": READS, "config.yaml": "lr: 1", "state.json": "", "own.pt": "1"})
    spec, folder = job()
    inputs.begin(spec, folder, finished=False)
    controller = inputs.InputsRecorder(spec, folder)
    scratch, _ = node("one", controller.code, None)

    def worker():
        scratch.write_record(controller.for_workers())
        said = python(scratch, "train.py").stderr
        return said, controller.add_uses("one", scratch.new_uses(), JobState())

    assert worker() == ("", [])
    write({"own.pt": "2"})
    assert worker() == ("", [])
    write({"config.yaml": "lr: 2"})
    said, notices = worker()
    assert "BadInput: config.yaml has changed since this run began" in said
    assert notices == ["config.yaml has changed since this run first read it"]


@pytest.mark.parametrize(
    ("name", "first_generation", "own_disks", "fixed"),
    [
        (file_checksums.DATASET, True, False, False),
        (file_checksums.DATASET, False, False, True),
        ("hosts.txt", True, True, False),
        ("hosts.txt", True, False, True),
    ],
)
def test_only_what_the_first_ranks_differ_on_may_vary(name, first_generation, own_disks, fixed):
    uses = [FileUse(name=name, how="read", stamp=stamp) for stamp in "ab"]
    known = merge(RunInputs(), uses, first_generation=first_generation, own_disks=own_disks)
    assert known.fixed == ({name: "a"} if fixed else {})


def test_a_stored_record_still_opens():
    write({"train.py": "edited", "x.csv": "1", "log.txt": "more"})
    spec, folder = job()
    shutil.copy(FIXTURES / "inputs-1/inputs.json", folder.inputs)
    assert inputs.changed_code(spec, folder) == ["train.py"]
    assert inputs.changed_data(spec, folder, 2.0) == []
    write({"x.csv": "2"})
    assert inputs.changed_data(spec, folder, 2.0) == ["x.csv"]


class Augmented:
    def __init__(self, x):
        self.x, self.epoch, self.itself = x, os.urandom(4), self

    def __getitem__(self, index):
        raise AssertionError("no sample may be drawn")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.bfloat16().T,
        lambda x: x.numpy().reshape(4, 100, -1),
        lambda x: Subset(TensorDataset(x, x[:, 0] > 0), range(9)),
        lambda x: [{"row": row, "label": row[0]} for row in x],
        Augmented,
    ],
)
def test_a_dataset_s_checksum_follows_its_values(wrap):
    x = torch.randn(4000, 50)
    assert checksum.checksum(wrap(x)) == checksum.checksum(wrap(x.clone()))
    assert checksum.checksum(wrap(x)) != checksum.checksum(wrap(x + 1))


@pytest.mark.parametrize("size", [0, 20])
def test_a_token_file_that_is_written_over_is_named(size):
    np.arange(20, dtype="uint16").tofile("a.bin")
    tokens = regrow.TokenFiles("a.bin", context=3)
    os.utime("a.bin", (1, 1))
    assert tokens[1][0].tolist() == [3, 4, 5]
    np.ones(size, dtype="uint16").tofile("a.bin")
    with pytest.raises(BadInput, match=r"a\.bin has changed"):
        tokens[1]


def test_the_cache_keeps_what_is_in_use_and_the_newest_of_the_rest(monkeypatch):
    monkeypatch.setattr(cache, "_UNUSED_BYTES", 15)
    names = ["a" * 32, "mine", f"tokenized-{'b' * 32}", "c" * 32, "d" * 32]
    write({f"cache/{name}/0": "0123456789" for name in names})
    cache.use(Path("cache", names[0]))
    for age, name in enumerate(names):
        os.utime(Path("cache", name), (age, age))
    cache.trim(Path("cache"))
    assert {path.name for path in Path("cache").iterdir()} == {"a" * 32, "mine", "d" * 32}


def test_retraining_follows_the_code_and_keeps_the_checkpoints_of_the_newest_two():
    write({"train.py": "import model", "model.py": "", "data/day": "1"})
    spec, _ = job(retrain={"data": "data", "metric": "loss"}, checkpoints={"path": "store"})
    jobs = []
    for width in range(4):
        write({"model.py": f"WIDTH = {width}"})
        retrainer = Retrainer(spec, force=False)
        assert retrainer.begin() is None
        jobs.append(retrainer.note(outcome="rejected").job)
        write({f"store/{jobs[-1]}/step-00000001/state.json": "", "plot.py": str(width)})
        assert "nothing has changed" in Retrainer(spec, force=False).begin()
    assert sorted(path.parent.name for path in Path("store").glob("*/step-*")) == jobs[2:]
