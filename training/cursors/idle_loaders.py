"""Saves what past epochs have left in the loaders that no open loop is reading.

A resumed process has not run those epochs. It finds the loaders by the variables that hold them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from regrow.training.cursors import loader_pass
from regrow.training.cursors.generators import Generators
from regrow.training.cursors.objects import (
    FABRIC_LOADER,
    Attributes,
    attributes_of,
    is_instance_of,
    reachable,
)
from regrow.training.state.flat_values import Values, prefixed, under

_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 2, 128, 5000


class IdleLoaders:
    """The loaders among a script's variables, such as those for evaluation or for another phase."""

    def __init__(self, variables: Callable[[], Mapping[str, Any]]) -> None:
        """Make it before any of the loaders begins a pass."""
        loader_pass.watch_loaders()
        self._variables = variables
        self._found_at: tuple[int, set[int]] | None = None
        self._found: list[tuple[str, Values, Generators]] = []

    def state(self, busy: Iterable[object]) -> Values:
        """Return their state. `busy` are the loaders that open cursors read, and so save."""
        # A search is too slow for each step, and little changes until some pass begins.
        if (now := (loader_pass.passes_begun(), {id(one) for one in busy})) != self._found_at:
            self._found_at, self._found = now, []
            for path, base, objects in self._idle(now[1]):
                rest = {"attributes": Attributes(objects).encoded}
                rest |= loader_pass.workers_at_rest(base)
                self._found.append((path, prefixed(path, rest), Generators(objects)))
        state: Values = {}
        for path, rest, generators in self._found:
            state |= rest | prefixed(path, generators.saved())
        return state

    def restore(
        self, saved: Mapping[str, Any], busy: Iterable[object], *, is_resized: bool
    ) -> None:
        """Set the loaders to what `state` returned at the same place in the script."""
        for path, base, objects in self._idle({id(one) for one in busy}):
            # At another size, only what all ranks have alike still holds.
            if not (is_resized and isinstance(base.dataset, IterableDataset)):
                own = under(path, saved)
                Attributes(objects, own.get("attributes"))
                Generators(objects).restore(own)
                loader_pass.restore_workers(base, {} if is_resized else own)

    def _idle(self, busy: set[int]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        for path, loader in _find(self._variables()):
            if id(base := _base_of(loader)) not in busy:
                yield path, base, reachable([loader])


def _base_of(loader: Any) -> Any:
    table = attributes_of(loader)
    return table.get("base_dataloader", table.get("_dataloader", loader))


def _find(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each loader once, with the shortest path to it through containers and attributes."""
    queue = deque((name, value, 0) for name, value in sorted(variables.items()))
    seen = set[int]()
    while queue and len(seen) < _MAX_OBJECTS:
        path, value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), nn.Module | ModuleType | type):
            continue
        seen.add(id(value))
        is_wrapper = is_instance_of(value, "DataLoaderAdapter", "accelerate")
        if (
            is_wrapper
            or issubclass(type(value), DataLoader)
            or is_instance_of(value, *FABRIC_LOADER)
        ):
            yield path, value
        elif depth < _MAX_DEPTH:
            is_list = type(value) in (list, tuple) and len(value) <= _MAX_ITEMS
            items = dict(enumerate(value)) if is_list else attributes_of(value)
            items = value if type(value) is dict else items
            if len(items) <= _MAX_ITEMS:
                queue.extend((f"{path}.{key}", one, depth + 1) for key, one in items.items())
