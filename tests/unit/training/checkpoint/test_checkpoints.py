import json
import math
import signal
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import trainer
from harness import FIXTURES, assert_same, in_child
from regrow.core.checkpoint.layout import Fence, Fenced
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.common.errors import BadInput, StateLost
from regrow.core.config.spec import CheckpointSpec
from regrow.core.protocol.messages import CheckpointPlan, GenerationPlan, RendezvousPlan
from regrow.training.app_state.objects import AppState
from regrow.training.app_state.validation import StateMismatch
from regrow.training.checkpoint import restorer
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.checkpoint.disk.async_writer import AsyncCheckpointWriter
from regrow.training.checkpoint.storage_tiers import StorageTiers
from regrow.training.distributed.transfer import StoreExchange
from regrow.training.state.encoding import decode, encode
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata, SnapshotRef
from saving import FENCE, save_and_die, snapshot_at, store_in


def load(app_state, snapshot):
    app_state.require_compatible(snapshot.described())
    app_state.load(snapshot.metadata, snapshot.tensors)


def plan_in(folder, **checkpoint):
    policy = CheckpointSpec(path=str(folder), every="1 step", keep=1)
    return GenerationPlan.model_construct(
        job="job",
        run_id="run",
        run_epoch=1,
        generation=1,
        rendezvous=RendezvousPlan.model_construct(nodes=1, procs_per_node=1, attempt=0),
        checkpoint=CheckpointPlan(spec=policy, **checkpoint),
    )


def test_a_kill_at_any_stage_of_a_save_leaves_a_whole_checkpoint_and_no_obstacle(tmp_path):
    survivors = []
    for stage in range(1, 200):
        checkpoints = store_in(tmp_path / str(stage))
        checkpoints.save(snapshot_at(1), lambda: FENCE)
        code = in_child(save_and_die, checkpoints.root, 2, stage)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        loaded = [checkpoint_folder.load(folder) for folder in checkpoints.folders().values()]
        assert_same(loaded[0].tensors, snapshot_at(loaded[0].step).tensors)
        survivors.append(loaded[0].step)
        checkpoints.save(snapshot_at(2), lambda: FENCE)
        checkpoints.save(snapshot_at(3), lambda: FENCE)
        assert {path.name for path in checkpoints.root.iterdir()} == {".fence", "step-00000003"}
    assert code == 0
    assert set(survivors) == {1, 2}


def test_a_background_save_holds_the_values_of_its_step_and_holds_up_no_step(tmp_path):
    reports, slow = [], threading.Event()
    writer = AsyncCheckpointWriter(plan_in(tmp_path, latest_time=0.0), reports.append)
    save = writer.store.save
    writer.store.save = lambda *arguments: slow.wait() and save(*arguments)
    for step in range(1, 20):
        live = snapshot_at(step)
        writer.after_step(live)
        live.tensors["model.weight"].fill_(-1)
    slow.set()
    writer.wait()
    assert len(reports) <= 2
    assert_same(checkpoint_folder.load(Path(reports[-1].path)).tensors, snapshot_at(19).tensors)


def test_a_step_is_saved_again_only_if_its_data_has_changed(tmp_path):
    checkpoints = store_in(tmp_path)
    for schedule in ({}, {}, {"seed": 1}):
        folder = checkpoints.save(snapshot_at(1).with_metadata(schedule=schedule), lambda: FENCE)
    assert checkpoint_folder.load(folder).metadata.schedule == {"seed": 1}
    assert len(list(tmp_path.glob("set-aside/*"))) == 1


def test_a_writer_that_was_replaced_cannot_commit(tmp_path):
    checkpoints = store_in(tmp_path)

    def replaced_while_writing():
        if list(tmp_path.glob(".partial-*/regrow.json")):
            checkpoints.raise_fence(Fence(epoch=1, generation=2))
        return FENCE

    with pytest.raises(Fenced):
        checkpoints.save(snapshot_at(1), replaced_while_writing)
    assert checkpoints.folders() == {}


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.json", "regrow.json"])
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_any_damage_is_noticed_and_with_nothing_else_left_it_is_an_error(tmp_path, name, harm):
    checkpoints = store_in(tmp_path)
    path = checkpoints.save(snapshot_at(5), lambda: FENCE) / name
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content if harm == "flip" else content[:30])
    if harm == "delete":
        path.unlink()
    plan, board = plan_in(tmp_path), StoreExchange(dist.HashStore(), 0, 1)
    writer, storage = (
        AsyncCheckpointWriter(plan, pytest.fail),
        StorageTiers(checkpoints, None, pytest.fail),
    )
    with pytest.raises(StateLost, match="step-00000005"):
        restorer.Restorer(plan, board, writer, storage, pytest.fail, pytest.fail).find_saved_state()
    assert list(checkpoints.folders()) == [5]


def test_a_checkpoint_of_a_later_release_is_not_taken_for_a_damaged_one(tmp_path):
    folder = store_in(tmp_path).save(snapshot_at(5), lambda: FENCE)
    (folder / "regrow.json").write_text('{"format": 2}')
    with pytest.raises(BadInput, match="Upgrade"):
        checkpoint_folder.load(folder)


def test_format_1_opens_whole_with_regrow_and_its_weights_without():
    folder = FIXTURES / "checkpoint-1"
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    snapshot = checkpoint_folder.load(folder)
    load(AppState(model, optimizer, None, {"schedule": schedule}), snapshot)
    assert (snapshot.step, schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (6, 6, 0.125)
    assert snapshot.metadata.values.now == {"seen": 6}
    assert snapshot.metadata.schedule["global_batch"] == 4
    # Every gradient was 1, so six steps with momentum 1/2 have a closed form.
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2 - 2**-5] * 2]
    assert model.weight.tolist() == [[-0.125 * (10 + 2**-5)] * 2]
    plain = torch.nn.Linear(2, 1)
    dcp.load({"model": plain.state_dict()}, checkpoint_id=folder, no_dist=True)
    assert_same(plain.state_dict(), model.state_dict())


