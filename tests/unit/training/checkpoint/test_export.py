"""`regrow checkpoints` and `regrow export`, on folders."""

import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from chunked import save_in_chunks
from harness import ENDLESS, FIXTURES, assert_same, on_ranks, undisturbed, wait_for
from in_process_cli import listed, regrow
from regrow.core.checkpoint import layout
from regrow.core.checkpoint.export import assign_files
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.infra.storage import folder_checkpoints, inventory
from regrow.infra.system.atomic import sha256_of
from regrow.training.app_state.objects import AppState
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.export import checkpoint_weights
from regrow.training.state.encoding import describe
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata
from saving import FENCE, snapshot_at, store_in


def save(tensors, step=1, folder="store"):
    metadata = SnapshotMetadata(step=step, schedule={}, parts={}, values=SavedValues())
    return store_in(folder).save(Snapshot(metadata, tensors), lambda: FENCE)


def save_model(model):
    return save(AppState(model, torch.optim.AdamW(model.parameters()), None, {}).capture()[1])


def save_steps(*steps):
    """The newest first, so that none is pruned."""
    for step in sorted(steps, reverse=True):
        store_in("store").save(snapshot_at(step), lambda: FENCE)
    return [Path("store", layout.folder_name(step)).absolute() for step in steps]


def weights_at(step):
    return {"weight": snapshot_at(step).tensors["model.weight"]}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    model[1].num_batches_tracked += 2**40 + 1
    return model


def test_each_kind_of_damage_is_named_and_only_checksums_can_be_skipped():
    whole, flipped, lacking, unmarked = save_steps(1, 2, 3, 4)
    flip_a_bit(flipped / "__0_0.distcp")
    (lacking / ".metadata").unlink()
    (unmarked / layout.MARKER).write_text("{")
    found = listed("store", code=1)
    assert [(one["step"], one["state"], one["damage"]) for one in found] == [
        (1, "whole", None),
        (2, "damaged", "__0_0.distcp does not match its checksum"),
        (3, "damaged", ".metadata is missing"),
        (4, "damaged", "regrow.json is missing or unreadable"),
    ]
    assert found[0]["place"] == str(whole)
    assert found[0]["bytes"] == sum(path.stat().st_size for path in whole.iterdir())
    assert found[0]["time"] == json.loads((whole / layout.MARKER).read_text())["time"]
    states = [one["state"] for one in listed("store", "--no-verify", code=1)]
    assert states == ["unverified", "unverified", "damaged", "damaged"]
    assert ".metadata is missing" in regrow("checkpoints", "store", code=1)
    assert listed(whole) == found[:1]


def test_a_marker_leads_nowhere_outside_its_folder_and_drives_no_terminal():
    first, second = save_steps(1, 2)
    for folder, name in [(first, "../.fence"), (second, "[red]\x1b]0;x\x07\x08")]:
        marker = json.loads((folder / layout.MARKER).read_text()) | {"time": 1e99}
        marker["sha256"][name] = sha256_of(folder.parent / ".fence")
        (folder / layout.MARKER).write_text(json.dumps(marker))
    said = regrow("checkpoints", "store", code=1)
    assert "'../.fence', which is no file name" in said
    assert "[red]\\x08 is missing" in said


def test_listing_loads_no_torch():
    fixture = FIXTURES / "checkpoint-1"
    command = [sys.executable, "-X", "importtime", "-m", "regrow", "checkpoints", fixture]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "whole" in result.stdout
    assert modules & {"torch", "boto3", "prefect", "pydantic"} == {"pydantic"}


def saves_before_reading(monkeypatch, module, steps):
    """The job saves, and prunes all else, just before each of the first files is read."""

    def read(path):
        if steps:
            store_in("store").save(snapshot_at(steps.pop(0)), lambda: FENCE)
        return sha256_of(path)

    monkeypatch.setattr(module, "sha256_of", read)


def test_a_checkpoint_that_is_pruned_while_it_is_verified_is_not_damaged(monkeypatch):
    save_steps(1, 2)
    saves_before_reading(monkeypatch, folder_checkpoints, [3])
    assert [(one["step"], one["state"]) for one in listed("store")] == [(3, "whole")]
    saves_before_reading(monkeypatch, folder_checkpoints, list(range(4, 99)))
    assert "faster than they can be read" in regrow("checkpoints", "store", code=2)


