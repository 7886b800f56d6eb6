from pathlib import Path

import pytest

from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs


def load(text, name="job.yaml"):
    Path("train.py").touch()
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return specs.from_file(Path(name))


def test_only_the_command_is_required(tmp_path):
    spec = load("command: [train.py]", "my job (2).yaml")
    assert (spec.name, spec.nodes, spec.spares, spec.workdir) == ("my-job-2", 1, 0, str(tmp_path))
    assert spec.checkpoints.path == str(tmp_path / "home/jobs/my-job-2/checkpoints")


def test_words_reach_the_script_as_they_were_typed():
    spec = load("command: [train.py, 3e-4, 010, no, 1.10, 2024-01-02]\nenv: {A: true, B: 0x10}")
    assert spec.command[1:] == ["3e-4", "010", "no", "1.10", "2024-01-02"]
    assert spec.env == {"A": "true", "B": "0x10"}
    assert load("command: python train.py --tag 'a > b'").command[2:] == ["--tag", "a > b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_is_read(encoding):
    assert load("command: [train.py, é]\r\nnodes: 2\r\n".encode(encoding)).command[1] == "é"


def test_anchors_and_merge_keys_work():
    spec = load("command: [train.py]\nenv:\n  <<: {A: x, B: y}\n  B: &z z\n  C: *z")
    assert spec.env == {"A": "x", "B": "z", "C": "z"}


@pytest.mark.parametrize(
    ("text", "steps", "seconds"),
    [("500 steps", 500, None), ("1 step", 1, None), ("10m", None, 600), ("90", None, 90)],
)
def test_intervals(text, steps, seconds):
    every = load(f"command: [train.py]\ncheckpoints: {{every: {text}}}").checkpoints.every
    assert (every.steps, every.seconds) == (steps, seconds)


def test_a_resolved_job_reads_back_as_itself():
    spec = load(
        "command: [train.py]\nretrain: {data: 's3://bucket/data/', metric: m, registry: models}\n"
        "provider: {kind: ec2, stack: s, ami: ami-1, instance_type: 'a.b, c.d', efa: yes, region: }"
    )
    assert (spec.provider.instance_type, spec.retrain.data) == (["a.b", "c.d"], "s3://bucket/data")
    assert load(spec.model_dump_json()) == spec


def test_every_error_is_listed_with_its_field():
    with pytest.raises(specs.InvalidJob) as caught:
        load(
            "command: [absent.py]\nname: ../up\nnodes: 0\nspare: 1\nmax_restarts: 2\n"
            "checkpoints: {every: often, kep: 1}\nsecrets: [TOKEN=hunter2]\nprovider: cloud"
        )
    problems = dict(problem.split(": ", 1) for problem in caught.value.problems)
    assert problems["spare"] == "unknown key. Did you mean `spares`?"
    assert problems["max_restarts"] == "unknown key. Did you mean `recovery.max_restarts`?"
    assert problems["checkpoints.kep"] == "unknown key. Did you mean `checkpoints.keep`?"
    assert problems["nodes"] == "'0' must be greater than or equal to 1"
    assert {"command", "name", "checkpoints.every", "secrets.0", "provider.kind"} <= problems.keys()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must hold keys and values"),
        ("- train.py", "must hold keys and values"),
        ("nodes: 2", "command: is required"),
        ("command: [train.py]\nnodes: 1\nnodes: 2", "line 3: found duplicate key .nodes"),
        ("command: [train.py\nnodes: 1", "line 2: not valid YAML"),
        (b"command: [\xff]", "UTF-8"),
        ("command: []", "must not be empty"),
        ("command: train.py 'open", "No closing quotation"),
        ("command: [train.py]\nnodes: 1.5", "must be a whole number"),
        ("command: [train.py]\nworkdir: nowhere", "is not a folder"),
        ("command: [train.py]\ncheckpoints: {path: 'gs://bucket/b'}", "or s3://bucket/prefix"),
        ("command: [train.py]\nrecovery: {heartbeat_timeout: -3}", "positive duration"),
        ("command: train.py > out.txt", "no shell runs it"),
        ("command: [train.py]\nenv: {RANK: 3}", "env.RANK: is set by Regrow"),
        ("command: [train.py]\nrecovery: {heartbeat_timeout: 100ms}", "'100ms' must be at least"),
        ("command: train.py\nprovider: ec2", "provider: ec2 needs `ami`, `instance_type`, `inst"),
        ("command: train.py\nprovider: {ami: ami-1}", "provider.kind: is required"),
        ("command: train.py\nprovider: {kind: ec2, launch_template: a}", "needs a `bucket`"),
        ("command: train.py\nprovider: {kind: ec2, subnet: a}", "mean `provider.subnets`"),
        ("command: train.py\nprovider: {kind: ec2, spot: maybe}", "provider.spot: 'maybe' must"),
        ("command: train.py\nprovider: {kind: hyperpod}", "needs `cluster`"),
        ("command: train.py\nretrain: {data: d}", "retrain.metric: is required"),
        ("command: train.py\nretrain: {data: d, metric: m, mode: low}", "'min' or 'max'"),
        ("command: [torchrun, train.py]", "Leave torchrun out"),
    ],
)
def test_a_bad_file_is_explained(text, said):
    with pytest.raises(BadInput, match=said):
        load(text)


