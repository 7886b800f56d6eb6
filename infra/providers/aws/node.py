"""On an AWS machine, once Regrow is installed: fetch the code, run `setup`, become the agent."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Mapping
from importlib import invalidate_caches, metadata
from pathlib import Path

from regrow.core.config.recipe_spec import RECIPE_LIBRARIES
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.infra.agent.startup import become_agent, run
from regrow.infra.providers import bundle
from regrow.infra.providers.aws.node_config import AwsNodeConfig
from regrow.infra.storage.s3 import S3ObjectStore
from regrow.infra.system.aws_account import ERRORS, AwsAccount, describe

_OLDEST_TORCH = (2, 11)


def main(folder: Path) -> None:
    """Set the node up in the folder that the bootstrap has prepared, and become its agent."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("regrow: the node was given back"))
    node_config = AwsNodeConfig.model_validate_json((folder / "ticket.json").read_bytes())
    spec = node_config.spec.model_copy(update={"workdir": str(folder / "code")})
    account, tools = AwsAccount(spec), folder / "venv/bin"
    bucket = S3ObjectStore(account, f"s3://{node_config.bucket}")
    image_tools = Path(shutil.which(spec.python) or spec.python).parent
    path = spec.env.get("PATH", os.environ["PATH"])
    environment = {**os.environ, **spec.env, "PATH": f"{tools}:{image_tools}:{path}"}
    environment["VIRTUAL_ENV"] = str(tools.parent)
    if not (done := folder / "set-up").exists():  # or the machine has been rebooted
        bucket.download(node_config.code, folder / "code.zip")
        bundle.extract(folder / "code.zip", Path(spec.workdir))
        _write_pip(tools)
        limit = spec.recovery.join_timeout
        if spec.setup:
            run("setup", ["bash", "-ec", spec.setup], spec.workdir, environment, limit)
        if missing := missing_libraries(node_config.torch, RECIPE_LIBRARIES if spec.recipe else {}):
            run("pip", [str(tools / "pip"), "install", *missing], spec.workdir, environment, limit)
        done.touch()
    secret = account.client("ssm").get_parameter(
        Name=node_config.token_parameter, WithDecryption=True
    )
    token = secret["Parameter"]["Value"]
    controller = ControllerEndpoint(
        url=node_config.url,
        certificate=node_config.certificate,
        token=token,
        epoch=node_config.epoch,
    )
    bucket.write(node_config.at_work, b"")
    become_agent(node_config.node, controller, spec, folder / "scratch", environment)


def _write_pip(tools: Path) -> None:
    """The image's own `pip` would install into the image's Python."""
    for name in ("pip", "pip3"):
        (tools / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m pip "$@"\n')
        (tools / name).chmod(0o755)


def missing_libraries(torch_version: str, extra: Mapping[str, object]) -> list[str]:
    """Return the requirements that pip must still install on this machine.

    An old torch is not upgraded, as the new one might not fit the image's CUDA driver.
    """
    invalidate_caches()
    wanted = {"numpy": "numpy", "torch": f"torch=={torch_version}"}
    wanted |= {name: f"{name}>={oldest}" for name, oldest in extra.items()}
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in wanted}
    if (torch := found["torch"]) and tuple(map(int, torch.version.split(".")[:2])) < _OLDEST_TORCH:
        sys.exit(
            f"regrow: this node has torch {torch.version}, and Regrow needs 2.11 or later. "
            "Install that in `setup`, or name another image or `python`"
        )
    return [wanted[name] for name, installed in found.items() if installed is None]


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ERRORS as failure:
        sys.exit(f"regrow: {describe(failure)}")
