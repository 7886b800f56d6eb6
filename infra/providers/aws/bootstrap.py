"""Runs on an AWS machine before Regrow is there, and installs the build that a node config names.

It is copied into the boot script, so it imports nothing of Regrow's, and must stay small. On
HyperPod it outlives the job, and serves the jobs of other releases too.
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
SITE_PACKAGES = (
    "import site,sys;assert sys.version_info>=(3,11),sys.version;print(site.getsitepackages())"
)


class Bootstrap:
    """Reads this machine's node config from S3, and runs an agent for it."""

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
        """Return None if there is no such key, and `otherwise` if S3 does not answer."""
        try:
            return json.load(self.s3.get_object(**self.at(key))["Body"])
        except self.s3.exceptions.NoSuchKey:
            return None
        except Exception as error:  # noqa: BLE001
            print(f"regrow: cannot read {key}: {error}")
            return otherwise

    def install(self, node_config: Any, folder: Path) -> None:
        """Make a virtual environment that also sees the image's packages, and changes none."""
        shutil.rmtree(folder, ignore_errors=True)
        try:
            image_paths = self.run([node_config["python"], "-c", SITE_PACKAGES]).strip()
        except (OSError, subprocess.SubprocessError):
            raise RuntimeError(f"`python` is {node_config['python']}, not Python 3.11+") from None
        self.run([node_config["python"], "-m", "venv", "--without-pip", str(folder / "venv")])
        [packages] = folder.glob("venv/lib/*/site-packages")
        (packages / "image.pth").write_text(f"import site;list(map(site.addsitedir,{image_paths}))")
        self.s3.download_file(**self.at(node_config["build"]), Filename=str(folder / "build.whl"))
        zipfile.ZipFile(folder / "build.whl").extractall(packages)
        self.run([str(folder / "venv/bin/python"), *PIP, *node_config["requires"]])
        (folder / "ticket.json").write_text(json.dumps(node_config))

    def serve(self, key: str, node_config: Any) -> None:
        """Install and run one node. If it ends by itself, upload its log."""
        folder = self.base / "jobs" / node_config["id"]
        try:
            if self.config.get("failure"):
                raise RuntimeError(self.config["failure"])
            if not (folder / "ticket.json").exists():  # or the machine has been rebooted
                self.install(node_config, folder)
            self.run_agent(key, node_config, folder)
        except Exception as error:  # noqa: BLE001
            print(f"regrow: {error}")
        if not self.leaving:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(Exception):
                self.s3.delete_object(**self.at(node_config["at_work"]))
                if self.read(key, node_config) == node_config:
                    log = (self.base / "boot.log").read_bytes()[-(2**18) :]
                    self.s3.put_object(**self.at(node_config["log"]), Body=log)

    def run_agent(self, key: str, node_config: Any, folder: Path) -> None:
        """Run the agent. Once its config is deleted, it is told to save and exit."""
        python = str(folder / "venv/bin/python")
        module = node_config.get("module") or ".".join(UNNAMED_MODULE)
        agent = subprocess.Popen([python, "-P", "-u", "-m", module, str(folder)])
        while (
            agent.poll() is None and not self.leaving and self.read(key, node_config) == node_config
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(POLL_SECONDS)
        agent.terminate()
        agent.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            agent.wait(SAVE_SECONDS)
        agent.kill()

    def serve_one(self, key: str) -> None:
        """On EC2: serve the one config for which the instance was launched."""
        deadline = time.monotonic() + self.config["seconds"]
        while (node_config := self.read(key, False)) is False and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if node_config:
            self.serve(key, node_config)

    def serve_all(self, key: str, ready: str) -> None:
        """On HyperPod: serve one config after another, and report being idle in between."""
        served, announced = None, 0.0
        while not self.leaving:
            node_config = self.read(key, False)
            if node_config and node_config != served:
                os.truncate(self.base / "boot.log", 0)
                self.serve(key, node_config)
                served, announced = node_config, 0.0
            elif node_config is None and time.time() > announced + READY_SECONDS:
                with contextlib.suppress(Exception):
                    self.s3.put_object(**self.at(ready), Body=b"")
                    announced = time.time()
            time.sleep(POLL_SECONDS)


def main() -> None:
    """Serve this machine as the boot script's arguments say."""
    config = {**json.loads(sys.argv[2]), "failure": sys.argv[3]}
    machine = Bootstrap(Path(sys.argv[1]), config)
    signal.signal(signal.SIGTERM, lambda *_: setattr(machine, "leaving", True))
    if "ticket" in config:
        machine.serve_one(config["ticket"])
    else:
        name = sys.argv[4]
        machine.serve_all(f"{config['tickets']}/{name}", f"{config['ready']}/{name}")


if __name__ == "__main__":
    main()
