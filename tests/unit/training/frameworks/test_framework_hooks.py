"""The import hook that applies the adapters, and the check of a library's version."""

import importlib
import inspect
import os
import sys

import pytest

from regrow.infra.agent.workers import code_pinning
from regrow.training.frameworks import hooks
from regrow.training.frameworks.common.versions import KnownReleases


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("patches = 0\n")
    (tmp_path / "some_adapter.py").write_text("def patch(module):\n    module.patches += 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(hooks, "ADAPTERS", {"some_library": "some_adapter"})
    yield lambda: importlib.import_module("some_library")
    for name in ("some_library", "some_adapter"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_library_is_patched_once_whenever_it_is_imported(library, preloaded):
    if preloaded:
        library()
    hooks.install()
    assert ("some_adapter" in sys.modules) == preloaded
    assert library().patches == 1
    assert inspect.getsource(library()) == "patches = 0\n"


def test_a_script_that_manages_its_state_is_left_alone(library):
    hooks.install(is_wanted=lambda: False)
    assert library().patches == 0


def test_only_the_first_interpreter_of_a_worker_patches(monkeypatch):
    monkeypatch.setenv(code_pinning.FRAMEWORKS_VARIABLE, code_pinning.ANY_PROCESS)
    assert code_pinning.claim_frameworks()
    assert code_pinning.claim_frameworks()
    monkeypatch.setattr(os, "getpid", os.getppid)
    assert not code_pinning.claim_frameworks()


def test_the_known_releases_include_their_patches():
    known = KnownReleases((4, 50), (5, 9))
    versions = ["4.9.0", "4.50.0", "5.9.3", "5.9.0.dev0", "5.10.0", "unknown"]
    assert list(filter(known.includes, versions)) == ["4.50.0", "5.9.3", "5.9.0.dev0"]
    assert (str(known), str(KnownReleases((2, 6), (2, 6)))) == ("4.50 to 5.9", "2.6")