def test_an_export_turns_to_the_next_checkpoint_if_its_own_is_pruned(monkeypatch):
    save_steps(1)
    saves_before_reading(monkeypatch, inventory, [2])
    assert "step 2" in regrow("export", "store", "-o", "out")
    assert_same(load_file("out/model.safetensors"), weights_at(2))


def test_a_model_with_tied_weights_and_buffers_loads_strictly():
    save_model(model := tied())
    regrow("export", "store", "-o", "new/my $(model).safetensors")
    assert names_in("new") == ["my $(model).safetensors"]
    (other := tied()).load_state_dict(load_file("new/my $(model).safetensors"))
    assert_same(other.state_dict(), model.state_dict())
    (plain := Path("plain")).touch()
    assert Path("new/my $(model).safetensors").stat().st_mode == plain.stat().st_mode


def test_dtype_converts_floats_only_and_refuses_to_overflow():
    kept = {"count": torch.tensor(2**40 + 1), "none": torch.empty(0, 3, dtype=torch.bool)}
    floats = {"mask": torch.tensor([-torch.inf, 0.1]), "large": torch.tensor([1e6])}
    save({f"model.{key}": one for key, one in (kept | floats).items()})
    regrow("export", "store", "-o", "out", "--dtype", "bfloat16")
    halved = {key: one.bfloat16() for key, one in floats.items()}
    assert_same(load_file("out/model.safetensors"), kept | halved)
    assert "`large` holds 1e+06" in regrow("export", "store", "-o=no", "--dtype=float16", code=2)
    assert names_in() == ["out", "store"]


@given(st.lists(st.integers(0, 20), min_size=1), st.integers(1, 30))
def test_files_keep_the_order_and_exceed_the_limit_only_for_one_tensor(numbers, limit):
    sizes = {str(index): size for index, size in enumerate(numbers)}
    files = assign_files(sizes, limit).values()
    assert [key for keys in files for key in keys] == list(sizes)
    assert all(len(keys) == 1 or sum(map(sizes.get, keys)) <= limit for keys in files)


def test_a_large_model_goes_into_numbered_files_one_at_a_time(monkeypatch):
    weights = {f"w{index}": torch.randn(100) for index in range(5)}
    save({f"model.{key}": one for key, one in weights.items()} | {"optimizer.m": torch.ones(9)})
    save_file, written = checkpoint_weights.save_file, []

    def watched(tensors, *arguments, **options):
        assert not any(earlier() is not None for earlier in written)
        written.extend(map(weakref.ref, tensors.values()))
        save_file(tensors, *arguments, **options)

    monkeypatch.setattr(checkpoint_weights, "save_file", watched)
    regrow("export", "store", "-o", "out", "--max-shard-size", "800B")
    *files, index_name = names_in("out")
    assert files == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    index = json.loads(Path("out", index_name).read_text())
    assert index["metadata"] == {"total_size": 2000}
    places = index["weight_map"]
    assert_same({key: load_file(f"out/{name}")[key] for key, name in places.items()}, weights)


@pytest.mark.extended
def test_transformers_loads_the_numbered_files():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2))
    save_model(model)
    model.config.save_pretrained("out")
    assert "an index" in regrow("export", "store", "-o", "out", "--max-shard-size", "20kB")
    assert_same(GPT2LMHeadModel.from_pretrained("out").state_dict(), model.state_dict())


def test_tensors_in_chunks_from_several_ranks_are_put_together():
    torch.manual_seed(0)
    weights, folder = nn.Linear(3, 5).state_dict(), Path("chunked").absolute()
    on_ranks(2, save_in_chunks, folder)
    assert len(list(folder.glob("*.distcp"))) == 2
    tensors = {f"model.{key}": describe(one) for key, one in weights.items()}
    metadata = SnapshotMetadata(
        step=7, schedule={}, parts={}, values=SavedValues(), tensors=tensors
    )
    (folder / layout.STATE_FILE).write_text(metadata.model_dump_json())
    sums = {path.name: sha256_of(path) for path in folder.iterdir()}
    marker = layout.CheckpointMarker(job="job", step=7, time=0, epoch=1, generation=1, sha256=sums)
    (folder / layout.MARKER).write_text(marker.model_dump_json())
    regrow("export", folder, "--step", 7, "-o", "out", "--dtype", "float64")
    assert_same(load_file("out/model.safetensors"), {k: v.double() for k, v in weights.items()})


