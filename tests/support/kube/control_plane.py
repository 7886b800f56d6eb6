"""A real etcd, API server, scheduler and controller manager, on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from harness import wait_for

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "regrow-kubernetes/bin")
PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager")


def find(program):
    return shutil.which(program, path=f"{CACHE}:{os.environ['PATH']}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.authority = folder / "certificates/apiserver.crt"
        self._token = secrets.token_hex(16)
        self._processes = []

    def start(self):
        self.port, client, peer = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self._etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self._run(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        (self.folder / "accounts.key").write_bytes(
            rsa.generate_private_key(65537, 2048).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self.start_server(self.port)
        self.admin = self.client(self.port)
        admin = self.kubeconfig(self.folder / "admin.json", self._token, "default")
        common = [f"--kubeconfig={admin}", "--secure-port=0", "--leader-elect=false"]
        self._run("kube-scheduler", *common)
        self._run(
            "kube-controller-manager",
            *common,
            "--controllers=garbagecollector,resourcequota,serviceaccount,job,nodelifecycle",
            "--node-monitor-grace-period=24h",  # no kubelet sends heartbeats
            "--kube-api-qps=200",
        )

    def start_server(self, port):
        server = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.authority.parent}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=regrow-tests",
            f"--service-account-key-file={self.folder}/accounts.key",
            f"--service-account-signing-key-file={self.folder}/accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",
        )

        def is_ready():
            assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
            with contextlib.suppress(OSError, httpx.HTTPError), self.client(port) as client:
                return client.get("/readyz").is_success

        wait_for(is_ready, "the API server")
        return server

    def client(self, port):
        return httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            verify=ssl.create_default_context(cafile=self.authority),
            headers={"Authorization": f"Bearer {self._token}"},
            trust_env=False,
            timeout=60,
        )

    def kubeconfig(self, path, token, namespace, port=None):
        server = f"https://127.0.0.1:{port or self.port}"
        cluster = {"server": server, "certificate-authority": str(self.authority)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.write_text(json.dumps(config))
        return path

    def stop(self):
        for process in reversed(self._processes):
            process.send_signal(signal.SIGKILL)
            process.wait()

    def _run(self, program, *flags):
        with (self.folder / f"{program}.log").open("a") as log:
            words = [find(program), *flags]
            self._processes.append(subprocess.Popen(words, stdout=log, stderr=log, env={}))
        return self._processes[-1]
