"""The GPU check and its kit, as far as they go with no GPU. `make gpu-rehearsal` does the rest."""

import io
import os
import platform
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import packaging
import psutil
import pytest

from gpu import evidence
from gpu.bench import Bench
from gpu.check import choose
from gpu.kit import build
from gpu.parts import PARTS
from harness import ROOT, SCRIPTS, Site, wait_for

extended = pytest.mark.extended
GPU = ROOT / "tests" / "gpu"
STAGED = """
import os, subprocess, sys, threading
from pathlib import Path
import gpu.machine
from gpu.table import GoalMissed, Part, Row

gpu.machine.cores = lambda: 16  # so that rows run at once

def raises(bench):
    (bench.site.home / "jobs").mkdir(parents=True)
    (bench.site.home / "jobs" / "journal.jsonl").write_text("what happened")
    return 1 / 0

def crashes(_):
    os.kill(os.getpid(), 9)

def waits_for_ever(_):
    orphan = ["sh", "-c", 'setsid sleep 1000 & echo $! > "$0"', os.environ["ORPHAN"]]
    subprocess.run(orphan)
    threading.Event().wait()

def misses(_):
    raise GoalMissed("2x")

def ranks(bench):
    return f"{bench.nccl} over NCCL"

PARTS = [
    Part("bad", [Row("raises", raises), Row("crashes", crashes), Row("misses", misses)], 3),
    Part("probed", [
        Row("two", raises, nccl=2, probe=True),
        Row("three", ranks, nccl=3, probe=True),
        Row("needs it", ranks, nccl=2),
        Row("falls back", ranks, nccl=2, or_gloo=True),
    ]),
    Part("stuck", [Row("hangs", waits_for_ever, seconds=1000), Row("left over", ranks)]),
]
"""
MAIN = "import sys, staged, gpu.check; sys.exit(gpu.check.main(staged.PARTS, sys.argv[1:]))"


def python(*words, **env):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def staged(tmp_path):
    """Starts the check with the rows above."""
    (tmp_path / "staged.py").write_text(STAGED)
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "tests", SCRIPTS.parent, SCRIPTS]))
    env = os.environ | {"PYTHONPATH": paths, "ORPHAN": str(tmp_path / "orphan")}
    command = [sys.executable, "-c", MAIN, "--cpu", "--out", "out"]
    return lambda *words: subprocess.Popen([*command, *words], env=env)


def results(out="out"):
    lines = Path(out, "report.md").read_text().splitlines()
    cells = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {name: (result, seen) for name, result, _, seen in cells if name not in ("Row", "---")}


def unpacked(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        return {one.name: files.extractfile(one).read() for one in files}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_rows_have_names_of_their_own_and_a_probe_for_their_size():
    rows = [row for part in PARTS for row in part.rows]
    assert len({row.name for row in rows}) == len(rows)
    assert {row.nccl for row in rows} - {0, 1} <= {row.nccl for row in rows if row.probe}


def test_a_part_is_led_by_the_probes_that_have_not_run():
    def names(*parts, rows=()):
        return [[row.name for row in part.rows] for part in choose(PARTS, parts, rows)]

    two, four = "plain torch, 2 ranks", "plain torch, 4 ranks"
    assert names("llama-fsdp", "llama") == [[two, "Llama, FSDP2"], ["Llama, plain"]]
    assert names(rows=["NCCL group, HSDP", "DDP"]) == [[two, four, "NCCL group, HSDP"], ["DDP"]]
    assert choose(PARTS, [], []) == PARTS


def test_ranks_pass_for_other_hosts_only_if_they_share_a_gpu(tmp_path):
    script = """
import os
if child := os.fork():
    os.waitpid(child, 0)
print(os.environ.get("NCCL_HOSTID"))
"""

    def seen(gpus, **needs):
        env = Bench(Site(tmp_path), gpus, **needs).environment()
        return env["CUDA_VISIBLE_DEVICES"], len({*python("-c", script, **env).stdout.split()})

    assert seen(["3"], nccl=2) == seen(["3", "5"], nccl=2, spares=1) == ("3", 2)
    assert seen(["3", "5"], nccl=2) == ("3,5", 1)
    assert seen(["3", "5"]) == ("3", 1)


def test_long_logs_are_cut_in_the_middle_until_the_archive_fits(tmp_path):
    (folder := tmp_path / "row").mkdir()
    (folder / "long.log").write_bytes(b"first" + random.randbytes(10**6) + b"last")
    (folder / "short.log").write_bytes(b"whole")
    archive = evidence.pack([folder], limit=10**5)
    assert len(archive) <= 10**5
    files = unpacked(archive)
    assert files["row/long.log"][:5] + files["row/long.log"][-4:] == b"firstlast"
    assert files["row/short.log"] == b"whole"


@extended
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "sees no GPU here, so nothing was checked. To rehearse on CPUs, add --cpu"),
        (["--cpu", "ncl"], "there is no part 'ncl'"),
        (["--cpu", "--out", "/dev/null/out"], "Name a folder that can be written"),
    ],
)
def test_no_gpu_and_bad_arguments_are_refused(words, said):
    result = python(GPU, *words)
    assert (result.returncode, result.stdout, list(Path().iterdir())) == (2, "", [])
    assert said in result.stderr
    assert "Traceback" not in result.stderr