def test_values_survive_as_json_with_their_types():
    value = {
        1: (None, True, 2**80, 0.1, -math.inf, "é", b"\xff", Path("a")),
        (1, "b"): [Counter({4: 1}), OrderedDict(a={2}), deque([1], maxlen=3), torch.bfloat16],
        "sums": defaultdict(float, a=1.0),
        "numpy": [np.float32(0.1), np.float64(0.1), np.arange(6).reshape(2, 3).T],
        "torch": [
            torch.tensor(2.5),
            torch.ones(0, 2),
            torch.ones(2, 2, dtype=torch.bfloat16)[:, 0],
        ],
    }
    assert repr(decode(json.loads(json.dumps(encode(value, "", None))), {})) == repr(value)
    with pytest.raises(BadInput, match=r"state\.hook is a function"):
        encode({"hook": lambda: None}, "state", {})
    with pytest.raises(BadInput, match="is a defaultdict"):
        encode(defaultdict(lambda: 1), "run.state.x", None)


def test_another_kind_of_scheduler_is_refused():
    model, schedulers = torch.nn.Linear(2, 2), torch.optim.lr_scheduler
    optimizer = torch.optim.SGD(model.parameters(), 1)
    old = AppState(model, optimizer, None, {"lr": schedulers.StepLR(optimizer, 1)})
    new = AppState(model, optimizer, None, {"lr": schedulers.ConstantLR(optimizer)})
    with pytest.raises(StateMismatch, match="StepLR there and ConstantLR here"):
        load(new, snapshot_of(old))


def app_state_of(model, kind=torch.optim.Adam, **state):
    return AppState(model, kind(model.parameters(), lr=0.1), None, state)


def snapshot_of(app_state):
    described, tensors = app_state.capture()
    return Snapshot(
        SnapshotMetadata(step=1, schedule={}, parts=described, values=SavedValues()), tensors
    )


def test_capturing_a_fresh_optimizer_moves_nothing():
    app_state = app_state_of(trainer.Net(4), torch.optim.AdamW)
    before = {name: tensor.clone() for name, tensor in app_state.module.state_dict().items()}
    load(app_state, snapshot_of(app_state))
    assert_same(app_state.module.state_dict(), before)
    assert not app_state.optimizers[0].state


@pytest.mark.parametrize("reach", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_snapshot_ref_outlasts_a_forward_pass_and_an_ema_but_not_changed_weights(reach):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    ema = torch.nn.LayerNorm(5000)
    state_ref = SnapshotRef(snapshot_of(app_state_of(model, ema=ema)))
    reach(ema.bias).add_(1)
    assert not state_ref.snapshot().tensors["state.ema.bias"].any()
    model(torch.randn(4, 2) + 3).sum().backward()
    assert state_ref.snapshot().tensors["model.1.running_mean"].tolist() == [0, 0]
    reach(model[0].weight).mul_(0.99)
    assert state_ref.snapshot() is None


def test_optimizer_state_follows_its_parameter_s_name_and_keeps_its_type():
    def model_with(*names):
        return torch.nn.ModuleDict({name: torch.nn.Linear(1, 1).bfloat16() for name in names})

    old, new = app_state_of(model_with("a", "b")), app_state_of(model_with("b", "a"))
    for name, layer in old.module.items():
        old.optimizers[0].state[layer.weight] = {
            "step": torch.tensor(1.0),
            "master": torch.full((1, 1), ord(name) + 1e-3),
        }
    load(new, snapshot_of(old))
    master = new.optimizers[0].state[new.module["a"].weight]["master"]
    assert_same(master, torch.full((1, 1), ord("a") + 1e-3))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (
            lambda: app_state_of(torch.nn.Linear(2, 2, bias=False)),
            "the script has no model entry `bias`",
        ),
        (lambda: app_state_of(torch.nn.Linear(2, 2).double()), "float32 there and .*float64 here"),
        (lambda: app_state_of(torch.nn.Linear(2, 2), torch.optim.SGD), "Adam there and SGD here"),
        (lambda: app_state_of(torch.nn.Linear(2, 2), ema=torch.nn.ReLU()), "no part `state.ema`"),
    ],
)
def test_state_of_another_script_is_refused(other, said):
    with pytest.raises(StateMismatch, match=said):
        load(other(), snapshot_of(app_state_of(torch.nn.Linear(2, 2))))


@pytest.mark.parametrize("saved_with_wrapper", [False, True])
def test_activation_checkpointing_can_be_turned_on_or_off_between_runs(saved_with_wrapper):
    def build(wrapped):
        layer = torch.nn.Linear(2, 1)
        model = torch.nn.Sequential(checkpoint_wrapper(layer) if wrapped else layer)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, AppState(model, optimizer, None, {})

    model, optimizer, app_state = build(saved_with_wrapper)
    model(torch.ones(2)).backward()
    optimizer.step()
    saved, tensors = app_state.capture()
    # The form in which earlier releases have stored a wrapped parameter's name.
    text = json.dumps(saved["optimizer"]).replace('"0.bias"', '"0._checkpoint_wrapped_module.bias"')
    metadata = snapshot_at(1).metadata.model_copy(
        update={"parts": saved | {"optimizer": json.loads(text)}}
    )
    _, other, other_app_state = build(not saved_with_wrapper)
    other_app_state.load(metadata, tensors)
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])
