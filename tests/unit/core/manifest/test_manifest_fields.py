"""What a manifest's fields become, and what the commands say about them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from in_process_cli import regrow
from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs

FULL = """\
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPytorchJob
metadata:
  name: &job vision-${RUN}
  namespace: lab
  labels: {kueue.x-k8s.io/queue-name: lab-queue, revision: 7}
spec:
  nprocPerNode: "$GPUS"
  elasticPolicy:
    minReplicas: 1
    maxReplicas: 7
    replicaIncrementStep: 2
    gracefulShutdownTimeoutInSeconds: 100
    scalingTimeoutInSeconds: 0
    faultyScaleDownTimeoutInSeconds: 9
  runPolicy:
    jobMaxRetryCount: 0
    startupDeadlineSeconds: 1234
    cleanPodPolicy: None
    activeDeadlineSecond: 5
    restartPolicy: {maxFullJobRestarts: 1, scaleUpSnoozeTimeInSeconds: 70}
    logMonitoringConfiguration:
      - name: slow
        logPattern: 'speed (\\d+)$'
        metricThreshold: 2.5
        operator: lt
        metricEvaluationDataPoints: 4
        stopPattern: done
      - {name: slow, logPattern: ready, expectedStartCutOffInSeconds: 30}
      - {name: idle, logPattern: anything}
      - {name: bad, logPattern: .*OOM, faultOnMatch: True}
  replicaSpecs:
    - replicas: ${NODES}
      spares: 2
      template:
        spec:
          hostNetwork: True
          nodeSelector: {fast: true}
          volumes: [{name: code, configMap: {name: code, defaultMode: 0755}}]
          containers:
            - {name: helper, image: logs:1, command: [sh, -c, 'tail $HOME/${RUN}']}
            - name: main
              image: ${IMAGE}
              resources: {limits: {nvidia.com/gpu: ${GPUS}}}
              env: [{name: JOB, value: *job}, {name: OUT, value: /out/$(JOB)}, {name: N, value: 1}]
              command: [/usr/local/bin/hyperpodrun]
              args: [--tee, 3, --nnodes=${NODES}, train.py, 3e-4, 010, no, $(OUT)]
