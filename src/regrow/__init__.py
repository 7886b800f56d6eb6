"""Regrow: self-healing PyTorch training.

The names in `__all__` are the whole public Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.training.api.dcp_reader import storage_reader
    from regrow.training.api.dcp_writer import storage_writer
    from regrow.training.api.entry import resilient
    from regrow.training.health.watchdog import long_section
    from regrow.training.api.elastic_event import elastic_event_detected
    from regrow.training.api.run import Run
    from regrow.training.api.step import Step
    from regrow.training.data.tokens import TokenFiles
    from regrow.training.protection.guard import Guard, protect
    from regrow.training.util.resuming import resuming

__all__ = [
    "Guard",
    "Run",
    "Step",
    "TokenFiles",
    "elastic_event_detected",
    "long_section",
    "protect",
    "resilient",
    "resuming",
    "storage_reader",
    "storage_writer",
]

# Loaded on first use, because the command line shares this package and must start without torch.
_MODULES = {
    "Guard": "regrow.training.protection.guard",
    "Run": "regrow.training.api.run",
    "Step": "regrow.training.api.step",
    "TokenFiles": "regrow.training.data.tokens",
    "elastic_event_detected": "regrow.training.api.elastic_event",
    "long_section": "regrow.training.health.watchdog",
    "protect": "regrow.training.protection.guard",
    "resilient": "regrow.training.api.entry",
    "resuming": "regrow.training.util.resuming",
    "storage_reader": "regrow.training.api.dcp_reader",
    "storage_writer": "regrow.training.api.dcp_writer",
}
_NEED_PRIVATE_NAMES = ("Guard", "Run", "Step", "protect", "resilient", "storage_reader", "storage_writer")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")
    if name in _NEED_PRIVATE_NAMES:  # before an import could fail for lack of one
        import_module("regrow.training.torch_compat").require_for_training()
    return getattr(import_module(_MODULES[name]), name)
