"""What the fork server loads before a script runs, and what a fork then corrects."""

import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from regrow.core.config.spec import JobSpec
from regrow.infra.agent.workers import libraries, preload

SETS = "os.environ['HF_HOME'] = 'cache'\n"


@pytest.mark.parametrize(
    ("script", "loaded"),
    [
        ("import PIL, pandas, wandb", ["PIL", "scipy.stats"]),  # pandas.py is the user's own
        ("import trl as t\ndef f():\n import timm\n t.Trainer", ["trl", "timm", "trl.Trainer"]),
        (f"import trl\n{SETS}import peft\ntrl.Trainer", ["trl"]),
        (f"from trl import Trainer\ndef f():\n {SETS} import peft", ["trl.Trainer"]),
        ("import PIL, settings.cache, peft", ["PIL"]),
        ("os.environ['TOKENIZERS_PARALLELISM'] = 'false'\nimport peft", ["peft"]),
        ("os.environ.setdefault(name, '')\nimport peft", []),
    ],
)
def test_libraries_are_preloaded_unless_they_may_be_meant_to_see_a_variable(script, loaded):
    Path("pandas.py").write_text("import scipy.stats\nraise SystemExit")
    Path("settings").mkdir()
    Path("settings/cache.py").write_text("from . import paths")
    Path("settings/paths.py").write_text(SETS)
    Path("train.py").write_text(script)
    spec = JobSpec(name="job", command=["train.py"], workdir=str(Path.cwd()))
    assert preload._read_sources(spec).libraries == loaded


def test_a_member_that_a_package_loads_lazily_is_loaded(monkeypatch):
    Path("lazy").mkdir()
    Path("lazy/__init__.py").write_text(
        "import importlib\n"
        "def __getattr__(name):\n return getattr(importlib.import_module('lazy.slow'), name)"
    )
    Path("lazy/slow.py").write_text("class Trainer: ...")
    monkeypatch.syspath_prepend(Path.cwd())
    libraries.load(["not_installed.thing", "lazy.Trainer.train"])
    assert sys.modules.pop("lazy")
    assert sys.modules.pop("lazy.slow").Trainer


def test_two_forks_give_their_datasets_different_cache_names(monkeypatch):
    drawn = set()
    for _ in range(2):
        inherited = SimpleNamespace(fingerprint_rng=random.Random(0))
        monkeypatch.setitem(sys.modules, "datasets.fingerprint", inherited)
        libraries.after_fork()
        drawn.add(inherited.fingerprint_rng.getrandbits(64))
    assert len(drawn) == 2
