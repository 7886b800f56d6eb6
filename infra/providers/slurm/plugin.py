"""The Slurm provider's plugin, with the checks that run before a job starts."""

import contextlib
import shutil
import socket

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.providers.slurm import SlurmSpec, limit_minutes
from regrow.core.config.spec import JobSpec
from regrow.core.providers import slurm
from regrow.core.providers.slurm import SlurmJob
from regrow.core.recovery import scaling
from regrow.infra.providers.base import ProviderError, ProviderPlugin, require_own_address
from regrow.infra.providers.slurm import launching
from regrow.infra.providers.slurm.batch import TRANSIENT_REFUSAL
from regrow.infra.providers.slurm.client import COMMANDS, SlurmClient, SlurmHost, SlurmRefused
from regrow.infra.providers.slurm.provider import SlurmProvider
from regrow.infra.system import network

_HOSTS_TO_TRY = 3


def check(spec: JobSpec) -> JobSpec:
    """Refuse what Slurm cannot run. Returns the job with its allocation mode and its address."""
    section = spec.provider
    assert isinstance(section, SlurmSpec)
    if missing := [command for command in COMMANDS if not shutil.which(command)]:
        raise BadInput(
            f"provider is slurm, but {missing[0]} is not on PATH. Run the job on a login node or "
            "in a batch job, or load Slurm's module."
        )
    client = SlurmClient()
    try:
        job = _allocation(spec, section, client)
        hosts = client.hosts(names=job.hosts) if job else _check_batch(section, client)
    except ProviderError as error:
        raise BadInput(f"provider is slurm: {error}") from None
    if (least := scaling.sizes(spec)[0]) > len(hosts) and (job or section.exclusive):
        where = f"Slurm job {job.id}" if job else "its partition"
        other = "set provider.use_allocation to false" if job else "name another provider.partition"
        raise BadInput(
            f"nodes: the job needs {least}, and {where} has {count(len(hosts), 'node')}. Ask for "
            f"fewer, or {other}."
        )
    found = {"use_allocation": job is not None, "controller_host": _address(section, hosts)}
    return spec.model_copy(update={"provider": section.model_copy(update=found)})


def _allocation(spec: JobSpec, section: SlurmSpec, client: SlurmClient) -> SlurmJob | None:
    if not client.own_job:
        if section.use_allocation:
            raise BadInput(
                "provider.use_allocation is true, but SLURM_JOB_ID is not set. Run the job under "
                "sbatch or salloc, or remove the key."
            )
        return None
    job = client.jobs().get(client.own_job)
    if not (job and job.placed):
        raise BadInput(
            f"SLURM_JOB_ID is {client.own_job!r}, and you have no such job running. Unset it, or "
            "get a new allocation."
        )
    return job if slurm.is_node_allocation(job, spec, section) else None


def _check_batch(section: SlurmSpec, client: SlurmClient) -> dict[str, SlurmHost]:
    """Returns the machines of the partition."""
    flags = launching.batch_flags(section)
    try:
        client.run("sbatch", "--test-only", *flags, script="#!/bin/sh\n")
    except SlurmRefused as error:
        if not TRANSIENT_REFUSAL.search(str(error)):
            raise BadInput(
                f"provider: Slurm refuses `sbatch {' '.join(section.flags)}`: {error}. Check the "
                "partition, account, gres, time_limit and sbatch_flags."
            ) from None
    rows = [line.split() for line in client.run("sinfo", "-ha", "--format=%P %l").splitlines()]
    limits = {name.rstrip("*"): limit for name, limit in rows}
    default = [name.rstrip("*") for name, _ in rows if name.endswith("*")]
    named = section.partition or client.environment.get("SBATCH_PARTITION")
    partitions = [one for one in (named.split(",") if named else default) if one in limits]
    # A QOS may lift the partition's limit.
    if section.time_limit and partitions and not any(one.startswith("--qos=") for one in flags):
        _check_limit(section.time_limit, {one: limits[one] for one in partitions})
    return client.hosts(partitions=",".join(partitions))


def _check_limit(wanted: str, limits: dict[str, str]) -> None:
    """Slurm would take such a job, and leave it pending for ever."""
    for limit in limits.values():
        whole = f"0:{limit}" if limit.count(":") == 1 else limit
        if not limit[:1].isdecimal() or limit_minutes(whole) >= limit_minutes(wanted):
            return
    allowed = ", ".join(f"{name} allows {limit}" for name, limit in limits.items())
    raise BadInput(
        f"provider.time_limit: {wanted} is too long, as the partition {allowed}. Lower it: the "
        "job goes on in new allocations."
    )


def _address(section: SlurmSpec, hosts: dict[str, SlurmHost]) -> str:
    if section.controller_host:
        require_own_address(section.controller_host)
        return section.controller_host
    # This machine may be one of them, and its own name often stands for loopback.
    here = socket.gethostname().partition(".")[0]
    others = [host.address for name, host in hosts.items() if name != here]
    for address in [*others[:_HOSTS_TO_TRY], socket.gethostname()]:
        with contextlib.suppress(OSError):
            return network.address_towards(address)
    raise BadInput(
        "provider.controller_host is required, as the names of Slurm's nodes cannot be looked up "
        "here. Name the IPv4 address at which they reach this machine."
    )


PLUGIN = ProviderPlugin(
    open=lambda spec, folder, removal_reasons, _: SlurmProvider(spec, folder, removal_reasons),
    check=check,
)
