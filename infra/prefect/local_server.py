"""Finds the Prefect server that a run reports to: the user's, or one of Regrow's own on loopback.

Run as a module, this is the supervisor process, which starts Regrow's server and ends it when idle.
The supervisor's files are `keeper.lock` and `keeper.pid`.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from regrow.core.common.errors import BadInput, ServerError
from regrow.infra.state.home import (
    JobFolder,
    home,
    is_locked,
    make_folder,
    replace_file,
    serve_lock,
    take_lock,
)
from regrow.infra.system import loopback, mounts, processes

IDLE_SECONDS = 15 * 60
_START_SECONDS = 300.0
_START_ATTEMPTS = 3
_EXIT_SECONDS = 10.0
_QUIET = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}
# Prefect runs these every few seconds, for fleets of workers, on cores that training may need.
_SLOWER_SERVICES = {
    f"PREFECT_SERVER_SERVICES_{name}_LOOP_SECONDS": "60"
    for name in ("LATE_RUNS", "CLEANUP_RECONCILER", "FOREMAN", "REPOSSESSOR")
}


def users_api() -> str | None:
    """Return PREFECT_API_URL, if the user has set it."""
    return os.environ.get("PREFECT_API_URL", "").rstrip("/") or None


def require_users_server() -> None:
    """Refuse to go on if PREFECT_API_URL is set and no server answers there."""
    if (api := users_api()) and not is_reachable(api):
        raise BadInput(
            f"PREFECT_API_URL is {_without_password(api)}, and no server answers there. Start "
            "it, or unset the variable and Regrow starts its own."
        )


def is_reachable(api: str, seconds: float = 10.0) -> bool:
    """Return whether a server answers.

    Nothing secret is sent, so its certificate is not checked.
    """
    try:
        url = f"{_without_password(api)}/health"
        direct = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        return (
            httpx.get(url, timeout=seconds, verify=False, trust_env=not direct).status_code != 404
        )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        return False


def ui_of(api: str) -> str:
    """Return the URL of the UI that belongs to an API."""
    return _without_password(api).removesuffix("/api")


def _without_password(url: str) -> str:
    scheme, slashes, rest = url.partition("://")
    return f"{scheme}{slashes}{rest.rpartition('@')[2]}"


def connect(port: int | None = None) -> str:
    """Point this process at a running server and return its API, before Prefect is imported."""
    if api := users_api():
        return api
    if port and not is_locked(make_folder(_folder(), "REGROW_HOME") / "keeper.lock"):
        replace_file(_folder() / "port", str(port))
    api = start_own()
    if port and urlsplit(api).port != port:
        raise BadInput(
            f"--port {port}: it is taken, or Regrow's server was already running. The server is "
            f"at {ui_of(api)}. Leave --port out, or run `regrow down` and free the port."
        )
    # This process and its children go on calling that port if the server dies.
    loopback.reserve(urlsplit(api).port or 0)
    os.environ.update(_QUIET, PREFECT_API_URL=api, PREFECT_HOME=str(_folder()))
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
    return api


def stop_own() -> bool:
    """Stop Regrow's own server, and return whether it was running."""
    usual = _usual_folder(home())
    return any([_stop(folder) for folder in (usual, *usual.glob("net-*"))])  # noqa: C419


def _stop(folder: Path) -> bool:
    running = [
        one
        for name in ("keeper", "server", "starting")
        if (one := processes.read_pid_file(folder / f"{name}.pid"))
    ]
    everything = [process for one in running for process in processes.with_descendants(one)]
    processes.send_signal(everything, signal.SIGCONT)
    server = processes.read_pid_file(folder / "server.pid")
    supervisors = [one for one in running if one != server]
    processes.send_signal(supervisors or running, signal.SIGTERM)
    if not processes.wait_gone(everything, _EXIT_SECONDS + 2):
        for one in running:
            processes.kill_tree(one)
    return bool(running)


def _folder() -> Path:
    is_supervisor = __name__ == "__main__"
    return Path(os.environ["PREFECT_HOME"]) if is_supervisor else _folder_in(home())


@functools.cache
def _folder_in(root: Path) -> Path:
    """Return the server's folder. Containers can share a home and a host name, but not loopback."""
    usual = _usual_folder(root)
    with contextlib.suppress(OSError):
        if (usual / "network").read_text() != _network() and is_locked(usual / "keeper.lock"):
            return usual / _network()
    return usual


