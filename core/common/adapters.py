"""What each way of attaching a script to Regrow can do, which decides how its job recovers."""

from typing import NamedTuple


class AdapterTraits(NamedTuple):
    """The abilities that an adapter over the worker's `Session` declares."""

    # The state of the last step outlives a fault, and a worker stops on a message, not a signal.
    keeps_state: bool = False
    # The training code can be entered again in the same process. So a worker outlives a fault or a
    # resize, and can be loaded ahead as a spare.
    reentrant: bool = False
    # Regrow is told of each step, and does not have to infer steps from hooks or output.
    reports_steps: bool = False
    # Regrow chooses each step's samples, so the global batch is the same at any world size.
    owns_data_order: bool = False


# `run.steps` in a `@regrow.resilient` function.
RUN_STEPS = AdapterTraits(
    keeps_state=True, reentrant=True, reports_steps=True, owns_data_order=True
)
# `regrow.protect`, the Hugging Face Trainer and Lightning. A worker hands its state to its agent.
PROTECTED = AdapterTraits(keeps_state=True, reports_steps=True)
# An unprotected script, whether or not it saves through `regrow.storage_writer`.
OWN_LOOP = AdapterTraits()
