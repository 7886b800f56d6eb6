"""One test's namespace and machines, and what an administrator does to them."""

import uuid

from ruamel.yaml import YAML

from harness import ROOT, wait_for

EXAMPLES = ROOT / "examples/kubernetes"
GPU = "nvidia.com/gpu"
HEALTH = "sagemaker.amazonaws.com/node-health-status"
_CLUSTER_WIDE = {
    "Namespace",
    "Node",
    "PersistentVolume",
    "ClusterRole",
    "ClusterRoleBinding",
    "PriorityClass",
}
_GROUPS = {"Lease": "coordination.k8s.io/v1", "Job": "batch/v1"}
_GROUPS |= {"PriorityClass": "scheduling.k8s.io/v1"}
_GROUPS |= dict.fromkeys(
    ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"], "rbac.authorization.k8s.io/v1"
)


class Cluster:
    def __init__(self, plane, folder):
        self.plane, self.folder = plane, folder
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self._made = []
        for thing in self.example("rbac.yaml") + self.example("rbac-repair.yaml"):
            if thing["kind"] == "Namespace":
                thing["metadata"]["name"] = self.namespace
            self.create(thing["kind"], thing)
        wait_for(lambda: self.get("ServiceAccount", "default"))
        self.token = self.create("ServiceAccount", {"spec": {}}, "regrow-controller/token")
        self.token = self.token["status"]["token"]
        self.kubeconfig = plane.kubeconfig(folder / "kubeconfig", self.token, self.namespace)
        self.until_allowed("patch", "nodes")
        self.until_allowed("create", "pods")

    def example(self, name):
        text = (EXAMPLES / name).read_text()
        text = text.replace("namespace: regrow", f"namespace: {self.namespace}")
        return list(YAML(typ="safe").load_all(text.replace("/shared", f"{self.folder}/shared")))

    def path(self, kind, name=""):
        root = f"/apis/{_GROUPS[kind]}" if kind in _GROUPS else "/api/v1"
        scope = "" if kind in _CLUSTER_WIDE else f"/namespaces/{self.namespace}"
        return f"{root}{scope}/{kind.lower()}{'es' if kind.endswith('s') else 's'}/{name}".rstrip(
            "/"
        )

    def _call(self, verb, kind, name, body=None, **options):
        reply = self.plane.admin.request(verb, self.path(kind, name), json=body, **options)
        assert reply.is_success or (reply.status_code == 404 and verb != "POST"), reply.text
        return reply.json() if reply.is_success else None

    def create(self, kind, body, below=""):
        made = self._call("POST", kind, below, body, params={"fieldValidation": "Strict"})
        if kind in _CLUSTER_WIDE - {"Namespace"}:
            self._made.append((kind, made["metadata"]["name"]))
        return made

    def get(self, kind, name):
        return self._call("GET", kind, name)

    def all(self, kind):
        return self._call("GET", kind, "")["items"]

    def patch(self, kind, name, changes):
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        return self._call("PATCH", kind, name, changes, headers=headers)

    def delete(self, kind, name, **options):
        self._call("DELETE", kind, name, {"propagationPolicy": "Background", **options})

    def until_allowed(self, verb, resource, allowed=True):
        user = f"system:serviceaccount:{self.namespace}:regrow-controller"
        about = {"verb": verb, "resource": resource, "namespace": self.namespace}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        review = {"spec": {"user": user, "resourceAttributes": about}}
        wait_for(
            lambda: self.plane.admin.post(path, json=review).json()["status"]["allowed"] == allowed
        )

    def add_machines(self, *names, labels=None):
        for name in names:
            room = {"cpu": "8", "memory": "64Gi", "pods": "10", GPU: "1"}
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
            ready = [{"type": "Ready", "status": "True"}]
            status = {"capacity": room, "allocatable": room, "conditions": ready}
            self.create("Node", {"metadata": metadata, "status": status})

    def set_not_ready(self, machine):
        conditions = [{"type": "Ready", "status": "False", "reason": "KubeletNotReady"}]
        self.patch("Node", f"{machine}/status", {"status": {"conditions": conditions}})

    def label(self, machine, health):
        self.patch("Node", machine, {"metadata": {"labels": {HEALTH: health}}})

    def limit_gpus(self, most):
        hard = {f"requests.{GPU}": str(most)}
        quota = {"metadata": {"name": "gpus"}, "spec": {"hard": hard}}
        self.patch("ResourceQuota", "gpus", quota) or self.create("ResourceQuota", quota)
        wait_for(lambda: self.get("ResourceQuota", "gpus")["status"].get("hard") == hard)

    def pods(self):
        """Of the nodes, by their names."""
        labelled = [(pod["metadata"].get("labels", {}), pod) for pod in self.all("Pod")]
        return {labels["regrow/node"]: pod for labels, pod in labelled if "regrow/node" in labels}

    def name_of(self, node):
        return self.pods()[node]["metadata"]["name"]

    def priorities(self):
        return {node: pod["spec"]["priority"] for node, pod in self.pods().items()}

    def evict(self, node):
        name = self.name_of(node)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.create("Pod", eviction, f"{name}/eviction")

    def occupy(self, name, **more):
        """Someone else's pod, which needs a machine's GPU."""
        container = {"name": "other", "image": "other", "command": ["sleep", "infinity"]}
        container["resources"] = {"limits": {GPU: 1}}
        self.create(
            "Pod", {"metadata": {"name": name}, "spec": {"containers": [container], **more}}
        )

    def provider(self, container=None, pod=None, **keys):
        main = {"name": "main", "image": "regrow", "resources": {"limits": {GPU: 1}}}
        home = str(self.folder / "home")  # so that the checkpoints outlive the pods
        main["volumeMounts"] = [{"name": "home", "mountPath": home}]
        volumes = [{"name": "home", "hostPath": {"path": home}}]
        spec = {"containers": [main | (container or {})], "volumes": volumes, **(pod or {})}
        return {"kind": "kubernetes", "template": {"spec": spec}, "status_interval": 0.2, **keys}

    def on_the_volume(self):
        """A provider whose pods mount what the `volume` fixture has made."""
        mounts = {"volumeMounts": [{"name": "shared", "mountPath": str(self.folder / "shared")}]}
        volume = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}
        return self.provider(mounts, {"volumes": [volume]})

    def example_provider(self):
        """That of the manual's job, for the `volume` fixture and machines with one GPU."""
        [job] = self.example("job.yaml")
        job["provider"]["template"]["spec"]["containers"][0]["resources"]["limits"][GPU] = 1
        return job["provider"] | {"status_interval": 0.2}

    def assert_all_given_back(self):
        wait_for(lambda: not (self.pods() or self.all("Secret") or self.all("Lease")), "nothing")

    def remove_pods(self):
        for kind in ("Job", "Pod"):
            for thing in self.all(kind):
                self.delete(kind, thing["metadata"]["name"], gracePeriodSeconds=0)

    def clear(self):
        self.remove_pods()
        for kind, name in self._made:
            self.delete(kind, name)
