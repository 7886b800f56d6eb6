"""Regrow: self-healing PyTorch training.

The names in `__all__` are the whole public Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.training.dcp_reader import storage_reader
    from regrow.training.dcp_writer import storage_writer
    from regrow.training.entry import resilient
    from regrow.training.pulse import long_section
    from regrow.training.recall import elastic_event_detected
    from regrow.training.run import Run
    from regrow.training.step import Step
    from regrow.training.tokens import TokenFiles

__all__ = [
    "Run",
    "Step",
    "TokenFiles",
    "elastic_event_detected",
    "long_section",
    "resilient",
    "storage_reader",
    "storage_writer",
]

# Loaded on first use, because the command line shares this package and must start without torch.
_MODULES = {
    "Run": "regrow.training.run",
    "Step": "regrow.training.step",
    "TokenFiles": "regrow.training.tokens",
    "elastic_event_detected": "regrow.training.recall",
    "long_section": "regrow.training.pulse",
    "resilient": "regrow.training.entry",
    "storage_reader": "regrow.training.dcp_reader",
    "storage_writer": "regrow.training.dcp_writer",
}
_NEED_PRIVATE_NAMES = ("Run", "Step", "resilient", "storage_reader", "storage_writer")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")
    if name in _NEED_PRIVATE_NAMES:  # before an import could fail for lack of one
        import_module("regrow.training.torch_compat").require_for_training()
    return getattr(import_module(_MODULES[name]), name)
