"""The base of everything that is stored or sent."""

from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    # A loss can be NaN, and has to survive the trip. Schemas are built on first use, which keeps
    # `regrow status` quick.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)
