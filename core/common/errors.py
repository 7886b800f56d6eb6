"""Errors that reach the user as a message, without a traceback."""


class BadInput(ValueError):
    """The user asked for something that cannot be done. The message has the value, rule and fix."""


class ServerError(Exception):
    """Regrow's own Prefect server did not start."""


class Diverged(FloatingPointError):
    """The job's numbers are no longer finite, and skipping a step does not help."""

    @classmethod
    def in_update(cls, tensor: str, step: int) -> "Diverged":
        """Return the error for NaN or Inf that the optimizer made from finite gradients."""
        return cls(
            f"`{tensor}` holds NaN or Inf after step {step}, although the gradients were finite, "
            "so the update itself makes it. Look at the optimizer's settings. No checkpoint has it."
        )


class StateLost(Exception):
    """Progress was recorded, and neither a worker nor a checkpoint holds it any more."""
