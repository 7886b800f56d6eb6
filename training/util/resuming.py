"""`regrow.resuming`, which a script may call before it has imported torch."""

import os

from regrow.core.protocol.messages import RESUMING_VARIABLE


def resuming() -> bool:
    """Return whether state will be restored, so that pretrained weights need no loading."""
    return RESUMING_VARIABLE in os.environ
