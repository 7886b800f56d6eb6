"""What a generation's workers are told: the plan, and torchrun's environment variables."""

from collections.abc import Mapping, Sequence

from regrow.core import recovery, scaling
from regrow.core.messages import Address, Assign, Plan, Retraining, Vault
from regrow.core.spec import JobSpec
from regrow.core.state import JobState


def plan_for(
    state: JobState,
    spec: JobSpec,
    store: Address,
    output_dir: str,
    retraining: Retraining,
    vaults: Mapping[str, Vault],
) -> Plan:
    assert state.started
    saved = state.checkpoint.step if state.checkpoint else 0
    return Plan(
        job=spec.name,
        run_id=state.started.run_id,
        epoch=state.epoch,
        generation=state.generation.number,
        attempt=state.generation.number - state.first_generation,
        nodes=len(state.members),
        procs_per_node=state.generation.procs_per_node,
        max_restarts=spec.recovery.max_restarts,
        store=store,
        output_dir=output_dir,
        checkpoints=spec.checkpoints,
        start_from=state.start_from,
        recorded_step=saved if state.own_steps else state.step,
        checkpoint_time=state.checkpoint.time if state.checkpoint else None,
        redo_step=state.redo_step,
        retraining=retraining,
        planned=state.resize is not None,
        dispute=state.dispute,
        skipped_steps=list(state.skipped_steps),
        audit_budget=spec.health.audit_budget if state.comparable else 0.0,
        shared_machine=not spec.own_machines,
        overrides=scaling.overrides(spec, len(state.members)),
        first_batch=state.first_batch if spec.elastic and not state.resilient else None,
        began_fresh=state.began_fresh,
        save_seconds=recovery.save_seconds(state, spec),
        disks_last=spec.provider.kind in ("local", "slurm", "launch"),
        checkpoint_step=state.checkpoint.step if state.checkpoint else 0,
        checkpoint_seconds=state.checkpoint.seconds if state.checkpoint else None,
        began=state.started.time,
        incidents=state.incidents - state.incidents_before,
        donors=[vaults[node] for node in state.live_donors()],
        trusted_from=state.trusted_from,
    )


def new_vaults(known: Sequence[Vault], now: Sequence[Vault]) -> str:
    return "\n".join(
        f"{at} {one.node} {one.host} {one.port}"
        for at, one in enumerate(now)
        if at >= len(known) or known[at] is not one
    )


def vaults_after(known: Sequence[Vault], order: Assign) -> list[Vault]:
    new = {
        int(at): Vault(node=node, host=host, port=int(port))
        for at, node, host, port in map(str.split, order.vaults.splitlines())
    }
    return [new.get(at) or known[at] for at in range(order.plan.nodes)]


def standby_environment(nodes: int, procs_per_node: int, local_rank: int) -> dict[str, str]:
    """What is known before a worker has a rank."""
    values = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": procs_per_node,
        "WORLD_SIZE": nodes * procs_per_node,
        "ROLE_WORLD_SIZE": nodes * procs_per_node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
    }
    return {name: str(value) for name, value in values.items()}


def environment(plan: Plan, node_rank: int, local_rank: int) -> dict[str, str]:
    rank = node_rank * plan.procs_per_node + local_rank
    values = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": node_rank,
        "MASTER_ADDR": plan.store.host,
        "MASTER_PORT": plan.store.port,
        "TORCHELASTIC_RUN_ID": plan.run_id,
        "TORCHELASTIC_RESTART_COUNT": plan.attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts,
        # The first node's agent already serves the store, so rank 0 must not try to.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **{f"REGROW_{key.upper()}": value for key, value in plan.overrides if value},
    }
    known = standby_environment(plan.nodes, plan.procs_per_node, local_rank)
    return known | {name: str(value) for name, value in values.items()}


def lasting(variables: dict[str, str]) -> dict[str, str]:
    """Those that a rank keeps in the next generation, if it stays on its node."""
    passing = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return {name: value for name, value in variables.items() if name not in passing}
