#!/usr/bin/env python3
"""The kit's `run`: installs Regrow into a folder of its own, offline, and runs the GPU check.

An old Python must get as far as the message about its version, so the syntax here is plain.
"""

import os
import platform
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

KIT = Path(__file__).resolve().parent


def refuse(text):
    print(f"Error: {text}", file=sys.stderr)
    sys.exit(2)


def require_python(wanted):
    found = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {platform.machine()}"
    if found != wanted:
        refuse(
            f"this kit's wheels are for {wanted}, and {sys.executable} is {found}. "
            f"Start it with the right one: PYTHON {KIT / 'run'}"
        )


def require_packages():
    from importlib import metadata

    sys.path.insert(0, str(next(KIT.glob("wheels/packaging-*.whl"))))
    from packaging.requirements import Requirement

    lines, lacking = (KIT / "required.txt").read_text().splitlines(), []
    for wanted in (Requirement(line) for line in ["pip", *lines] if not line.startswith("#")):
        try:
            found = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            lacking.append(str(wanted))
            continue
        if not wanted.specifier.contains(found, prereleases=True):
            lacking.append(f"{wanted} (it has {found})")
    if lacking:
        refuse(f"{sys.executable} lacks {', '.join(lacking)}, which the kit does not carry.")


def install(site, digest):
    stamp = site / "digest"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing into {site}", flush=True)
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    flags = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", site]
    done = subprocess.run(
        [*pip, "--quiet", *flags, *KIT.glob("wheels/*.whl")],
        env=dict(os.environ, PIP_CONFIG_FILE=os.devnull),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        refuse(f"pip could not install the kit's wheels:\n{done.stderr.strip()}")
    if torch_has_bytecode():  # on all cores, where pip would use one
        subprocess.run([sys.executable, "-m", "compileall", "-j0", site], capture_output=True)
    stamp.write_text(digest)


def torch_has_bytecode():
    return Path(util.cache_from_source(util.find_spec("torch").origin)).exists()


def in_front(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main():
    if not (KIT / "built-for.txt").exists():
        refuse(f"{KIT} is not a whole kit. `make gpu-kit` builds one in dist/gpu-kit.")
    python, digest = (KIT / "built-for.txt").read_text().splitlines()
    require_python(python)
    require_packages()
    site = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "regrow-gpu-kit")
    site = site.absolute()
    try:
        install(site, digest)
    except OSError as error:
        refuse(
            f"cannot install into {site}: {error.strerror}. Set XDG_CACHE_HOME to another place."
        )
    os.environ.update(PYTHONPATH=in_front(site, "PYTHONPATH"), PATH=in_front(site / "bin", "PATH"))
    if not torch_has_bytecode():  # or each of the check's many processes would compile it again
        os.environ.update(PYTHONPYCACHEPREFIX=str(site / "bytecode"), PYTHONDONTWRITEBYTECODE="")
    os.execv(sys.executable, [sys.executable, str(KIT / "tests" / "gpu"), *sys.argv[1:]])


if __name__ == "__main__":
    main()
