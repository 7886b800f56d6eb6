"""The Kubernetes provider's plugin, with the lookups and checks that run before a job starts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.job_file import parse_typed
from regrow.core.config.providers.kubernetes import Json, KubernetesSpec, agent_container
from regrow.core.config.spec import JobSpec
from regrow.core.providers import kubernetes_pods, kubernetes_volumes
from regrow.infra.providers.base import ProviderPlugin, require_own_address
from regrow.infra.providers.kubernetes.api import ApiError, KubernetesApi, with_defaults
from regrow.infra.providers.kubernetes.provider import LOW_CLASS, KubernetesProvider
from regrow.infra.state.default_store import with_default_store, without_default_store
from regrow.infra.state.home import JobFolder
from regrow.infra.system import files, network


def complete(spec: JobSpec) -> JobSpec:
    """Fill in the template itself, the context, the namespace and the checkpoint folder."""
    own = with_defaults(kubernetes_pods.section(spec))
    if own.template_file:
        own = own.model_copy(update={"template": _read_template(own), "template_file": None})
    spec = with_default_store(spec.model_copy(update={"provider": own}))
    with _as_bad_template():
        kubernetes_pods.build(spec, "", {}, "", kubernetes_pods.Scheduling())
        by_default = not without_default_store(spec).checkpoints.path
        if (
            by_default
            and not kubernetes_volumes.is_durable(spec)
            and (path := kubernetes_volumes.default_store(spec))
        ):
            store = spec.checkpoints.model_copy(update={"path": path})
            return spec.model_copy(update={"checkpoints": store})
    return spec


def _read_template(own: KubernetesSpec) -> Json:
    """A manifest of a Pod or of a PodTemplate will do too."""
    path = Path(str(own.template_file))
    document = parse_typed(files.read_text(path, "provider.template_file"), str(path))
    template = document.get("template", document) if isinstance(document, dict) else {}
    try:
        agent_container(template if isinstance(template, dict) else {}, own.container)
    except ValueError as error:
        raise BadInput(f"provider.template_file: {path} {error}.") from None
    return dict(template)


@contextmanager
def _as_bad_template() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError):
        raise BadInput(
            "provider.template: a list stands where a mapping belongs, or the reverse. Compare its "
            "labels, annotations, affinity, env and volumes with `kubectl explain pod`."
        ) from None


def check(spec: JobSpec) -> JobSpec:
    """Try the job's requests as dry runs.

    Returns it with its address and its low priority class.
    """
    api = KubernetesApi(own := kubernetes_pods.section(spec))
    try:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "regrow-"}}
        _try(api, api.secrets, secret)
        api.list(api.pods, f"{kubernetes_pods.JOB_LABEL}={kubernetes_pods.slug(spec.name)}")
        changes = {"low_priority_class": _low_class(api, spec)}
    except ApiError as error:
        raise BadInput(f"provider: {str(error).rstrip('.')}. {_advice(error)}") from None
    changes["controller_host"] = _controller_host(own, api)
    return spec.model_copy(update={"provider": own.model_copy(update=changes)})


def _try(api: KubernetesApi, path: str, body: Json) -> Json | None:
    """None if it is only a quota that stands in the way, as the job waits for that."""
    try:
        return api.create(path, body, dry_run=True)
    except ApiError as error:
        if error.is_quota:
            return None
        raise


def _priority(api: KubernetesApi, spec: JobSpec, low_class: str | None) -> int | None:
    """A dry run tells it, with no right to read priority classes."""
    own = kubernetes_pods.section(spec).model_copy(update={"low_priority_class": low_class})
    name, scheduling = (
        f"{kubernetes_pods.slug(spec.name)}-dry-run",
        kubernetes_pods.Scheduling(low=low_class is not None),
    )
    body = kubernetes_pods.build(
        spec.model_copy(update={"provider": own}), name, {}, name, scheduling
    )
    pod = _try(api, api.pods, body)
    return pod["spec"].get("priority", 0) if pod else None


def _low_class(api: KubernetesApi, spec: JobSpec) -> str | None:
    named, high = kubernetes_pods.section(spec).low_priority_class, _priority(api, spec, None)
    try:
        low = _priority(api, spec, named or LOW_CLASS)
    except ApiError as error:
        if named or error.is_transient or "PriorityClass" not in str(error):
            raise
        return None
    if high is None or low is None or low < high:
        return named or LOW_CLASS
    if named:
        raise BadInput(
            f"provider.low_priority_class: {named} has the priority {low}, which is not below the "
            f"job's, {high}. Name a lower class, or raise provider.priority_class."
        )
    return None


def _advice(error: ApiError) -> str:
    if error.status == 401:
        return "Renew the credentials of that kubeconfig."
    if error.status == 403 and " cannot " in str(error):
        return "Grant that right. examples/kubernetes/rbac.yaml has all that Regrow needs."
    if error.status == 404:
        return "Create the namespace, or correct provider.namespace."
    if error.is_transient:
        return "Check the network and provider.context, or try again later."
    return "Correct the pod template, the labels or the priority classes."


def _controller_host(own: KubernetesSpec, api: KubernetesApi) -> str:
    if not own.controller_host:
        try:
            return network.address_towards(str(urlsplit(api.url).hostname))
        except OSError:
            raise BadInput(
                f"provider.controller_host: is required, as no IPv4 route leads to {api.url}. "
                "Name the address at which the pods reach this machine."
            ) from None
    require_own_address(own.controller_host, "pods")
    return own.controller_host


def _link_output(spec: JobSpec, folder: JobFolder, run_id: str) -> None:
    """The output goes to the volume. The link says where, and works if that is mounted here too."""
    if is_s3(spec.checkpoints.path):
        return
    link, folder.output = folder.output, Path(kubernetes_volumes.output_location(spec, run_id))
    with suppress(OSError):  # a run with another provider has left files there
        if link.is_symlink():
            link.unlink()
        link.symlink_to(folder.output)


PLUGIN = ProviderPlugin(
    open=lambda spec, folder, removal_reasons, _: KubernetesProvider(spec, folder, removal_reasons),
    complete=complete,
    check=check,
    check_storage=kubernetes_volumes.require_durable,
    prepare_output=_link_output,
    output_store=kubernetes_volumes.submitted_output,
)
