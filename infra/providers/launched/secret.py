"""The secret with which the nodes of a launch authenticate each other, except on loopback."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

from regrow.core.common.errors import BadInput
from regrow.infra.state.home import home, make_folder

VARIABLE = "REGROW_LAUNCH_SECRET"
# Whoever answers at the endpoint sees one proof, and can try guesses against it offline.
_SHORTEST = 16


class LaunchSecret(NamedTuple):
    """The shared secret, and where it came from."""

    value: bytes
    source: str

    def __repr__(self) -> str:
        return f"Secret(from {self.source})"

    def proof(self, side: str, certificate: bytes, nonce: str) -> str:
        """Return an HMAC that holds for one certificate, so that a relay cannot pass it on."""
        text = b"\0".join([side.encode(), nonce.encode(), certificate])
        return hmac.new(self.value, text, "sha256").hexdigest()


def load() -> LaunchSecret:
    """Read the secret from its variable, or else from a file in the home, made if missing."""
    if (given := os.environ.get(VARIABLE)) is not None:
        secret = LaunchSecret(os.fsencode(given.strip()), VARIABLE)
    else:
        path = make_folder(home(), "REGROW_HOME") / "launch-secret"
        try:
            secret = LaunchSecret(_read_or_make(path), str(path))
        except OSError as error:
            raise BadInput(f"Cannot use {path}: {error.strerror}. Set {VARIABLE}.") from None
    if len(secret.value) < _SHORTEST:
        raise BadInput(
            f"{secret.source} holds {len(secret.value)} characters, and a secret needs at least "
            f"{_SHORTEST}. Make one with `openssl rand -hex 32`, and give every node the same."
        )
    return secret


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        # Of the nodes that start together, one makes the link. That holds on NFS too.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise BadInput(f"Other users can read or change {path}. Delete it, or `chmod 600` it.")
    return path.read_bytes().strip()
