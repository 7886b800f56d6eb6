"""Starting `regrow launch` several times, each as if on a node of its own."""

import json
import socket

from harness import ENDLESS, PATIENCE_SECONDS, wait_for


def rendezvous_flags(nodes, host="localhost"):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return ["--nnodes", str(nodes), "--rdzv-backend=c10d", f"--rdzv-endpoint={host}:{port}"]


def trainer(site, options=ENDLESS):
    job = site.trainer(options)
    words = json.loads((site.folder / "job.yaml").read_text())["command"]
    return job, ["--name", job.name, *words]


def start_host(job, *words):
    job.process = job.site.start("launch", *words)
    wait_for(lambda: job.events() or job.process.poll() is not None)


def codes(launchers):
    return [one.wait(PATIENCE_SECONDS) for one in launchers]
