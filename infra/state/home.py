"""The layout of REGROW_HOME, where Regrow keeps its state, and the locks on files there."""

import contextlib
import fcntl
import os
import stat
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import check_name
from regrow.infra.system.atomic import atomic_write

_LOCK_POLL_SECONDS = 0.02
# Each is closed to other users. The home itself may be a folder that holds other things too.
_FOLDERS = (
    *("jobs", "locks", "prefect", "cluster", "sent"),
    *("set-aside", "models", "fingerprints", "machines"),
)


def home() -> Path:
    """Return REGROW_HOME, which is `~/.regrow` by default."""
    return Path(os.environ.get("REGROW_HOME") or "~/.regrow").expanduser().resolve()


def serve_lock() -> Path:
    """Return the file that `regrow serve` keeps locked."""
    return home() / "locks" / ".serve"


def sent_jobs_folder() -> Path:
    """Return the folder in which jobs from `regrow send` are unpacked."""
    return home() / "sent"


def make_folder(path: Path, setting: str) -> Path:
    """Create a writable folder, or raise a `BadInput` that names the `setting` it came from."""
    try:
        if path.is_relative_to(root := home()):
            _make_private(root, path)
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        problem = f"cannot write to {path} ({error.strerror})"
        raise BadInput(f"{setting}: {problem}. Name a folder that you can write to.") from None
    return path


def _make_private(root: Path, wanted: Path) -> None:
    """Close the home to other users, whatever the umask, as writing there controls the jobs."""
    for missing in reversed([one for one in (root, *root.parents) if not one.exists()]):
        missing.mkdir(0o700 if missing == root else 0o755, exist_ok=True)
    if not root.stat().st_mode & stat.S_ISVTX:  # as in /tmp, where none can move another's files
        _remove_permissions(root, 0o022)
    for folder in (root / name for name in _FOLDERS):
        if wanted.is_relative_to(folder):
            folder.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            _require_own(folder)
            _remove_permissions(folder, 0o077)


def _remove_permissions(folder: Path, bits: int) -> None:
    if (mode := folder.stat().st_mode) & bits:
        with contextlib.suppress(OSError):  # a volume's top is root's, and some have no modes
            folder.chmod(stat.S_IMODE(mode) & ~bits)


def _require_own(folder: Path) -> None:
    if not (others := {folder.lstat().st_uid, folder.stat().st_uid} - {os.geteuid(), 0}):
        return
    # A file system may show this user under another number, as NFS does with root.
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder.parent) as probe:
        others.discard(os.fstat(probe.fileno()).st_uid)
    if others:
        raise BadInput(
            f"REGROW_HOME: {folder} belongs to another user (uid {min(others)}), who could "
            "control your jobs. Name a folder of your own."
        )


def replace_file(path: Path, text: str, *, durable: bool = False) -> None:
    """Write a file atomically, so that only its owner can read it."""
    with atomic_write(
        path, path.with_name(f".{path.name}.{os.getpid()}"), durable=durable
    ) as draft:
        draft.touch(mode=0o600)
        draft.write_text(text, encoding="utf-8")


def take_lock(path: Path, timeout_seconds: float) -> BinaryIO | None:
    """Lock a file and return it, or None on timeout. The kernel unlocks it when its holders die."""
    file, deadline = path.open("ab"), time.monotonic() + timeout_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError as error:
            file.close()
            raise _no_locks(path, error) from None
        else:
            return file
        if time.monotonic() > deadline:
            file.close()
            return None
        time.sleep(_LOCK_POLL_SECONDS)


def is_locked(path: Path) -> bool:
    """Return whether some process holds the lock on a file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError as error:
        raise _no_locks(path, error) from None
    return False


def _no_locks(path: Path, error: OSError) -> BadInput:
    return BadInput(
        f"REGROW_HOME: cannot lock {path} ({error.strerror}). Name a folder of your own on a file "
        "system with locks: NFS needs its lock daemon, and Lustre the mount option flock."
    )


def _is_one_folder(name: str) -> bool:
    return name[:1] not in ("", ".") and "/" not in name and "\0" not in name


class JobFolder:
    """The paths of one job's files under REGROW_HOME."""

    def __init__(self, name: str) -> None:
        if not _is_one_folder(name):  # for a name that has come past `check_name`
            raise BadInput(f"{name!r:.80} is no job's name. Leave out any '/' and a leading '.'.")
        self.name = name
        self.path = home() / "jobs" / name
        self.journal = self.path / "journal.jsonl"
        self.spec = self.path / "job.json"
        self.code = self.path / "code.b64"  # as it was when the last run began
        self.inputs = self.path / "inputs.json"
        self.progress = self.path / "progress.json"
        self.fingerprints = self.path / "fingerprints.json"
        self.curve = self.path / "curve.jsonl"
        self.log = self.path / "workers.log"
        self.controller_log = self.path / "controller.log"
        self.controller_pid = self.path / "controller.pid"
        self.stop_request = self.path / "stop.json"
        self.scale_request = self.path / "scale.json"
        self.unreleased = self.path / "unreleased.json"  # while a run may hold other machines
        self.leader_record = self.path / "post.json"  # while the nodes can be taken over
        self.checkpoints = self.path / "checkpoints"
        self.output = self.path / "output"
        self.nodes = self.path / "nodes"
        # Outside the folder, so that it holds while `--fresh` moves the folder away.
        self.lock = home() / "locks" / name

    @classmethod
    def all(cls) -> list["JobFolder"]:
        """Return the folder of every job that has a journal."""
        names = (path.parent.name for path in sorted(home().glob("jobs/*/journal.jsonl")))
        return [cls(name) for name in names if _is_one_folder(name)]

    @classmethod
    def existing(cls, name: str) -> "JobFolder":
        """Return a job's folder, or raise a `BadInput` that lists the jobs there are."""
        try:
            if (folder := cls(check_name(name))).journal.is_file():
                return folder
        except PermissionError:
            raise BadInput(
                f"REGROW_HOME: {home()} is closed to you. Only its owner can see and control the "
                "jobs there."
            ) from None
        except ValueError:
            pass
        names = ", ".join(folder.name for folder in cls.all())
        known = f"The jobs there are: {names}." if names else "Start one with `regrow run`."
        raise BadInput(f"There is no job named {name!r} under {home()}. {known}")

    def refresh_nfs_cache(self) -> None:
        """Refresh NFS's cache, which may hide for a minute what another machine has put here."""
        with contextlib.suppress(OSError):
            os.close(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))

    @property
    def running(self) -> bool:
        """Whether a controller holds the job's lock."""
        return is_locked(self.lock)
