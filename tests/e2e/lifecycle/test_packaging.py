"""Installed outside the checkout. Dependencies are borrowed from the tests' own environment."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness import ROOT

pytestmark = pytest.mark.extended


def call(*words, cwd=None):
    return subprocess.run(
        list(map(str, words)), check=True, cwd=cwd, capture_output=True, text=True
    )


def source_copy(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "dist", "outputs")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def from_a_wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", source_copy(folder))
    return next(folder.glob("dist/*.whl"))


def from_a_git_url(folder):
    git = [
        "git",
        "-C",
        source_copy(folder),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for words in (["init"], ["add", "-A"], ["commit", "-m", "Test"]):
        call(*git, *words)
    return f"git+file://{folder}/source"


@pytest.mark.parametrize(
    "package", [from_a_wheel, pytest.param(from_a_git_url, marks=pytest.mark.soak)]
)
def test_demo_and_run_work_from_an_installed_package(site, package):
    venv = site.folder / "venv"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "--no-deps", package(site.folder))
    shutil.rmtree(site.folder / "source")
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert sorted(path.name for path in packages.glob("*") if path.name in ("core", "tasks")) == []
    where = call(venv / "bin/python", "-c", "import regrow; print(regrow.__file__)").stdout
    assert where.startswith(str(venv))

    site.program = [str(venv / "bin/regrow")]
    assert "identical" in site.regrow("demo", "--steps", 80).stdout
    assert "in 2 incidents" in site.regrow("report", "regrow-demo").stdout
    job = site.trainer({}, nodes=2)
    job.run()
    job.assert_undisturbed_result()
