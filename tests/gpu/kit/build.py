"""`make gpu-kit`: builds the kit in a new folder, for the Python that runs this."""

import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
MOST_BYTES = 55 * 2**20
# Only AWS and plots need these, and the check uses neither.
UNUSED = {"boto3", "matplotlib"}
# The manual is the text that the recipe trains on.
SOURCES = [
    *("tests/support/*.py", "tests/support/scripts/**/*", "tests/gpu/**/*.py", "benchmarks/*.py"),
    *("examples/recipes/*", "docs/*/*.md", "LICENSE"),
]
# Left to itself, pip would take wheels that need as new a glibc as this machine's.
_GLIBC = ["1", "2010", "2014", *(f"_2_{minor}" for minor in range(5, 29))]


def _name(requirement):
    return re.match(r"[\w.-]*", requirement).group()


def carried():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    left_out = UNUSED | set(map(_name, (HERE / "required.txt").read_text().splitlines()))
    return [one for one in wanted if _name(one) not in left_out] + ["py-spy"]


def _pip(*words):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "-qq", *words]
    if subprocess.run(command).returncode:
        sys.exit(f"pip {words[0]} failed, so there is no kit.")


def fill(kit):
    wheels = kit / "wheels"
    platforms = [f"--platform=manylinux{one}_{platform.machine()}" for one in _GLIBC]
    _pip("download", "--only-binary=:all:", *platforms, "--dest", wheels, *carried())
    _pip("wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
    for path in (path for pattern in SOURCES for path in ROOT.glob(pattern)):
        if path.is_file() and "__pycache__" not in path.parts and HERE not in path.parents:
            (copy := kit / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    shutil.copy(HERE / "required.txt", kit)
    shutil.copy(HERE / "run.py", kit / "run").chmod(0o755)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(wheels.iterdir())))).hexdigest()
    python = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {platform.machine()}"
    (kit / "built-for.txt").write_text(f"{python}\n{digest}\n")


def require_small(kit):
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    said = f"{kit} has {size / 2**20:.1f} MiB"
    if size > MOST_BYTES:
        shutil.rmtree(kit)
        sys.exit(f"{said}, and may have {MOST_BYTES // 2**20}. Carry less.")
    print(f"{said}.")


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    fill(target)
    require_small(target)
