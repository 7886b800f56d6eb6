"""Talks to a real Prefect server as its UI does, and starts `regrow serve`."""

import re
from datetime import UTC, datetime, timedelta

import httpx

from harness import ROOT, wait_for


class Server:
    def __init__(self, api):
        self.api = api

    def __call__(self, path, body=None):
        method = "GET" if body is None else "POST"

        def answered():
            # With 503 the server says that SQLite is busy, and its own client then asks again too.
            reply = httpx.request(
                method, f"{self.api}/{path}", json=body, trust_env=False, timeout=60
            )
            return reply.status_code != 503 and reply

        return wait_for(answered, "the server").raise_for_status().json()

    def start(self, deployment, **parameters):
        found = self(f"deployments/name/{deployment}")["id"]
        return self(f"deployments/{found}/create_flow_run", {"parameters": parameters})["id"]

    def cancel(self, job):
        """As the button in the UI does."""
        run = job.values("flow_linked", "url")[-1].rpartition("/")[2]
        self(f"flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
        return run

    def end_of(self, run):
        def final():
            state = self(f"flow_runs/{run}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED") and state

        return wait_for(final, "the run's end")

    def events(self, job):
        query = {"resource": {"id": [f"regrow.job.{job}"]}, "order": "ASC"}
        return self("events/filter", {"filter": query})["events"]


def serve(site):
    process = site.start("serve")
    text = site.folder / "terminal.txt"
    wait_for(lambda: process.poll() is None and "started!" in text.read_text(), "the worker")
    return process, Server(re.search(r"Prefect UI: (.*)/v2", text.read_text())[1] + "/api")


def in_the_documents(title):
    return re.search(
        rf"{title}.*?```json\n(.*?)```", (ROOT / "docs/reference/prefect.md").read_text(), re.DOTALL
    )[1]


STUBBORN = """
import os, pathlib, signal, subprocess, threading, torch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 1000"], start_new_session=True)
batches = iter(torch.utils.data.DataLoader(torch.ones(100, 10), num_workers=1))
next(batches)
pathlib.Path("ready").touch()
threading.Event().wait()
"""


def run_of(job):
    return job.values("flow_linked", "url")[-1].rpartition("/")[2]


def state_of(server, job):
    return server(f"flow_runs/{run_of(job)}")["state"]["type"]


def suspend(server, job, seconds):
    timeout = (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
    details = {"pause_timeout": timeout, "pause_reschedule": True}
    state = {"type": "PAUSED", "name": "Suspended", "state_details": details}
    server(f"flow_runs/{run_of(job)}/set_state", {"state": state, "force": True})
