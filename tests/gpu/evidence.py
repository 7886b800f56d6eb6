"""What comes back of a failed row: its logs, journals and stacks, in an archive of bounded size."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ARCHIVE_BYTES = 15 * 2**20
_FILE_BYTES = 2 * 2**20
_STACKS_SECONDS = 20
_TEXT = {".log", ".jsonl", ".txt", ".yaml", ".json", ""}
_BULKY = {"tmp", "ui", "cache", "checkpoints", "output", "outputs", "saved"}


def collect(folder, processes, target):
    target.mkdir(parents=True)
    deadline = time.monotonic() + _STACKS_SECONDS
    spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}")
    with ThreadPoolExecutor(8) as threads:
        gpus = threads.submit(_output, ["nvidia-smi"], deadline)
        use = threads.submit(_output, ["nvidia-smi", "dmon", "-s", "u", "-c", "3"], deadline)
        # Native frames show where NCCL or CUDA waits, but are slow to read and can fail.
        for name, flag in (("stacks.txt", "--nonblocking"), ("stacks-native.txt", "--native")):
            stacks = [threads.submit(_stack, one, spy, flag, deadline) for one in processes]
            texts = [one.result() for one in stacks] or ["No process of the row was still alive.\n"]
            (target / name).write_text("\n".join(texts))
        (target / "nvidia-smi.txt").write_text(gpus.result() + use.result())
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - _BULKY
        for path in (Path(parent, name) for name in names):
            if path.suffix in _TEXT and path.is_file():
                (copy := target / path.relative_to(folder)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                with contextlib.suppress(FileNotFoundError):  # the job may still be running
                    copy.write_bytes(_both_ends(path, _FILE_BYTES))


def _stack(process, spy, flag, deadline):
    try:
        facts = f"child of {process.ppid()}, {process.status()}: {' '.join(process.cmdline()):.300}"
    except psutil.Error:
        return f"== {process.pid} has ended\n"
    stack = _output([spy or "py-spy", "dump", flag, "--pid", str(process.pid)], deadline)
    return f"== {process.pid}, {facts}\n{stack}"


def _output(command, deadline):
    if (seconds := deadline - time.monotonic()) <= 0:
        return "No time was left.\n"
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{error}\n"
    return (done.stdout + done.stderr).decode(errors="replace")


def _both_ends(path, size):
    """The first error is near the start, and what it led to at the end."""
    with path.open("rb") as file:
        if (more := os.fstat(file.fileno()).st_size - size) <= 0:
            return file.read(size)
        start = file.read(size // 4)
        file.seek(more, os.SEEK_CUR)
        return start + f"\n[{more} bytes left out]\n".encode() + file.read(size - len(start))


def pack(folders, limit=ARCHIVE_BYTES):
    """The bytes of a .tar.gz. The longest files are cut until it fits."""
    size = 2 * _FILE_BYTES
    while len(archive := _archive(folders, size)) > limit and size:
        size //= 4
    return archive


def _archive(folders, size):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        for folder in folders:
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                content = _both_ends(path, size)
                entry = tarfile.TarInfo(str(path.relative_to(folder.parent)))
                entry.size, entry.mtime = len(content), int(path.stat().st_mtime)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