@pytest.mark.parametrize(
    ("text", "nodes", "allowed"),
    [
        ("elastic: {min_nodes: 2, max_nodes: 4}", 2, [2, 3, 4]),
        ("nodes: 3\nelastic: {min_nodes: 2}", 3, [2, 3]),
        ("elastic: {min_nodes: 2, max_nodes: 7, step: 2}", 2, [2, 4, 6]),
        ("nodes: 4\nelastic: {sizes: [8, 2, 4]}", 4, [2, 4, 8]),
    ],
)
def test_the_sizes_of_an_elastic_job(text, nodes, allowed):
    spec = load(f"command: train.py\n{text}")
    assert (spec.nodes, list(spec.elastic.allowed)) == (nodes, allowed)
    assert spec.elastic.stable_for == spec.elastic.scale_up_after
    assert load(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{min_nodes: 1}", "elastic.max_nodes: is required"),
        ("{min_nodes: 4, max_nodes: 2}", "min_nodes 4 above max_nodes 2"),
        ("{min_nodes: 0, max_nodes: 2}", "min_nodes: '0' must be greater"),
        ("{max_nodes: 4, step: 2, sizes: [1, 3]}", "both `step` and `sizes`"),
        ("{max_nodes: 4, sizes: [2, 8]}", "8 in `sizes`, which is above max_nodes 4"),
        ("{min_nodes: 2, max_nodes: 4, step: 3}", "could never grow"),
        ("{min_nodes: 2, max_nodes: 4}\nnodes: 1", r"nodes: 1 is not a size .* \(2, 3, 4\)"),
        ("{min_nodes: 2, max_nodes: 4, step: 2}\nnodes: 3", "nodes: 3 is not a size"),
        ("{max_nodes: 2, scale_config: {3: {lr: 0.1}}}", "scale_config: 3 is not a size"),
        ("{max_nodes: 2, scale_config: {2: {lr: -1}}}", "scale_config.2.lr"),
        ("{max_nodes: 2, shrink_after: -5}", "elastic.shrink_after"),
    ],
)
def test_a_contradictory_policy_is_refused(text, said):
    with pytest.raises(BadInput, match=said):
        load(f"command: train.py\nelastic: {text}")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("signals: {xid63: reboot}", "health: has 'xid63' in `signals`, which is no cause"),
        ("signals: {xid_63: drain}", "signals.xid_63.action: 'drain' must be 'ignore'"),
        ("signals: {mine: {pattern: a}}", "signals.mine.action: is required"),
        ("signals: {mine: {action: fail, pattern: '('}}", "must be a Python regular expression"),
        ("signals: {mine: {action: fail, pattern: 'a*'}}", "fits any line"),
        ("log_rules: [{name: a, pattern: b}]", "log_rules.0: could never fire"),
        ("log_rules: [{name: a, logPattern: b}]", "Did you mean `pattern`"),
        ("log_rules: [{name: a, pattern: b, threshold: 1}]", "only one of `operator` and"),
        ("log_rules: [{name: a, pattern: b, threshold: 1, operator: lt}]", "no group in"),
        ("log_rules: [&a {name: a, pattern: b, start_within: 1}, *a]", "two log rules named 'a'"),
        ("logMonitoringConfiguration: []", "Did you mean `health.log_rules`"),
    ],
)
def test_a_bad_health_section_is_explained(text, said):
    with pytest.raises(BadInput, match=said):
        load(f"command: train.py\nhealth:\n  {text}")


def test_a_health_section_reads_back_as_itself():
    spec = load(
        "command: train.py\nhealth:\n  signals: {xid_63: reboot}\n"
        "  log_rules: [{name: a, pattern: '(.*)', repeat_within: 2m, stop_pattern: }]"
    )
    assert spec.health.log_rules[0].repeat_within == 120
    assert load(spec.model_dump_json()) == spec


IN_PODS = """
command: [train.py, 010]
provider:
  kind: kubernetes
  labels: {tier: 1}
  template:
    metadata: {labels: {day: 2024-01-02, on: "1"}}
    spec:
      hostNetwork: yes
      nodeSelector:
      volumes: [{name: keys, secret: {defaultMode: 0644}}]
      containers:
        - <<: {name: main, image: repo:1.10}
          env: [{name: A, value: "true"}, {name: B, value: ''}, {name: C, value: 'null'}]
          resources: {limits: {cpu: 0.5, memory: 1Gi, nvidia.com/gpu: 8}}
"""


def test_a_pod_template_keeps_its_types_and_reads_back_as_itself():
    spec = load(IN_PODS)
    assert (spec.command[1], spec.provider.labels) == ("010", {"tier": "1"})
    assert spec.provider.template["metadata"] == {"labels": {"day": "2024-01-02", "on": "1"}}
    pod = spec.provider.template["spec"]
    assert (pod["hostNetwork"], pod["nodeSelector"]) == (True, None)
    assert pod["volumes"][0]["secret"] == {"defaultMode": 0o644}
    [main] = pod["containers"]
    assert (main["image"], [one["value"] for one in main["env"]]) == (
        "repo:1.10",
        ["true", "", "null"],
    )
    assert main["resources"]["limits"] == {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": 8}
    assert load(spec.model_dump_json(indent=2), "job.json") == spec


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("k8s", "'k8s' must be one of: local, ec2, hyperpod, slurm, kubernetes.$"),
        ("kubernetes", "kubernetes needs a pod `template`"),
        ("{kind: kubernetes, template: pod.yaml}", "template: 'pod.yaml' must be a mapping"),
        ("{kind: kubernetes, template: {containers: []}}", "at `spec.containers`"),
        ("{kind: kubernetes, template_file: pod.yaml}", "there is no file"),
        ("{kind: kubernetes, template_file: a, labels: {regrow/job: b}}", "is reserved"),
        ("{kind: kubernetes, template_file: a, image: b}", "provider.template"),
        (
            "{kind: kubernetes, container: b, template: {spec: {containers: [{name: a}]}}}",
            "no container 'b' in its pod template. Name one of: a",
        ),
    ],
)
def test_a_bad_kubernetes_provider_is_explained(text, said):
    with pytest.raises(BadInput, match=said):
        load(f"command: train.py\nprovider: {text}")
