"""A cache of the cluster's pods or machines, which a watch keeps current."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from regrow.core.config.providers.kubernetes import Json
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi

_RETRY_SECONDS = (0.5, 10.0)
# No refusal is final: an API server that has just started refuses all until it has read its roles.
_REFUSED_SECONDS = 60.0


class Informer:
    """Lists and watches one kind of object.

    A deleted one is kept as last seen, as that says why.
    """

    def __init__(self, api: KubernetesApi, path: str, selector: str = "") -> None:
        self.failure: ApiError | None = None
        self._api, self._path, self._selector = api, path, selector
        self._last: dict[str, Json] = {}
        self._gone: set[str] = set()
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._stream: Any = None
        self._thread = threading.Thread(target=self._watch_forever, daemon=True)

    def start(self) -> None:
        """Begin to watch, unless that has begun already."""
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """End the watch."""
        self._stopped.set()
        if (stream := self._stream) is not None:
            # An older urllib3 cannot, and the thread then ends with its watch.
            with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
                stream.shutdown()

    def last(self, name: str) -> Json | None:
        """Return the object as it was last seen, even if it has been deleted."""
        return self._last.get(name)

    def exists(self, name: str) -> bool:
        """Whether the object has been seen and not deleted."""
        return name in self._last and name not in self._gone

    def add(self, created: Json) -> None:
        """Add an object that was just created, unless the watch has brought a newer version."""
        with self._changed:
            self._last.setdefault(created["metadata"]["name"], created)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait for changes until `condition` holds or the time is up."""
        with self._changed:
            self._changed.wait_for(condition, seconds)

    def _watch_forever(self) -> None:
        version, pause = "", _RETRY_SECONDS[0]
        while not self._stopped.is_set():
            try:
                version = version or self._list()
                for event in self._api.watch(self._path, self._selector, version, self._on_open):
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._store(event["object"], gone=event["type"] == "DELETED")
                pause = _RETRY_SECONDS[0]
            except ApiError as error:
                # After 410, the server no longer has the changes since that version. After any
                # other error it may not have them either, so both start again from a list.
                longest = _REFUSED_SECONDS if error.status == 403 else _RETRY_SECONDS[1]
                version, pause = "", min(2 * pause, longest)
                self.failure = None if error.status == 410 else error
            self._stream = None
            self._stopped.wait(pause)

    def _on_open(self, stream: object) -> None:
        """Only now is the failure over, since a right to list is no right to watch."""
        self._stream, self.failure = stream, None

    def _list(self) -> str:
        with self._changed:
            known = set(self._last)  # what is added from now on may be too new for the list
        items, version = self._api.list(self._path, self._selector)
        for item in items:
            self._store(item, gone=False)
        with self._changed:
            self._gone |= known - {item["metadata"]["name"] for item in items}
            self._changed.notify_all()
        return version

    def _store(self, resource: Json, *, gone: bool) -> None:
        name = resource["metadata"]["name"]
        resource["metadata"].pop("managedFields", None)  # these two are most of the bulk
        resource.get("status", {}).pop("images", None)
        with self._changed:
            self._last[name] = resource
            (self._gone.add if gone else self._gone.discard)(name)
            self._changed.notify_all()
