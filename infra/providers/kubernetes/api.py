"""Calls the API server through the official client, in plain JSON."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line
from regrow.core.config.providers.kubernetes import Json, KubernetesSpec
from regrow.infra.providers.base import ProviderError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_SECONDS = (5, 30)
_WATCH_SECONDS = 120
_PAGE = 500


class ApiError(ProviderError):
    """A call to the API server has failed. `status` is 0 if no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(one_line(message, 600))
        self.status = status

    @property
    def is_quota(self) -> bool:
        """Whether a ResourceQuota has refused the request."""
        return self.status == 403 and any(
            words in str(self) for words in ("exceeded quota", "status unknown for quota")
        )

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, 401, 408, 409, 429) or self.status >= 500 or self.is_quota


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress an `ApiError` with one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def in_a_pod() -> bool:
    """Whether this process runs in a Kubernetes pod."""
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def _library() -> Any:
    try:
        import kubernetes
        import kubernetes.dynamic
    except ImportError:
        raise BadInput(
            "provider: kubernetes needs a library that this Python does not have. Install Regrow "
            "with its extra: pip install 'regrow[kubernetes]'"
        ) from None
    return kubernetes


def _configure(own: KubernetesSpec) -> tuple[Any, str | None, str]:
    """The client's settings, the context, and the namespace. As for kubectl, a kubeconfig wins."""
    kubernetes = _library()
    settings = kubernetes.client.Configuration()
    settings.retries = False  # the callers know what is worth another try
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    found = any(Path(one).expanduser().is_file() for one in files.split(os.pathsep))
    if not (found or in_a_pod()):
        raise BadInput(
            f"provider: kubernetes needs a cluster, but there is no kubeconfig at {files}, and "
            "this is not a pod. Set KUBECONFIG, or run `aws eks update-kubeconfig`."
        )
    try:
        if not found:
            kubernetes.config.load_incluster_config(settings)
            return settings, None, own.namespace or _OWN_NAMESPACE.read_text().strip()
        kubernetes.config.load_kube_config(files, own.context, settings, persist_config=False)
        contexts = _contexts(files, own.context)
    except Exception as error:  # noqa: BLE001 - a file of the wrong shape can raise anything
        # A parser's message would quote the file, which holds credentials.
        known = isinstance(error, kubernetes.config.ConfigException | OSError)
        raise BadInput(
            f"provider: {files if found else 'the service account'} cannot be used: "
            f"{one_line(str(error), 300) if known else 'it is not a kubeconfig'}. Check "
            "KUBECONFIG and provider.context with `kubectl config get-contexts`."
        ) from None
    namespace = own.namespace or contexts["context"].get("namespace") or "default"
    return settings, contexts["name"], namespace


def _contexts(files: str, wanted: str | None) -> Json:
    merged = _library().config.kube_config.KubeConfigMerger(files).config
    return dict(merged["contexts"].get_with_name(wanted or merged["current-context"]).value)


def with_defaults(own: KubernetesSpec) -> KubernetesSpec:
    """Fill in the context and namespace, so that a later process finds the same pods."""
    _, context, namespace = _configure(own)
    return own.model_copy(update={"context": context, "namespace": namespace})


class KubernetesApi:
    """A client for one namespace. Making one reads nothing and calls nothing."""

    nodes = "/api/v1/nodes"

    def __init__(self, own: KubernetesSpec) -> None:
        self.pods = f"/api/v1/namespaces/{own.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{own.namespace}/secrets"
        self.leases = f"/apis/coordination.k8s.io/v1/namespaces/{own.namespace}/leases"
        self._own = own
        self._dynamic: Any = None
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return str(self._client().configuration.host)

    def get(self, path: str) -> Json | None:
        """Return the object, or None if there is none."""
        with ignoring(404):
            return self._call("GET", path)
        return None

    def list(self, path: str, selector: str = "") -> tuple[list[Json], str]:
        """Return the objects, and the version from which to watch them."""
        items: list[Json] = []
        query = {"labelSelector": selector, "limit": _PAGE}
        while True:
            page = self._call("GET", path, query=query)
            items += page["items"]
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def create(self, path: str, body: Json, *, dry_run: bool = False) -> Json:
        """Create an object. A misspelt field is an error, which the server would otherwise drop."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._call("POST", path, body, query)

    def patch(self, path: str, changes: Json) -> Json:
        """Apply a JSON merge patch."""
        return self._call("PATCH", path, changes, content_type="application/merge-patch+json")

    def delete(self, path: str, **options: object) -> None:
        """Delete the object, if it exists."""
        with ignoring(404):
            self._call("DELETE", path, {"kind": "DeleteOptions", "apiVersion": "v1", **options})

    def watch(
        self, path: str, selector: str, version: str, on_open: Callable[[Any], None]
    ) -> Iterator[Json]:
        """Yield watch events. `on_open` gets the response, so that another thread can end it."""
        query = {"labelSelector": selector, "resourceVersion": version, "watch": "true"}
        query |= {"allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        with self._translated():
            timeout = (_TIMEOUT_SECONDS[0], _WATCH_SECONDS + _TIMEOUT_SECONDS[1])
            on_open(response := self._send("GET", path, None, query, timeout))
            try:
                for line in filter(None, _library().watch.watch.iter_resp_lines(response)):
                    if (event := json.loads(line))["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    yield event
            finally:
                response.close()

    def _call(
        self, verb: str, path: str, body: Json | None = None, query: Json | None = None, **more: str
    ) -> Json:
        with self._translated():
            response = self._send(verb, path, body, query or {}, _TIMEOUT_SECONDS, **more)
            return dict(json.loads(response.data))

    def _send(
        self, verb: str, path: str, body: Json | None, query: Json, timeout: object, **more: str
    ) -> Any:
        options = {"query_params": list(query.items()), "_request_timeout": timeout, **more}
        return self._client().request(verb, path, body, serialize=False, **options)

    def _client(self) -> Any:
        """The dynamic client sends a template as it is, whatever release it was written for."""
        with self._lock:
            if self._dynamic is None:
                kubernetes = _library()
                client = kubernetes.client.ApiClient(_configure(self._own)[0])
                self._dynamic = kubernetes.dynamic.DynamicClient(client, discoverer=lambda *_: None)
            return self._dynamic

    @contextmanager
    def _translated(self) -> Iterator[None]:
        from urllib3.exceptions import HTTPError

        try:
            yield
        except BadInput as error:  # the kubeconfig has changed since the job began
            raise ApiError(0, str(error)) from None
        except (HTTPError, OSError, ValueError) as error:
            raise ApiError(0, f"the API server at {self.url} does not answer: {error}") from None
        except Exception as error:
            if not isinstance(error, _library().client.ApiException):
                raise
            raise ApiError(error.status or 0, _message(error)) from None


def _message(error: Any) -> str:
    with contextlib.suppress(TypeError, ValueError, KeyError):
        return str(json.loads(error.body)["message"])
    return f"the API server answers {error.status or 'with an error'}: {error.reason}"
