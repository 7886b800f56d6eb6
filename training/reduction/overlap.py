"""Overlaps the gradient exchange with the backward pass, and detects gradients that change late."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from regrow.training import torch_compat


def backward_in_order(
    loss: torch.Tensor, parameters: Sequence[torch.Tensor], take: Callable[[int], None]
) -> None:
    """Run the backward pass, and call `take` with each parameter's position, last to first.

    The call comes as soon as that parameter and all later ones have their gradients, or else when
    the pass has ended.
    """
    ready, left = set(), len(parameters)
    device = torch.get_device_module(parameters[0].device)
    stream = device.current_stream()

    def note(position: int, _: torch.Tensor) -> None:
        nonlocal left
        ready.add(position)
        if (own := device.current_stream()) != stream:
            stream.wait_stream(own)
        with torch.no_grad(), device.stream(stream):
            while left - 1 in ready:
                left -= 1
                take(left)

    # Compiled, a product and a sum could be fused, and round otherwise.
    uncompiled = torch.compiler.disable(note)
    with contextlib.ExitStack() as hooks:
        for position, parameter in enumerate(parameters):
            if parameter.requires_grad:  # a script may have frozen it within the step
                hook = functools.partial(uncompiled, position)
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        loss.backward()
    ready.update(range(left))
    uncompiled(0, loss)


class GradientGuard:
    """Detects a change to a gradient after its hook, by re-entrant checkpointing or by the script.

    torch counts no version for a write to `.data`. But every write ends a copy-on-write, and as the
    clone is dropped at once, that copies nothing.
    """

    def __init__(self, gradient: torch.Tensor | None) -> None:
        self._gradient = gradient
        if gradient is not None:
            self._version = torch_compat.version_of(gradient)
            with contextlib.suppress(RuntimeError):  # memory that is not torch's counts as written
                torch_compat.begin_copy_on_write(gradient)

    def is_unchanged(self, gradient: torch.Tensor | None) -> bool:
        if gradient is None or gradient is not self._gradient:
            return gradient is self._gradient
        unwritten = torch_compat.is_copy_on_write(gradient)
        return unwritten and torch_compat.version_of(gradient) == self._version