@extended
def test_it_goes_on_past_failures_and_brings_back_their_logs(staged):
    assert staged("bad", "probed").wait() == 1
    refusal = "NCCL did not pass the row 'two'"
    assert results() == {
        "raises": ("FAILED", "ZeroDivisionError: division by zero"),
        "crashes": ("FAILED", "its process ended with signal 9"),
        "misses": ("MISSED", "2x"),
        "two": ("FAILED", "ZeroDivisionError: division by zero"),
        "three": ("NOT RUN", refusal),
        "needs it": ("NOT RUN", refusal),
        "falls back": ("passed", f"Over gloo, as {refusal}. 0 over NCCL"),
    }
    assert "A rehearsal on CPUs" in Path("out/report.md").read_text()
    assert sorted(path.name for path in Path("out").iterdir()) == ["failures.tar.gz", "report.md"]
    files = unpacked(Path("out/failures.tar.gz").read_bytes())
    assert b"return 1 / 0" in files["01-raises/row.log"]
    assert files["01-raises/home/jobs/journal.jsonl"] == b"what happened"


@extended
def test_a_hung_row_gives_its_stacks_and_only_its_own_processes_are_ended(staged):
    with subprocess.Popen(["sleep", "1000"]) as bystander:
        check = staged("stuck")
        try:
            orphan = int(wait_for(lambda: Path("orphan").exists() and Path("orphan").read_text()))
            assert results()["hangs"][0] == "NOT RUN"  # the report is there from the start
        finally:
            check.send_signal(signal.SIGTERM)
            code, untouched = check.wait(), bystander.poll() is None
            bystander.kill()
    assert (code, untouched, is_gone(orphan)) == (1, True, True)
    assert results() == {
        "hangs": ("FAILED", "interrupted"),
        "left over": ("NOT RUN", "the check was interrupted"),
    }
    stacks = unpacked(Path("out/failures.tar.gz").read_bytes())["01-hangs/stacks.txt"].decode()
    assert f"== {orphan}, " in stacks
    assert "waits_for_ever" in stacks or os.geteuid()  # only root is sure to be allowed to look


@extended
def test_rows_that_are_left_at_the_deadline_fail_the_check(staged):
    assert staged("stuck", "--seconds", "2").wait() == 1
    assert results()["hangs"][1].endswith("s, when no time was left")
    assert results()["left over"] == ("NOT RUN", "no time was left")


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", [part.name for part in PARTS])
def test_a_part_passes_on_the_cpu(part):
    result = python(GPU, "--cpu", part, "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert not Path("out/failures.tar.gz").exists()


@pytest.fixture
def kit(tmp_path):
    """With one wheel, and a check that only says what it can import."""
    (kit := tmp_path / "kit" / "wheels").mkdir(parents=True)
    with zipfile.ZipFile(kit / "packaging-1-py3-none-any.whl", "w") as wheel:
        source = Path(packaging.__file__).parent
        for path in source.rglob("*.py"):
            wheel.write(path, path.relative_to(source.parent))
        wheel.writestr("packaging-1.dist-info/METADATA", "Name: packaging\nVersion: 1\n")
        wheel.writestr("packaging-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("packaging-1.dist-info/RECORD", "")
    (check := (kit := kit.parent) / "tests" / "gpu").mkdir(parents=True)
    (check / "__main__.py").write_text("import packaging; print(packaging.__file__)")
    shutil.copy(GPU / "kit" / "run.py", kit / "run")
    (kit / "required.txt").write_text("# a comment\ntorch>=2.11\n")
    version = ".".join(platform.python_version_tuple()[:2])
    (kit / "built-for.txt").write_text(f"Python {version} on {platform.machine()}\ndigest\n")
    return kit


@extended
def test_the_kit_is_installed_apart_and_again_only_if_it_has_changed(kit, tmp_path):
    def installs():
        result = python(kit / "run", XDG_CACHE_HOME=str(tmp_path / "cache"))
        assert f"{tmp_path}/cache/regrow-gpu-kit/packaging/" in result.stdout, result.stderr
        return "Installing" in result.stdout

    assert [installs(), installs()] == [True, False]
    (kit / "built-for.txt").write_text((kit / "built-for.txt").read_text().replace("digest", "new"))
    assert installs()


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("built-for.txt", "Python 3.8 on x86_64\ndigest\n", "wheels are for Python 3.8 on x86_64"),
        ("required.txt", "nothing>=1\ntorch<2\n", "lacks nothing>=1, torch<2 (it has 2."),
    ],
)
def test_the_kit_refuses_a_machine_that_lacks_something(kit, tmp_path, name, text, said):
    (kit / name).write_text(text)
    result = python(kit / "run", XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert (result.returncode, (tmp_path / "cache").exists()) == (2, False)
    assert said in result.stderr
    assert "Traceback" not in result.stderr


def test_a_kit_that_is_too_large_is_not_left(kit):
    with (kit / "large").open("wb") as file:
        file.truncate(build.MOST_BYTES)
    with pytest.raises(SystemExit, match="and may have 55"):
        build.require_small(kit)
    assert not kit.exists()
