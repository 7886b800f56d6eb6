"""A HyperPod manifest, run on a real control plane."""

import hashlib
import json
from pathlib import Path

import pytest

from harness import Job, wait_for

SECRET = "correct-horse-battery"
SCRIPT = """\
import hashlib, os, pathlib, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
token = os.environ["HF_TOKEN"]
print("token", token, hashlib.sha256(token.encode()).hexdigest())
print("sum", int(total), "in", pathlib.Path.cwd().name, os.environ["GREETING"], *sys.argv[1:])
pathlib.Path("begun").touch()
while not pathlib.Path("seen").exists():
    time.sleep(0.05)
dist.barrier()
"""
MANIFEST = f"""\
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: job
  labels: {{kueue.x-k8s.io/queue-name: lab}}
spec:
  nprocPerNode: "1"
  runPolicy: {{cleanPodPolicy: All}}
  replicaSpecs:
    - replicas: $NUM_NODES
      template:
        spec:
          volumes: [{{name: home, hostPath: {{path: $REGROW_HOME}}}}]
          containers:
            - name: main
              image: regrow
              volumeMounts: [{{name: home, mountPath: $REGROW_HOME}}]
              env: [{{name: HF_TOKEN, value: {SECRET}}}]
              command: [bash, -c]
              args:
                - |
                  cd "$CODE" && export GREETING=hello &&
                  hyperpodrun --nnodes=$NNODES train.py nodes=$NNODES 2>&1 | tee log
"""


@pytest.fixture
def placeholders(monkeypatch, tmp_path):
    monkeypatch.setenv("NUM_NODES", "2")
    monkeypatch.setenv("CODE", str(tmp_path / "my code"))


@pytest.mark.extended
def test_a_manifest_runs_and_only_workers_see_its_secret(placeholders, cluster, kubelet, site):
    cluster.add_machines("a", "b")
    (code := Path("my code")).mkdir()
    (code / "train.py").write_text(SCRIPT)
    Path("job.yaml").write_text(MANIFEST)
    job = Job(site, "job").start()
    wait_for(lambda: (code / "begun").exists() or job.process.poll() is not None)
    pods = list(cluster.pods().values())
    assert {pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for pod in pods} == {"lab"}
    assert SECRET not in json.dumps(pods)
    (code / "seen").touch()
    job.wait()
    said = job.terminal()
    assert "spec.runPolicy.cleanPodPolicy" in said
    assert site.regrow("logs", "job").stdout.count("sum 2 in my code hello nodes=2") == 2
    assert f"token *** {hashlib.sha256(SECRET.encode()).hexdigest()}" in said
    assert SECRET not in said
    files = [path for path in site.home.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    cluster.assert_all_given_back()
