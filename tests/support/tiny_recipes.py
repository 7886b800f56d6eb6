"""What the tests of recipes share: the shipped files cut down to size, and a run in one process."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from harness import ROOT
from regrow.core.config.job_file import parse_yaml
from regrow.core.config.recipe_spec import RecipeSpec

EXAMPLES = ROOT / "examples" / "recipes"
TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(300))
_SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8}


def shipped(name):
    return parse_yaml((EXAMPLES / f"{name}.yaml").read_text(), name)["recipe"]


def tiny(name="llama", *, config=None, **changes):
    """A shipped pre-training recipe, on a text in the current folder."""
    if not (text := Path("text.txt")).exists():
        text.write_text(TEXT)
    recipe = shipped(name)
    sizes = {"context": 40, "steps": 6, "global_batch": 7, "micro_batch": 2, "held_out": "5%"}
    config = recipe["config"] | _SMALL | (config or {})
    return recipe | sizes | {"data": text.name, "config": config} | changes


def write_lines(name, *records):
    Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return name


def fit(recipe, name="alone"):
    """With no controller. Returns the folder of its results."""
    from regrow.training.recipes import causal_lm

    with (
        mock.patch.object(sys, "argv", [name]),
        mock.patch.dict(os.environ, REGROW_CACHE=str(Path("cache").absolute())),
    ):
        causal_lm.main(RecipeSpec(**recipe).to_json())
    return Path("outputs", name).absolute()


def fit_each(folder, recipes):
    """One start of the ranks serves many recipes."""
    os.chdir(folder)
    torch.distributed.init_process_group("gloo")
    for name, recipe in recipes.items():
        fit(recipe, name)
    torch.distributed.destroy_process_group()


def metrics(output):
    return json.loads((output / "metrics.json").read_text())


def assert_same_model(output, expected, *, exact=True):
    """Adam turns the rounding of a gradient that is almost zero into a visible step."""
    rtol, atol = (0, 0) if exact else (1e-3, 1e-3)
    weights = [load_file(one / "model" / "model.safetensors") for one in (output, expected)]
    torch.testing.assert_close(*weights, rtol=rtol, atol=atol)
    torch.testing.assert_close(metrics(output), metrics(expected), rtol=rtol / 10, atol=0)
