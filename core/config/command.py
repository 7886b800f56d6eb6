"""Classifies and compares job commands: a Python script, a Python module or another program."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

from regrow.core.config.recipe_spec import RecipeSpec

RECIPE_MODULE = "regrow.training.recipes.causal_lm"


class Command(NamedTuple):
    """A job's command, split into what runs and its arguments."""

    kind: Literal["script", "module", "program"]
    target: str
    args: list[str]


def parse_command(words: Sequence[str]) -> Command:
    """Classify a command. Scripts and modules can be forked from a preloaded process.

    Any other program, or Python with flags, starts cold.
    """
    rest = list(words)
    if re.fullmatch(r"python3?", rest[0]):
        rest = rest[2:] if rest[1:2] == ["-u"] else rest[1:]
    if len(rest) > 1 and rest[0] == "-m":
        return Command("module", rest[1], rest[2:])
    if rest and rest[0].endswith(".py"):
        return Command("script", rest[0], rest[1:])
    return Command("program", words[0], list(words[1:]))


def recipe_command(recipe: RecipeSpec) -> list[str]:
    """Return the command that runs a recipe.

    The recipe is an argument, so whatever records or compares commands covers it too.
    """
    return ["-m", RECIPE_MODULE, recipe.to_json()]


def recipe_in(words: Sequence[str]) -> RecipeSpec | None:
    """Return the recipe that a command runs, if it runs one."""
    if len(words) == 3 and list(words[:2]) == ["-m", RECIPE_MODULE]:
        with contextlib.suppress(ValueError):  # it was stored by another release
            return RecipeSpec.model_validate_json(words[2])
    return None


def same_command(one: Sequence[str], folder: str, other: Sequence[str], other_folder: str) -> bool:
    """Return whether two commands, each in its working folder, are the same job.

    Two projects may each have a `train.py`, so a script's folder counts. So does a recipe's, unless
    all of its data is in S3 or at absolute paths.
    """
    if folder != other_folder and (recipe := recipe_in(one)):
        data = [location for key, location in recipe.paths() if key == "data"]
        if not all(location.startswith(("/", "~")) for location in data):
            return False

    def anchored(words: Sequence[str], workdir: str) -> Command:
        command = parse_command(words)
        script = str(PurePath(workdir, command.target))
        return command._replace(target=script) if command.kind == "script" else command

    return anchored(one, folder) == anchored(other, other_folder)


def command_stem(words: Sequence[str]) -> str:
    """Return a command's module name, or its file name without the suffix."""
    command = parse_command(words)
    return command.target if command.kind == "module" else PurePath(command.target).stem
