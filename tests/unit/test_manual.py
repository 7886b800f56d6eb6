"""Checks the manual's examples, command lines, links and paths against the repository.

A code block that follows a comment such as `<!-- examples/fsdp.py -->` quotes that file, which
another test runs. In such a block, a line of `...` stands for lines that are left out.
"""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

from harness import ROOT
from regrow.cli.app import app
from regrow.core.compat import launch_flags, torchrun
from regrow.core.config.job_file import check_spec, parse_yaml
from regrow.core.scheduler.cluster_parsing import check_cluster

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMANDS = typer.main.get_command(app).commands
BLOCK = re.compile(r"^(?:<!-- (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PROMETHEUS = "examples/prometheus.yml"
SOURCE_FOLDERS = "benchmarks|cli|core|docs|examples|flows|infra|src|tasks|tests|training"


class Block(NamedTuple):
    page: Path
    quoted_file: str
    language: str
    text: str


BLOCKS = [Block(page, *found) for page in PAGES for found in BLOCK.findall(page.read_text())]


def label(value):
    page = value.page if isinstance(value, Block) else value
    return str(page.relative_to(ROOT))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as the path and the anchor that it leads to."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def command_lines(block):
    """The words after `regrow` in each of a shell block's commands."""
    for line in block.text.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|[$|] )(?:\w+=\S+ )*regrow ([^|>&]*)", line):
            yield shlex.split(found[1], comments=True)


@pytest.mark.parametrize("block", [one for one in BLOCKS if one.quoted_file], ids=label)
def test_a_quoted_example_matches_its_file(block):
    source = (ROOT / block.quoted_file).read_text()
    for excerpt in re.split(r"^ *\.\.\.\n", block.text, flags=re.MULTILINE):
        indented = (textwrap.indent(excerpt, " " * width) for width in range(0, 17, 2))
        assert any(f"\n{one}" in f"\n{source}" for one in indented), excerpt


@pytest.mark.parametrize(
    "block",
    [one for one in BLOCKS if one.language == "yaml" and one.quoted_file != PROMETHEUS],
    ids=label,
)
def test_a_yaml_block_is_a_valid_job_or_cluster_file(block):
    fields = parse_yaml(block.text, label(block))
    if "teams" in fields:
        _, problems = check_cluster({"name": "cluster"} | fields)
    else:
        # A block may show only the keys that its section is about.
        command = {} if "recipe" in fields else {"command": ["train.py"]}
        _, problems = check_spec({"name": "job"} | command | fields)
    assert problems == []


@pytest.mark.parametrize(
    "words",
    [
        words
        for block in BLOCKS
        if block.language in ("sh", "console")
        for words in command_lines(block)
    ],
    ids=" ".join,
)
def test_a_command_line_parses(words):
    name, *arguments = words
    if name == "launch":
        assert launch_flags.interpret(torchrun.parse(arguments, {}), {})
    else:
        assert COMMANDS[name].make_context(name, arguments).args == []


def test_the_reference_has_every_command_and_option():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    reference = (ROOT / "docs/reference/commands.md").read_text()
    assert [name for name in COMMANDS if f"`regrow {name}" not in reference] == []
    missing = [
        (name, option.opts)
        for name, command in COMMANDS.items()
        for option in command.params
        if option.param_type_name == "option" and not any(flag in manual for flag in option.opts)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_every_repository_path_exists(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{SOURCE_FOLDERS})/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {path for path, _ in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {index}
