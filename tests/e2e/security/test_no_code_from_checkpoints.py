"""Each checkpoint here has right checksums, and a pickle that would make a file."""

import argparse
import hashlib
import io
import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from harness import FIXTURES, assert_same
from in_process_cli import regrow as command
from regrow import storage_reader, storage_writer
from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.training.checkpoint.disk import checkpoint_folder, safe_pickle
from regrow.training.checkpoint.disk.checkpoint_reader import CheckpointReader
from saving import FENCE, snapshot_at, store_in
from tiny_recipes import fit, tiny

OWN_LOOP = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, regrow

class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")

dist.init_process_group("gloo")
state = {"w": torch.ones(2), "extra": Trap()}
if reader := regrow.storage_reader():
    dcp.load(state, storage_reader=reader)
dcp.save(state, storage_writer=regrow.storage_writer(1))
"""


class Trap:
    def __reduce__(self):
        return open, (str(Path("sprung").absolute()), "w")


class Settings:
    lr = 0.0


@pytest.fixture(autouse=True)
def _no_trap_is_sprung(tmp_path):
    yield
    assert not list(tmp_path.rglob("sprung"))


def saved(step=1, root="store"):
    return store_in(root).save(snapshot_at(step), lambda: FENCE).absolute()


def sealed(folder):
    marker = json.loads((folder / layout.MARKER).read_text())
    for name in marker["sha256"]:
        marker["sha256"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / layout.MARKER).write_text(json.dumps(marker))
    return folder


def trapped(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.version = Trap()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return sealed(folder)


def load_alone(state):
    try:
        dcp.load(state, storage_reader=storage_reader())
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return state


def assert_stock_dcp_springs_it(state, folder):
    dcp.load(state, checkpoint_id=folder)
    Path("sprung").unlink()


def test_trapped_metadata_is_refused_by_every_reader():
    folder = trapped(saved())
    assert_stock_dcp_springs_it(
        {"model": {"weight": snapshot_at(1).tensors["model.weight"]}}, folder
    )
    refusal = r"\.metadata is refused: it names _?io\.open"
    with pytest.raises(checkpoint_folder.DamagedCheckpoint, match=refusal):
        checkpoint_folder.verify(folder)
    with pytest.raises(OSError, match=refusal):
        checkpoint_folder.read(folder)
    with pytest.raises(BadInput, match=refusal):
        CheckpointReader(folder, checkpoint_folder.marker_if_any(folder), None, None).metadata()
    assert ".metadata is refused" in command("export", folder, "-o", "model.safetensors", code=1)
    assert not Path("model.safetensors").exists()


@pytest.mark.parametrize("passes_for", ["bytes", "a tensor"])
def test_a_trap_in_place_of_a_tensor_is_refused(passes_for):
    folder, trap = saved(), io.BytesIO()
    torch.save(Trap(), trap)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    [place] = [at for index, at in metadata.storage_data.items() if index.fqn == "model.weight"]
    with (folder / place.relative_path).open("ab") as file:
        place.offset, place.length = file.tell(), file.write(trap.getvalue())
    if passes_for == "bytes":
        metadata.state_dict_metadata["model.weight"] = dcp.BytesStorageMetadata()
        metadata.storage_data[dcp.metadata.MetadataIndex("model.weight")] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(OSError, match=r"io\.open"):
        checkpoint_folder.load(sealed(folder))
    assert "io.open" in command("export", folder, "-o", "model.safetensors", code=1)


def test_metadata_cannot_lead_out_of_its_folder_or_be_anything_else():
    metadata = pickle.loads((saved() / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    by_name = b"cbuiltins\ngetattr\n(ctorch\nSize\nVmro\ntR."
    for data in (pickle.dumps(metadata), pickle.dumps([]), by_name, b"", b"not a pickle"):
        with pytest.raises(safe_pickle.UnsafePickle):
            safe_pickle.load_metadata(data)


def test_the_metadata_of_earlier_releases_reads_as_dcp_reads_it():
    files = list((FIXTURES).rglob(".metadata"))
    assert len(files) >= 3
    for data in map(Path.read_bytes, files):
        ours, stock = safe_pickle.load_metadata(data), pickle.loads(data)
        assert ours.state_dict_metadata == stock.state_dict_metadata
        assert (ours.storage_data, ours.planner_data) == (stock.storage_data, stock.planner_data)


def test_a_script_s_own_values_come_back_but_a_trap_among_them_does_not():
    values = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "best": np.float32(0.5),
        "args": argparse.Namespace(out=Path("a"), seen={1}, raw=b""),
    }
    dcp.save(values, storage_writer=storage_writer(1))
    np.testing.assert_equal(load_alone(dict.fromkeys(values)), values)

    for step, value in enumerate([Trap(), np.array([Trap()])], 2):
        dcp.save({"extra": value}, storage_writer=(writer := storage_writer(step)))
        assert_stock_dcp_springs_it({"extra": None}, writer.path)
        with pytest.raises(BadInput, match=r"`extra` holds .*add_safe_globals"):
            load_alone({"extra": None})


def test_a_script_can_allow_a_class_of_its_own():
    (settings := Settings()).lr = 0.1
    dcp.save({"settings": settings}, storage_writer=storage_writer(1))
    with pytest.raises(BadInput, match="Settings"):
        load_alone({"settings": None})
    with torch.serialization.safe_globals([Settings, argparse.Namespace]):
        assert load_alone({"settings": None})["settings"].lr == 0.1
        assert argparse.Namespace in torch.serialization.get_safe_globals()


@pytest.mark.extended
def test_a_recipe_runs_neither_a_model_s_pickle_nor_its_python():
    model = fit(tiny(steps=1), "base") / "model"
    recipe = {"model": str(model), "data": "text.txt", "context": 40, "steps": 1}
    code = f"open({str(Path('sprung').absolute())!r}, 'w')"
    (model / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (model / name).write_text(code)
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps(config))
    assert (fit(recipe, "tuned") / "model" / "model.safetensors").exists()
    (model / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, model / "pytorch_model.bin")
    with pytest.raises(BadInput, match="does not load"):
        fit(recipe, "trapped")


@pytest.mark.extended
def test_a_job_resumes_from_before_a_trapped_checkpoint_and_does_not_start_from_one(site):
    job = site.trainer({"steps": 6}, checkpoints={"every": "3 steps"})
    job.run()
    result = torch.load(job.out / "result.pt")
    bad = shutil.copytree(trapped(job.folder / "checkpoints" / "step-00000006"), "bad")
    job.run()
    [reason] = job.values("checkpoint_skipped", "reason")
    assert ".metadata is refused" in reason
    assert_same(torch.load(job.out / "result.pt"), result)
    refused = job.run("--from", bad, code=2)
    assert ".metadata is refused" in refused.stdout + refused.stderr


@pytest.mark.extended
def test_a_script_with_its_own_loop_is_warned_as_it_saves_and_refused_as_it_loads(site):
    job = site.script(OWN_LOOP)
    job.run()
    assert ["`extra` holds" in reason for reason in job.values("notice", "reason")] == [True]
    refused = job.run("--from", 1, code=1)
    assert "`extra` holds" in refused.stdout + refused.stderr
