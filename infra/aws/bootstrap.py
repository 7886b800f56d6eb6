"""Runs on an AWS machine before Regrow is there: installs the build that a ticket names.

It is copied into the boot script, so it imports nothing of Regrow's, and must stay small. On
HyperPod it outlives the job, and serves the tickets of later releases too.
"""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

POLL_SECONDS = 2
READY_SECONDS = 20
SAVE_SECONDS = 900
# A path in the builds of the releases that named no module, and not in this one.
UNNAMED_MODULE = ("regrow", "infra", "aws", "node")
PIP = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
ASK = "import site,sys;assert sys.version_info>=(3,11),sys.version;print(site.getsitepackages())"


class Machine:
    def __init__(self, base: Path, config: Any) -> None:
        self.base, self.config, self.leaving = base, config, False
        sys.path.append(str(base / "tools"))
        try:
            boto3 = importlib.import_module("boto3")
        except ImportError:
            self.run([sys.executable, *PIP, "--upgrade", "--target", sys.path[-1], "boto3"])
            importlib.invalidate_caches()
            boto3 = importlib.import_module("boto3")
        self.s3 = boto3.client("s3")

    def run(self, words: list[str]) -> str:
        seconds = self.config["seconds"]
        return subprocess.check_output(words, timeout=seconds, text=True)

    def at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.config["bucket"], "Key": key}

    def read(self, key: str, otherwise: Any) -> Any:
        """`otherwise` if S3 does not say, which must not pass for a ticket's removal."""
        try:
            return json.load(self.s3.get_object(**self.at(key))["Body"])
        except self.s3.exceptions.NoSuchKey:
            return None
        except Exception as error:  # noqa: BLE001
            print(f"regrow: cannot read {key}: {error}")
            return otherwise

    def install(self, ticket: Any, folder: Path) -> None:
        """A virtual environment that also sees the image's packages, and changes none of them."""
        shutil.rmtree(folder, ignore_errors=True)
        try:
            borrowed = self.run([ticket["python"], "-c", ASK]).strip()
        except (OSError, subprocess.SubprocessError):
            raise RuntimeError(f"`python` is {ticket['python']}, not Python 3.11+") from None
        self.run([ticket["python"], "-m", "venv", "--without-pip", str(folder / "venv")])
        [packages] = folder.glob("venv/lib/*/site-packages")
        (packages / "image.pth").write_text(f"import site;list(map(site.addsitedir,{borrowed}))")
        self.s3.download_file(**self.at(ticket["build"]), Filename=str(folder / "build.whl"))
        zipfile.ZipFile(folder / "build.whl").extractall(packages)
        self.run([str(folder / "venv/bin/python"), *PIP, *ticket["requires"]])
        (folder / "ticket.json").write_text(json.dumps(ticket))

    def serve(self, key: str, ticket: Any) -> None:
        folder = self.base / "jobs" / ticket["id"]
        try:
            if self.config.get("failure"):
                raise RuntimeError(self.config["failure"])
            if not (folder / "ticket.json").exists():  # or the machine has been rebooted
                self.install(ticket, folder)
            self.attend(key, ticket, folder)
        except Exception as error:  # noqa: BLE001
            print(f"regrow: {error}")
        if not self.leaving:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(Exception):
                self.s3.delete_object(**self.at(ticket["at_work"]))
                if self.read(key, ticket) == ticket:
                    log = (self.base / "boot.log").read_bytes()[-(2**18) :]
                    self.s3.put_object(**self.at(ticket["log"]), Body=log)

    def attend(self, key: str, ticket: Any, folder: Path) -> None:
        """When the ticket is taken away, the agent is told to save and go."""
        python = str(folder / "venv/bin/python")
        module = ticket.get("module") or ".".join(UNNAMED_MODULE)
        agent = subprocess.Popen([python, "-P", "-u", "-m", module, str(folder)])
        while agent.poll() is None and not self.leaving and self.read(key, ticket) == ticket:
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(POLL_SECONDS)
        agent.terminate()
        agent.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            agent.wait(SAVE_SECONDS)
        agent.kill()

    def serve_one(self, key: str) -> None:
        deadline = time.monotonic() + self.config["seconds"]
        while (ticket := self.read(key, False)) is False and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if ticket:
            self.serve(key, ticket)

    def serve_all(self, key: str, ready: str) -> None:
        served, said = None, 0.0
        while not self.leaving:
            ticket = self.read(key, False)
            if ticket and ticket != served:
                os.truncate(self.base / "boot.log", 0)
                self.serve(key, ticket)
                served, said = ticket, 0.0
            elif ticket is None and time.time() > said + READY_SECONDS:
                with contextlib.suppress(Exception):
                    self.s3.put_object(**self.at(ready), Body=b"")
                    said = time.time()
            time.sleep(POLL_SECONDS)


def main() -> None:
    config = {**json.loads(sys.argv[2]), "failure": sys.argv[3]}
    machine = Machine(Path(sys.argv[1]), config)
    signal.signal(signal.SIGTERM, lambda *_: setattr(machine, "leaving", True))
    if "ticket" in config:
        machine.serve_one(config["ticket"])
    else:
        name = sys.argv[4]
        machine.serve_all(f"{config['tickets']}/{name}", f"{config['ready']}/{name}")


if __name__ == "__main__":
    main()