def test_a_checkpoint_of_the_first_format_is_exported():
    fixture = FIXTURES / "checkpoint-1"
    regrow("export", shutil.copytree(fixture, "old"), "-o", "out")
    tensors = checkpoint_folder.load(fixture).tensors
    expected = {path[6:]: one for path, one in tensors.items() if path.startswith("model.")}
    assert_same(load_file("out/model.safetensors"), expected)


def test_only_force_replaces_weights_and_it_leaves_none_of_the_old():
    save_model(tied())
    regrow("export", "store", "-o", "out", "--max-shard-size", "100")
    Path("out/config.json").touch()
    before = names_in("out")
    assert "--force" in regrow("export", "store", "-o", "out", code=2)
    assert names_in("out") == before
    regrow("export", "store", "-o", "out", "--force")
    assert names_in("out") == ["config.json", "model.safetensors"]
    assert "--force" in regrow("export", "store", "-o", "out/model.safetensors", code=2)


def test_a_damaged_checkpoint_is_neither_exported_nor_passed_over_in_silence():
    flip_a_bit(save_steps(1, 2)[1] / "__0_0.distcp")
    assert "does not match its checksum" in regrow("export", "store", "-o", "out", code=1)
    assert names_in() == ["store"]
    regrow("export", "store", "-o", "out", "--step", 1)
    assert_same(load_file("out/model.safetensors"), weights_at(1))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nothing"], "no job named 'nothing'"),
        (["x" * 300], "is no folder"),
        (["."], "no checkpoint in"),
        (["gs://bucket/x"], "s3://bucket/prefix"),
        (["store", "--step", 5], "Its newest are: 1"),
        (["store", "--dtype", "int8"], "float16, bfloat16"),
        (["store", "--max-shard-size", "0"], "such as 500MB"),
        (["store", "--max-shard-size", "big"], "such as 500MB"),
        (["store", "--max-shard-size", "1", "-o", "one.safetensors"], "Name a folder"),
        (["store", "-o", "s3://bucket/x"], "on this machine"),
        (["store", "-o", "store/.fence"], "that is a file"),
        (["store", "-o", "store/.fence/below"], "cannot write to"),
        (["store", "-o", "x" * 300], "name too long"),
        (["unnamed"], "no tensor under `model`. It has: net"),
        (["complex"], "complex128"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(words, said):
    save_model(tied())
    save({"net.weight": torch.ones(1)}, folder="unnamed")
    save({"model.weight": torch.ones(1, dtype=torch.complex128)}, folder="complex")
    assert said in regrow("export", "-o", "out", *words, code=2)
    assert names_in() == ["complex", "store", "unnamed"]


@pytest.mark.extended
def test_a_full_disk_leaves_the_earlier_export_as_it_was(bare_site):
    save({"model.small": torch.ones(1), "model.large": torch.ones(100_000)})
    Path("out").mkdir()
    Path("out/model.safetensors").write_text("earlier")
    bare_site.program = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *bare_site.program]
    words = ["export", "store", "-o", "out", "--force", "--max-shard-size", "1kB"]
    assert "File too large" in bare_site.regrow(*words, code=2).stderr
    assert names_in("out") == ["model.safetensors"]
    assert Path("out/model.safetensors").read_text() == "earlier"


def test_sigterm_leaves_nothing_of_an_export(bare_site):
    [folder] = save_steps(1)
    (folder / layout.MARKER).unlink()
    os.mkfifo(folder / layout.MARKER)  # holds the export up once it has begun
    process = bare_site.start("export", "store", "-o", "out")
    wait_for(lambda: list(Path().glob(".partial-*/checkpoint")))
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert names_in() == ["store", "terminal.txt"]


@pytest.mark.extended
def test_a_running_job_is_listed_and_exported_by_its_name(site):
    job = site.trainer(ENDLESS, checkpoints={"every": "5 steps", "keep": 2}).start()
    job.until_event("checkpoint_saved")
    seen = set()
    wait_for(lambda: seen.update(one["step"] for one in listed("job")) or len(seen) > 10)
    site.regrow("export", "job", "-o", "early")
    job.finish()
    last = listed("job")[-1]["step"]
    assert f"step {last}" in site.regrow("export", "job", "-o", "out").stdout
    weights = load_file("out/model.safetensors")
    assert_same(weights, dict(undisturbed({"steps": last})["model"]))
    assert load_file("early/model.safetensors").keys() == weights.keys()
