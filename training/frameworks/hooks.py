"""Calls an adapter's `patch` as soon as its library's module has been imported.

The packages around that module may still be importing then. A script that imports none of these
modules loads no adapter.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# A library's module, and the module whose `patch(module)` protects it.
ADAPTERS: dict[str, str] = {
    "lightning.pytorch.trainer.trainer": "regrow.training.frameworks.lightning.adapter",
    "pytorch_lightning.trainer.trainer": "regrow.training.frameworks.lightning.adapter",
    "transformers.trainer": "regrow.training.frameworks.huggingface.adapter",
    "transformers.trainer_utils": "regrow.training.frameworks.huggingface.own_checkpoints",
}


class _Finder:
    """Finds those modules as Python would, and has each patched once it has run."""

    def __init__(self, adapters: Mapping[str, str], is_wanted: Callable[[], bool]) -> None:
        self._adapters = adapters
        self._is_wanted = is_wanted

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._adapters:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader, self.patch)
        return spec

    def patch(self, module: ModuleType) -> None:
        if self._is_wanted():
            importlib.import_module(self._adapters[module.__name__]).patch(module)


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader, patch: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._patch = patch

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        # `inspect` and `importlib.resources` read files through the module's loader.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)


def install(is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Patch the libraries that are loaded now, and the others when they are.

    `is_wanted` is called only once there is something to patch.
    """
    finder = _Finder(ADAPTERS, is_wanted)
    sys.meta_path.insert(0, finder)
    for module in [sys.modules[name] for name in ADAPTERS if name in sys.modules]:
        finder.patch(module)