"""
SET = {"RUN": "a1", "GPUS": "4", "NODES": "3", "IMAGE": "trainer:2"}


def validate(*words):
    command = [sys.executable, "-m", "regrow", "validate", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_each_field_is_mapped(write):
    os.environ.update(SET)
    spec, remarks, obstacles, _ = specs.load(write(FULL))
    assert (spec.name, spec.nodes, spec.spares, spec.procs_per_node) == ("vision-a1", 3, 2, 4)
    assert spec.command == ["train.py", "3e-4", "010", "no", "/out/vision-a1"]
    assert spec.env == {"JOB": "vision-a1", "OUT": "/out/vision-a1", "N": "1"}
    elastic = spec.elastic
    assert list(elastic.allowed) == [1, 3, 5, 7]
    waits = (elastic.grace, elastic.scale_up_after, elastic.shrink_after, elastic.stable_for)
    assert waits == (100, 0, 9, 70)
    assert (spec.recovery.max_restarts, spec.recovery.join_timeout) == (0, 1234)
    slow, ready, bad = spec.health.log_rules
    assert (slow.pattern, slow.operator, slow.threshold) == (r"speed (\d+)$", "lt", 2.5)
    assert (slow.data_points, slow.stop_pattern) == (4, "done")
    assert (ready.name, ready.start_within, bad.fault_on_match) == ("slow-2", 30, True)
    provider = spec.provider
    assert (provider.kind, provider.namespace, provider.container) == ("kubernetes", "lab", "main")
    assert provider.labels == {"kueue.x-k8s.io/queue-name": "lab-queue", "revision": "7"}
    pod = provider.template["spec"]
    assert (pod["hostNetwork"], pod["nodeSelector"]) == (True, {"fast": "true"})
    assert pod["volumes"][0]["configMap"]["defaultMode"] == 0o755
    assert pod["containers"][0]["command"][-1] == "tail $HOME/a1"
    assert pod["containers"][1]["resources"] == {"limits": {"nvidia.com/gpu": 4}}
    assert not obstacles
    assert sorted(line.strip().partition(": ")[0] for line in remarks[1:]) == [
        "command, --tee",
        "spec.runPolicy.activeDeadlineSecond",
        "spec.runPolicy.cleanPodPolicy",
        "spec.runPolicy.logMonitoringConfiguration[2]",
        "spec.runPolicy.restartPolicy.maxFullJobRestarts",
    ]
    assert "Did you mean activeDeadlineSeconds?" in remarks[-1]


def test_the_json_is_alone_on_stdout_and_loads_as_the_same_job(write):
    os.environ.update(SET)
    done = validate(write(FULL), "--json")
    assert (done.returncode, "cleanPodPolicy" in done.stderr) == (0, True)
    Path("again.json").write_text(done.stdout)
    again = specs.from_file(Path("again.json"))
    assert again.model_dump(mode="json") == json.loads(done.stdout)


def test_a_missing_number_is_an_error_that_names_every_missing_variable(write):
    said = regrow("validate", write(FULL), code=2)
    assert "replicas: NODES is not set, and this number depends on it" in said
    assert all(name in said for name in SET)
    assert "HOME" not in said


def test_other_missing_variables_only_stop_a_run(write):
    os.environ.update(GPUS="4", NODES="3")
    assert "image: IMAGE is not set" in regrow("validate", write(FULL))
    assert "image: IMAGE is not set" in regrow("run", "job.yaml", code=2)
    assert not Path("home/jobs").exists()


def test_an_option_stands_for_a_placeholder(write):
    os.environ.update(SET)
    del os.environ["NODES"]
    assert specs.from_file(write(FULL), {"nodes": 5}).nodes == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_manifest_saved_on_windows_is_read(write, encoding):
    os.environ.update(SET)
    expected = specs.from_file(path := write(FULL))
    path.write_bytes(FULL.replace("\n", "\r\n").encode(encoding))
    assert specs.from_file(path) == expected


@pytest.mark.parametrize(
    ("policy", "replicas", "allowed", "start"),
    [
        (
            {"maxReplicas": 4, "replicaIncrementStep": 1, "replicaDiscreteValues": [2, 4, 8]},
            4,
            [2, 4],
            4,
        ),
        ({"replicaDiscreteValues": [2, 4, 8]}, 5, [2, 4, 8], 4),
        ({"minReplicas": 2, "maxReplicas": 3}, 1, [2, 3], 2),
        ({"minReplicas": 2, "maxReplicas": 3}, 9, [2, 3], 3),
        ({"minReplicas": 2, "maxReplicas": 3}, None, [2, 3], 2),
    ],
)
def test_an_elastic_job_starts_at_a_size_that_it_allows(load, policy, replicas, allowed, start):
    spec, remarks, *_ = load(replicas=replicas, elasticPolicy=policy)
    assert (list(spec.elastic.allowed), spec.nodes) == (allowed, start)
    assert any(f"starts at {start}" in one for one in remarks) == (replicas not in (start, None))


@pytest.mark.parametrize(
    ("field", "flag", "procs"),
    [("gpu", "auto", "auto"), (None, "3", 3), ("auto", "3", 3), ("2", "3", 2), ("2", "$UNSET", 2)],
)
def test_the_launcher_gives_the_numbers_that_the_spec_lacks(load, field, flag, procs):
    command = ["torchrun", "--nnodes=5", f"--nproc-per-node={flag}", "--max_restarts=8", "a.py"]
    spec = load(command, replicas=None, nprocPerNode=field).spec
    assert (spec.nodes, spec.procs_per_node, spec.recovery.max_restarts) == (5, procs, 8)


def group(manifest, priority, command=("hyperpodrun", "a.py"), **counts):
    one = manifest(command, pod={"priorityClassName": priority}, container={"name": priority})
    template = one["spec"]["replicaSpecs"][0]["template"]
    labels = {"team": "vision", "kueue.x-k8s.io/priority-class": priority}
    return {"template": template | {"metadata": {"labels": labels}}, **counts}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("policy", [{"maxReplicas": 8}, {}])
def test_the_entry_that_grows_gives_the_low_priority(load, manifest, policy, order):
    groups = [
        group(manifest, "high", replicas=2),
        group(manifest, "low", replicas=0, maxReplicas=6),
    ]
    policy = policy | {"minReplicas": 2, "replicaIncrementStep": 2}
    spec, remarks, obstacles, _ = load(replicaSpecs=groups[::order], elasticPolicy=policy)
    assert (spec.nodes, list(spec.elastic.allowed)) == (2, [2, 4, 6, 8])
    assert spec.provider.template["spec"]["priorityClassName"] == "high"
    assert spec.provider.low_priority_class == "low"
    assert spec.provider.low_priority_labels == {"kueue.x-k8s.io/priority-class": "low"}
    assert (remarks, obstacles) == ([], [])


def test_templates_that_really_differ_only_stop_a_run(load, manifest):
    groups = [
        group(manifest, "high", replicas=1),
        group(manifest, "low", ["hyperpodrun", "b.py"], replicas=3),
    ]
    spec, remarks, [obstacle], _ = load(replicaSpecs=groups)
    assert (spec.nodes, spec.command, spec.provider.low_priority_class) == (4, ["a.py"], None)
    assert obstacle.startswith("spec.replicaSpecs[1].template.spec.containers[0].command[1]: diff")
    assert "its priority and labels" in remarks[-1]


def test_a_namespace_that_is_yet_to_be_filled_in_only_stops_a_run(load):
    assert load(metadata={"namespace": "<team>"}).obstacles == [
        "metadata.namespace: fill in <team>."
    ]


def test_half_a_character_is_refused_and_a_whole_one_is_kept(manifest, write, load):
    path = write(manifest(container={"name": "a\ud800"}))
    assert "half of a surrogate pair" in regrow("validate", path, "--json", code=2)
    os.environ["IMAGE"] = os.fsdecode(b"a\xff")
    path = write(manifest(container={"image": "$IMAGE"}))
    assert "not UTF-8" in regrow("validate", path, "--json", code=2)
    assert load(env={"NOTE": "\U0001f331"}).spec.env == {"NOTE": "\U0001f331"}


def test_several_documents(manifest, write):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "board"}}
    second = manifest(metadata={"name": "second"}, replicas=6)
    path = write("# nothing", service, manifest(), {"kind": "List", "items": [second]}, "")
    said = regrow("validate", path)
    assert "Service board: it is not applied" in said
    assert "name: tuning" in said
    assert "nodes: 6" in regrow("validate", path, "--name", "second")
    for options in ([], ["--name", "third"]):
        assert "2 jobs: tuning, second. Choose one" in regrow("run", path, *options, code=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"replicas": "many"}, "replicas: 'many' must be a whole number"),
        ({"replicas": 0}, "replicas: 0 must be at least 1"),
        ({"nprocPerNode": "X"}, "spec.nprocPerNode: 'X' must be a whole number"),
        ({"command": ["torchrun", "--nproc-per-node=$G", "a.py"]}, "G is not set here"),
        ({"replicaSpecs": []}, "spec.replicaSpecs: needs an entry"),
        ({"replicaSpecs": [{"replicas": 1}]}, "containers: needs a container"),
        ({"runPolicy": ["x"]}, "spec.runPolicy: must be a mapping"),
        ({"elasticPolicy": {"minReplicas": 3, "maxReplicas": 2}}, "minReplicas 3 above maxRep"),
        (
            {
                "runPolicy": {
                    "logMonitoringConfiguration": [{"logPattern": "(", "faultOnMatch": True}]
                }
            },
            "logMonitoringConfiguration[0].logPattern: '(' must be a Python regular expression",
        ),
    ],
)
def test_bad_input_is_explained_in_the_manifests_words(manifest, write, fields, message):
    assert message in regrow("validate", write(manifest(**fields)), code=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "apiVersion: kubeflow.org/v1\nkind: PyTorchJob",
            "holds PyTorchJob, and Regrow reads only",
        ),
        ("apiVersion: v1\n{{- if .Values.x }}\nkind: x", "Helm or Jinja template"),
        ("apiVersion: v1\nspec:\n  a: b\n  ...\n  c: d", "A line of dots"),
        ("apiVersion:\xa0v1\nkind: x", "A no-break space"),
        ("apiVersion: v1\nspec: &a [*a]", "no whole anchor"),
    ],
)
def test_what_is_no_such_manifest_is_refused(write, text, message):
    assert message in regrow("validate", write(text), code=2)


def test_a_suspended_job_is_not_started(manifest, write):
    path = write(manifest(runPolicy={"suspend": True}))
    assert "suspend: is true" in regrow("run", path, code=2)


def test_a_run_lists_what_has_no_effect(manifest, write):
    path = write(manifest(runPolicy={"cleanPodPolicy": "All"})).rename("job.yaml-template")
    said = regrow("run", "--fresh", "--resume", path, code=2)
    assert "no effect:\n  spec.runPolicy.cleanPodPolicy" in said


def test_the_other_commands_read_a_manifest(manifest, write):
    path = write(manifest())
    Path("log").write_text("all is well\n")
    assert "ignore" in regrow("diagnose", "log", "--job", path)
    assert "no `retrain` section" in regrow("retrain", path, code=2)
    assert "Only a hyperpod job" in regrow("lifecycle", path, code=2)


@pytest.mark.parametrize("provider", ["launch", "{kind: launch, one_machine: true}"])
def test_a_job_file_cannot_name_the_launch_provider(write, provider):
    with pytest.raises(BadInput, match=r"provider.kind: 'launch' must be one of: local, ec2"):
        specs.from_file(write(f"command: [ls]\nprovider: {provider}"))


def test_the_example():
    os.environ.update(NUM_NODES="2", IMAGE="trainer:1", STEPS="50")
    spec, remarks, obstacles, _ = specs.load(ROOT / "examples/hyperpod_job.yaml")
    assert (spec.command, spec.setup) == (["elastic_tokens.py", "--steps", "50"], "cd /examples")
    assert (remarks, obstacles) == ([], [])


def test_the_usual_shape():
    if not (path := ROOT.parent / "shared/data/hyperpod-job.yaml").exists():
        pytest.skip("there is no shared folder")
    os.environ.update(NUM_NODES="4", IMAGE="trainer:1")
    spec = specs.from_file(path)
    assert (spec.nodes, spec.spares, spec.procs_per_node) == (4, 1, 8)
    assert (spec.command, spec.elastic.sizes) == (["/code/train.py", "--lr=1e-4"], [2, 4, 8])
