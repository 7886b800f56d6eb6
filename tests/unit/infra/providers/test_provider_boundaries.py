"""A provider is one package behind one interface. No other code knows which one a job has.

Packages are found through the modules in them, so these rules follow a file that moves.
"""

import ast
from importlib import import_module

import pytest

from regrow.cli.deploy import stack_and_lifecycle
from regrow.cli.jobs import launch
from regrow.core.config import spec
from regrow.core.config.providers.base import RemoteSpec
from regrow.core.config.providers.registry import SECTIONS
from regrow.core.providers import slurm
from regrow.infra.jobs import sending
from regrow.infra.providers import base, lookup
from regrow.infra.system import aws_account
from source_files import modules


def _package(module):
    return module.rpartition(".")[0]


def _is_in(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


_CONFIG, _DECISIONS = spec.__package__, slurm.__package__
_PROVIDERS = {_package(section.plugin_module) for section in SECTIONS.values()}
_PRIVATE = {*_PROVIDERS, _DECISIONS} - {_CONFIG, base.__package__, aws_account.__package__}
# `regrow stack`, `lifecycle`, `launch` and `send` each exist for one provider.
_OWN_COMMANDS = {stack_and_lifecycle.__name__, launch.__name__, sending.__name__}
_SECTION_CLASSES = {
    one.__name__
    for section in SECTIONS.values()
    for one in section.__mro__
    if one is section or RemoteSpec in one.__bases__
}


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and node.value in modules():
            yield node.value


def _names_a_provider(tree):
    return any(
        (isinstance(node, ast.Constant) and node.value in SECTIONS)
        or getattr(node, "id", getattr(node, "attr", None)) in _SECTION_CLASSES
        for node in ast.walk(tree)
    )


def _tests_a_kind(node):
    match node:
        case ast.Attribute(attr="aws", value=owner):
            return ast.unparse(owner).endswith("spec")
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return _names_a_provider(classes)
        case ast.Compare():
            subject = any(word in ast.unparse(node) for word in ("provider", "kind"))
            return subject and _names_a_provider(node)
        case ast.Match(subject=subject, cases=cases):
            patterns = any(_names_a_provider(case.pattern) for case in cases)
            return patterns and "provider" in ast.unparse(subject)
    return False


def _trees(*, outside):
    for module, path in modules().items():
        if not _is_in(module, outside):
            yield module, ast.parse(path.read_bytes())


def test_only_providers_and_the_job_file_test_a_kind():
    found = [
        f"{module}:{node.lineno}: {ast.unparse(node)[:80]}"
        for module, tree in _trees(outside={_CONFIG, _DECISIONS, *_PROVIDERS, *_OWN_COMMANDS})
        for node in ast.walk(tree)
        if _tests_a_kind(node)
    ]
    assert found == [], "Add a field to ProviderTraits or ProviderPlugin instead."


@pytest.mark.parametrize(
    ("code", "counts"),
    [
        ("spec.provider.kind == 'slurm'", True),
        ("kind in ('local', 'launch')", True),
        ("isinstance(own, AwsSpec | None)", True),
        ("job.spec.aws", True),
        ("match spec.provider:\n case SlurmSpec(): pass", True),
        ("spec.provider.traits.billed", False),
        ("backend == 'hyperpod'", False),
    ],
)
def test_what_counts_as_a_test_of_a_kind(code, counts):
    assert any(map(_tests_a_kind, ast.walk(ast.parse(code)))) == counts


def test_nothing_imports_a_provider_but_its_own_package():
    found = [
        f"{module} imports {name}"
        for module, tree in _trees(outside={_CONFIG, _DECISIONS, *_OWN_COMMANDS})
        for name in _imports(tree)
        for package in _PRIVATE
        if _is_in(name, [package])
        and not _is_in(module, _PROVIDERS if package == _DECISIONS else [package])
    ]
    assert found == [], "Reach a provider through its plugin."


@pytest.mark.parametrize("section", SECTIONS.values(), ids=list(SECTIONS))
def test_each_registered_provider_has_what_its_section_names(section):
    plugin = lookup.plugin(section)
    assert isinstance(plugin, base.ProviderPlugin)
    assert (plugin.open is None) == section.traits.started_by_user
    assert set(section.file_keys) <= section.model_fields.keys()
    if section.pool_node_module:
        assert callable(import_module(section.pool_node_module).prepare_pooled_job)
