"""`run.state`: small values that go with the model, of which rank 0's count."""

from collections.abc import Mapping
from typing import Any

from regrow.core.errors import BadInput
from regrow.core.healing import HeldValues
from regrow.core.messages import EncodedValues
from regrow.training import transfer
from regrow.training.encoding import decode, encode

_MAX_CHARACTERS = 2**20


class Values:
    """Keeps what a peer needs to stand in for rank 0, should that be lost late in a step."""

    def __init__(self, rank: int) -> None:
        self.live: dict[str, Any] = {}
        self._rank = rank
        self._at_last_mark: EncodedValues = {}
        self._at_reduction: EncodedValues = {}
        self._heard: EncodedValues | None = None

    def replace(self, values: Mapping[str, Any]) -> None:
        values = dict(values)
        self.live.clear()
        self.live.update(values)

    def load(self, encoded: EncodedValues) -> None:
        self.replace({key: decode(value, {}) for key, value in encoded.items()})

    def has_news(self) -> bool:
        """Before the reduction: whether this is rank 0, and has changed them in this step."""
        self._at_reduction = self._encode()
        return self._rank == 0 and self._at_reduction != self._at_last_mark

    def hear_news(self) -> None:
        self._heard = transfer.from_rank_zero(self._at_reduction)

    def mark(self) -> HeldValues:
        self._at_last_mark, heard, self._heard = self._encode(), self._heard, None
        return HeldValues(now=self._at_last_mark, at_reduction=self._at_reduction, heard=heard)

    def _encode(self) -> EncodedValues:
        if any(not isinstance(key, str) for key in self.live):
            raise BadInput("run.state has a key that is not text. Use names as its keys.")
        encoded = {key: encode(value, f"run.state.{key}", None) for key, value in self.live.items()}
        if len(repr(encoded)) > _MAX_CHARACTERS:
            raise BadInput(
                "run.state holds more than 1 MB. It is for small values. Pass large ones to "
                "run.steps(state=...), in an object with state_dict and load_state_dict."
            )
        return encoded
