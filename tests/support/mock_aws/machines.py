"""A mocked instance's machine: a folder that stands for its disk, and a process group."""

import contextlib
import os
import signal
import subprocess
import threading

import psutil

_SHIMS = {
    "shutdown": 'touch "$REGROW_NODE_ROOT/off"',
    "systemctl": """[ "$1" != enable ] || touch "$REGROW_NODE_ROOT/enabled-${!#}" """,
}
_FOLDERS = (
    "bin",
    "var/lib/cloud/scripts/per-boot",
    "etc/systemd/system",
    "sys/devices/virtual/dmi/id",
)


class Machines:
    def __init__(self, folder, credentials, metadata_url):
        self.enabled = True
        self._folder, self._credentials, self._metadata_url = folder, credentials, metadata_url
        self._processes, self._ended = {}, set()
        self._lock = threading.RLock()

    def root(self, instance):
        root = self._folder / "machines" / instance
        if not root.exists():
            for name in _FOLDERS:
                (root / name).mkdir(parents=True)
            (root / _FOLDERS[-1] / "board_asset_tag").write_text(f"{instance}\n")
            for name, line in _SHIMS.items():
                (root / "bin" / name).write_text(f"#!/bin/bash\n{line}\n")
                (root / "bin" / name).chmod(0o755)
        return root

    def run(self, instance, script, then=lambda code: None):
        """With an instance role, and nothing of the controller's environment."""
        with self._lock:
            if not self.enabled or instance in self._ended:
                return
            root = self.root(instance)
            # REGROW_HOME only marks the processes, for the check that none is left.
            marks = {"REGROW_NODE_ROOT": str(root), "REGROW_HOME": str(self._folder / "home")}
            names = ("AWS_MAX_ATTEMPTS", "LD_LIBRARY_PATH")
            kept = {name: os.environ[name] for name in names if name in os.environ}
            kept["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = f"{self._metadata_url}/{instance}"
            place = {"PATH": f"{root}/bin:/usr/bin:/bin", "HOME": str(root), "PIP_NO_INDEX": "1"}
            # pip would spend 2 s on the tests' own packages. It reads "0" as "do not warn".
            place["PIP_NO_WARN_CONFLICTS"] = "0"
            with (root / "console").open("ab") as console:
                process = self._processes[instance] = subprocess.Popen(
                    ["bash", script],
                    cwd=root,
                    env={**self._credentials, **marks, **kept, **place, "CUDA_VISIBLE_DEVICES": ""},
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                    start_new_session=True,
                )
        threading.Thread(target=lambda: then(process.wait()), daemon=True).start()

    def signal(self, instance, number):
        with contextlib.suppress(KeyError, ProcessLookupError):
            os.killpg(self._processes[instance].pid, number)

    def halt(self, instance):
        with self._lock:
            if process := self._processes.get(instance):
                family = []
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = psutil.Process(process.pid).children(recursive=True)
                self.signal(instance, signal.SIGKILL)
                for one in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        one.kill()
                self._processes.pop(instance).wait()

    def end(self, instance):
        with self._lock:
            self._ended.add(instance)
            self.halt(instance)

    def close(self):
        self.enabled = False
        for instance in list(self._processes):
            self.end(instance)
