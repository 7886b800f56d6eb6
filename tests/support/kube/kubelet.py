"""Stands in for every machine's kubelet: it runs the first container of each bound pod here."""

import base64
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from regrow.infra.system import processes

UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc"]
_OF_THE_IMAGE = ("AWS_", "OMP_", "CUDA_", "PREFECT_", "DO_NOT_TRACK", "LANG", "PYTHON")
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def can_isolate():
    with contextlib.suppress(OSError):
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    return False


class Container:
    def __init__(self, words, environment, folder, cwd, isolated):
        self.log, self._isolated = folder / "log", isolated
        self.deadline = None
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                words,
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._mark = environment["TMPDIR"]

    def terminate(self):
        """Only process 1 gets the signal."""
        with contextlib.suppress(psutil.NoSuchProcess):
            first = self.process.children() if self._isolated else [self.process]
            processes.send_signal(first, signal.SIGTERM)

    def kill(self):
        """With all that it has started, however that has since been reparented."""
        members = processes.with_descendants(self.process)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                members += [process] if process.environ().get("TMPDIR") == self._mark else []
        processes.send_signal(members, signal.SIGKILL)
        return self.process.wait()


class Kubelet:
    """If `isolated`, a container has its own mounts and process ids, and its claims are mounted."""

    def __init__(self, cluster):
        self.isolated = False
        self.reason_for_failures = "Error"  # it has no cgroups to tell it of an OOM kill
        self.containers = {}
        self.claims = cluster.folder / "claims"
        self._cluster = cluster
        self._finished = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_step)
        self._thread.start()

    def stop(self):
        alive = self._thread.is_alive()
        self._stopped.set()
        self._thread.join()
        for container in self.containers.values():
            container.kill()
        assert alive

    def _keep_in_step(self):
        while not self._stopped.wait(0.2):
            pods = {pod["metadata"]["name"]: pod for pod in self._cluster.all("Pod")}
            for name in self.containers.keys() - pods.keys():
                self.containers.pop(name).kill()
            for name, pod in pods.items():
                if pod["spec"].get("nodeName"):
                    self._tend(name, pod)

    def _tend(self, name, pod):
        grace = pod["metadata"].get("deletionGracePeriodSeconds")
        if not (container := self.containers.get(name)):
            if grace is not None:
                self._cluster.delete("Pod", name, gracePeriodSeconds=0)
            elif name not in self._finished:
                self._start(name, pod)
            return
        if grace is not None:
            if container.deadline is None:
                container.terminate()
            container.deadline = min(container.deadline or float("inf"), time.monotonic() + grace)
        if container.process.poll() is not None or time.monotonic() > (container.deadline or 1e99):
            code = self.containers.pop(name).kill()
            ended = {"exitCode": code if code >= 0 else 128 - code, "reason": "Completed"}
            if code:
                ended |= {
                    "reason": self.reason_for_failures,
                    "message": container.log.read_text()[-2048:],
                }
            self._finished.add(name)
            self._report(name, pod, "Failed" if code else "Succeeded", {"terminated": ended})

    def _start(self, name, pod):
        main = pod["spec"]["containers"][0]
        if main["image"] == "missing":
            waiting = {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "missing"'}
            self._finished.add(name)
            self._report(name, pod, "Pending", {"waiting": waiting})
            return
        (folder := self._cluster.folder / "pods" / name).mkdir(parents=True)
        environment = {k: v for k, v in os.environ.items() if k.startswith(_OF_THE_IMAGE)}
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._cluster.plane.port),
        }
        environment |= {one["name"]: self._value(pod, one) for one in main.get("env", [])}
        if None in environment.values():  # its Secret has been collected, and it is next
            folder.rmdir()
            return
        words, cwd = [*main["command"], *main.get("args", [])], main.get("workingDir", folder)
        if self.isolated:
            steps = [*self._mounts(pod, main), ["cd", str(cwd)], ["exec", *words]]
            words, cwd = [*UNSHARE, "sh", "-ec", "\n".join(map(shlex.join, steps))], folder
        self._report(name, pod, "Running", {"running": {}})
        self.containers[name] = Container(words, environment, folder, cwd, self.isolated)

    def _value(self, pod, variable):
        source = variable.get("valueFrom", {})
        if key := source.get("secretKeyRef"):
            secret = self._cluster.get("Secret", key["name"])
            return secret and base64.b64decode(secret["data"][key["key"]]).decode()
        if field := source.get("fieldRef"):
            label = field["fieldPath"].partition("['")[2].removesuffix("']")
            return pod["metadata"]["labels"][label] if label else pod["metadata"]["name"]
        return variable.get("value", "")

    def _mounts(self, pod, main):
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        for mount in main.get("volumeMounts", []):
            if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
                yield ["mount", "--bind", str(self.claims / claim["claimName"]), mount["mountPath"]]
            elif mount["mountPath"] == _ACCOUNT:
                yield ["mount", "-t", "tmpfs", "tmpfs", "/var/run/"]
                yield ["mkdir", "-p", _ACCOUNT]
                yield ["cp", "-rT", str(self._account(pod)), _ACCOUNT]

    def _account(self, pod):
        cluster, name = self._cluster, pod["spec"]["serviceAccountName"]
        (folder := cluster.folder / "accounts" / name).mkdir(parents=True, exist_ok=True)
        token = cluster.create("ServiceAccount", {"spec": {}}, f"{name}/token")["status"]["token"]
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(cluster.namespace)
        (folder / "ca.crt").write_bytes(cluster.plane.authority.read_bytes())
        return folder

    def _report(self, name, pod, phase, state):
        main = pod["spec"]["containers"][0]
        one = {"name": main["name"], "image": main["image"], "state": state}
        status = {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": [one]}
        self._cluster.patch("Pod", f"{name}/status", {"status": status})
