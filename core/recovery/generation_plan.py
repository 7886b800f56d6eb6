"""Builds what a generation's workers are told: its plan, and torchrun's environment variables."""

from collections.abc import Mapping, Sequence

from regrow.core.common.adapters import PROTECTED
from regrow.core.config.spec import JobSpec
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import decisions, scaling


def plan_for(
    state: JobState,
    spec: JobSpec,
    store: msg.Address,
    output_dir: str,
    retraining: msg.RetrainingOptions,
    addresses: Mapping[str, msg.SnapshotAddress],
) -> msg.GenerationPlan:
    """Return the plan of the generation that has just been started."""
    assert state.started
    progress, health, generation = state.progress, state.health, state.generation
    latest = progress.checkpoint
    keeps_own_batch = spec.elastic and not state.adapter.owns_data_order
    return msg.GenerationPlan(
        job=spec.name,
        run_id=state.started.run_id,
        run_epoch=state.run_epoch,
        generation=generation.number,
        output_dir=output_dir,
        retraining=retraining,
        overrides=scaling.overrides(spec, len(state.members)),
        protected=state.adapter == PROTECTED,
        first_batch=state.elasticity.first_batch if keeps_own_batch else None,
        rendezvous=msg.RendezvousPlan(
            store=store,
            nodes=len(state.members),
            procs_per_node=generation.procs_per_node,
            attempt=generation.number - state.first_generation,
            max_restarts=spec.recovery.max_restarts,
            after_pause=state.elasticity.resize is not None,
        ),
        restore=msg.RestorePlan(
            start_from=progress.start_from,
            recorded_step=progress.saved_step if progress.own_steps else progress.step,
            began_fresh=state.began_fresh,
            donors=[addresses[node] for node in state.live_donors()],
            trusted_from=progress.trusted_from,
        ),
        checkpoint=msg.CheckpointPlan(
            spec=spec.checkpoints,
            final_save_seconds=decisions.final_save_seconds(state, spec),
            disks_persist=spec.provider.traits.keeps_disks,
            latest_step=progress.saved_step,
            latest_time=latest.time if latest else None,
            latest_seconds=latest.seconds if latest else None,
            run_began=state.started.time,
            incidents=state.incidents.count - state.incidents.count_before_run,
        ),
        checks=msg.ChecksPlan(
            dispute=health.dispute,
            skipped_steps=list(health.skipped_steps),
            audit_budget=spec.health.audit_budget if health.deterministic else 0.0,
            shared_machine=not spec.own_machines,
        ),
    )


def encode_new_addresses(
    known: Sequence[msg.SnapshotAddress], now: Sequence[msg.SnapshotAddress]
) -> str:
    """Encode the snapshot addresses that differ from those that a node knows, one a line."""
    return "\n".join(
        f"{at} {one.node} {one.host} {one.port}"
        for at, one in enumerate(now)
        if at >= len(known) or known[at] is not one
    )


def apply_new_addresses(
    known: Sequence[msg.SnapshotAddress], command: msg.Assign
) -> list[msg.SnapshotAddress]:
    """Return all snapshot addresses by node rank, from the known ones and the command's changes."""
    new = {
        int(at): msg.SnapshotAddress(node=node, host=host, port=int(port))
        for at, node, host, port in map(str.split, command.new_snapshot_addresses.splitlines())
    }
    return [new.get(at) or known[at] for at in range(command.plan.rendezvous.nodes)]


def standby_environment(nodes: int, procs_per_node: int, local_rank: int) -> dict[str, str]:
    """The torchrun variables that are known before a worker has a rank."""
    values = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": procs_per_node,
        "WORLD_SIZE": nodes * procs_per_node,
        "ROLE_WORLD_SIZE": nodes * procs_per_node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
    }
    return {name: str(value) for name, value in values.items()}


def environment(plan: msg.GenerationPlan, node_rank: int, local_rank: int) -> dict[str, str]:
    """The torchrun variables of one rank."""
    rank = node_rank * plan.rendezvous.procs_per_node + local_rank
    values = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": node_rank,
        "MASTER_ADDR": plan.rendezvous.store.host,
        "MASTER_PORT": plan.rendezvous.store.port,
        "TORCHELASTIC_RUN_ID": plan.run_id,
        "TORCHELASTIC_RESTART_COUNT": plan.rendezvous.attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.rendezvous.max_restarts,
        # The first node's agent already serves the store, so rank 0 must not try to.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **{f"REGROW_{key.upper()}": value for key, value in plan.overrides if value},
    }
    if plan.restore.recorded_step or plan.restore.start_from:
        values[msg.RESUMING_VARIABLE] = 1
    known = standby_environment(plan.rendezvous.nodes, plan.rendezvous.procs_per_node, local_rank)
    return known | {name: str(value) for name, value in values.items()}


def stable_environment(variables: dict[str, str]) -> dict[str, str]:
    """The variables that a rank keeps in the next generation, if it stays on its node."""
    changing = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return {name: value for name, value in variables.items() if name not in changing}