def _network() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"net-{boot}-{Path('/proc/self/ns/net').stat().st_ino}"


def _usual_folder(root: Path) -> Path:
    """Return one folder for each machine that shares the home, since the server is on loopback."""
    return root / "prefect" / (socket.gethostname() if mounts.is_shared(root) else "")


def _database() -> dict[str, str]:
    """Put the database on a local disk, as SQLite's WAL mode is unsafe on a network file system."""
    if not mounts.is_shared(home()):
        return {}
    link = _folder() / "database"
    if not (link.is_dir() and link.stat().st_uid == os.getuid()):
        link.unlink(missing_ok=True)
        lasting = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        link.symlink_to(tempfile.mkdtemp(prefix="regrow-prefect-", dir=lasting))
    url = f"sqlite+aiosqlite:///{link.readlink() / 'prefect.db'}"
    return {"PREFECT_SERVER_DATABASE_CONNECTION_URL": url}


def _pid_file(name: str) -> Path:
    return _folder() / f"{name}.pid"


def _last_port() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int((_folder() / "port").read_text())
    return 0


def start_own() -> str:
    """Start Regrow's own server unless it is running, and return its API."""
    folder = make_folder(_folder(), "REGROW_HOME")
    (folder / "last-used").touch()
    deadline, attempts = time.monotonic() + _START_SECONDS, 0
    supervisor: subprocess.Popen[bytes] | None = None
    while time.monotonic() < deadline:
        if is_locked(folder / "keeper.lock"):
            api = f"http://127.0.0.1:{_last_port()}/api"
            if processes.read_pid_file(_pid_file("server")) and is_reachable(api, 2):
                return api
        elif supervisor is None or supervisor.poll() is not None:
            if (attempts := attempts + 1) > _START_ATTEMPTS:
                break
            supervisor = _spawn_supervisor(folder)
            processes.write_pid_file(
                _pid_file("starting"), supervisor.pid
            )  # `regrow down` may come first
        time.sleep(0.2)
    raise ServerError(f"the Prefect server did not start; see {folder / 'server.log'}")


def _spawn_supervisor(folder: Path) -> subprocess.Popen[bytes]:
    # The server outlives this job, so it gets none of the job's variables, secrets among them.
    kept = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    with (folder / "server.log").open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "regrow.infra.prefect.local_server"],
            cwd=folder,
            env=environment | _QUIET | {"REGROW_HOME": str(home()), "PREFECT_HOME": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o077,
        )


def _listen() -> socket.socket:
    """Listen on the last port if it is free, so that the links to earlier runs keep working."""
    try:
        return loopback.listen(_last_port())
    except OSError:
        return loopback.listen(0)


def _spawn_server(listener: socket.socket) -> subprocess.Popen[bytes]:
    """Start the server on an open socket, so that nobody can take the port while it loads."""
    port = listener.getsockname()[1]
    replace_file(_folder() / "port", str(port))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "regrow.infra.prefect.server_guard", str(listener.fileno())],
        # Prefect would otherwise write its UI into its own package, which may be read-only.
        env={
            **os.environ,
            **_database(),
            **_SLOWER_SERVICES,
            "PREFECT_UI_STATIC_DIRECTORY": str(_folder() / "ui"),
            "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        },
        pass_fds=[listener.fileno()],
        preexec_fn=lambda: processes.on_parent_death(signal.SIGKILL),
    )


def is_wanted(now: float) -> bool:
    """Return whether the server is in use, or was a short while ago."""
    last_used = _folder() / "last-used"
    try:
        if is_locked(serve_lock()) or any(job.running for job in JobFolder.all()):
            last_used.touch()
        return now < last_used.stat().st_mtime + IDLE_SECONDS
    except FileNotFoundError:  # the home has been deleted
        return False


def _supervise() -> None:
    if not (lock := take_lock(_folder() / "keeper.lock", 1.0)):
        return
    with contextlib.suppress(OSError):
        replace_file(_folder() / "network", _network())
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    processes.write_pid_file(_pid_file("keeper"), os.getpid())
    with _listen() as listener:
        server = _spawn_server(listener)
    processes.write_pid_file(_pid_file("server"), server.pid)
    with lock:
        while server.poll() is None and is_wanted(time.time()) and not terminated.wait(0.5):
            pass
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_EXIT_SECONDS)
        server.kill()
        server.wait()


if __name__ == "__main__":
    _supervise()
