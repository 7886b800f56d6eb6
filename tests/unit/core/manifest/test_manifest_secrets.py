"""A secret reaches the workers, and nothing else."""

import os
import subprocess

import pytest

from in_process_cli import regrow
from regrow.infra.jobs import specs

PLAIN = "correct-horse-battery"
SHAPED = "hf_" + "aB3" * 11
SIDECAR = {"name": "sync", "image": "sync:1"}


def everything_shown(path):
    return regrow("validate", path) + regrow("validate", path, "--json")


@pytest.mark.parametrize(
    ("command", "env", "name", "value"),
    [
        ("hyperpodrun a.py", {"HF_TOKEN": "${HF_TOKEN}"}, "HF_TOKEN", PLAIN),
        ("hyperpodrun a.py", {"HUB": "$HF_TOKEN"}, "HUB", PLAIN),
        ("hyperpodrun a.py", {"WANDB_API_KEY": "$INNOCENT"}, "WANDB_API_KEY", "plain-looking"),
        ("hyperpodrun a.py", {"DB_PASSWORD": "pw7x"}, "DB_PASSWORD", "pw7x"),
        ("hyperpodrun a.py", {"ANY": SHAPED}, "ANY", SHAPED),
        ("hyperpodrun a.py", {"DB": "pg://me:pw7x@db"}, "DB", "pg://me:pw7x@db"),
        ("hyperpodrun a.py", {"A_TOKEN": "pw7x", "B": "$(A_TOKEN)"}, "B", "pw7x"),
        ("export HF_TOKEN=$HF_TOKEN\nhyperpodrun a.py", {}, "HF_TOKEN", PLAIN),
        ("export HUB='$HF_TOKEN'\nhyperpodrun a.py", {}, "HUB", PLAIN),
        ("export MY_TOKEN='pw7 x'\nhyperpodrun a.py", {}, "MY_TOKEN", "pw7 x"),
        ("export MY_TOKEN=${MY_TOKEN:-pw7x}\nhyperpodrun a.py", {}, "MY_TOKEN", "pw7x"),
        ("export HF_TOKEN=${HF_TOKEN:-pw7x}\nhyperpodrun a.py", {}, "HF_TOKEN", PLAIN),
        ('export API_KEY="${K:-pw7x}"\nhyperpodrun a.py', {}, "API_KEY", "pw7x"),
        ("hyperpodrun a.py", {"MY_TOKEN": "weak"}, "MY_TOKEN", "weak"),
        ("# export MY_TOKEN=pw7x\nMY_TOKEN=pw7x hyperpodrun a.py", {}, "MY_TOKEN", "pw7x"),
    ],
)
def test_a_secret_variable_travels_by_name(manifest, write, command, env, name, value):
    os.environ.update(HF_TOKEN=PLAIN, INNOCENT="plain-looking")
    said = everything_shown(path := write(manifest(command, env)))
    assert value not in said
    assert "Warning" not in said
    spec = specs.to_run(path, {}, print)
    specs.check_secrets(spec)
    assert (name in spec.secrets, os.environ[name]) == (True, value)
    assert value not in spec.model_dump_json()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["hyperpodrun", "--no-python", "echo", "--hf_token=$HF_TOKEN"], f"--hf_token={PLAIN}"),
        (["hyperpodrun", "--no-python", "echo", "--api-key", "pw7x"], "--api-key pw7x"),
        (["hyperpodrun", "--no-python", "echo", f"x:{SHAPED}:y"], f"x:{SHAPED}:y"),
        ("hyperpodrun --no-python echo '${HF_TOKEN}'", PLAIN),
        ("hyperpodrun --no-python echo +hub.token='pw7x'", "+hub.token=pw7x"),
        (
            "ARGS='--n 1 --password pw7x'\nhyperpodrun --no-python echo $ARGS",
            "--n 1 --password pw7x",
        ),
        ("A=(--password pw7x)\nhyperpodrun --no-python echo ${A[@]}", "--password pw7x"),
    ],
)
def test_a_secret_argument_is_put_in_by_the_workers_shell(manifest, write, command, words):
    os.environ["HF_TOKEN"] = PLAIN
    said = everything_shown(path := write(manifest(command)))
    assert not any(value in said for value in (PLAIN, SHAPED, "pw7x"))
    spec = specs.to_run(path, {}, print)
    specs.check_secrets(spec)
    variables = {name: os.environ[name] for name in ("PATH", *spec.secrets)}
    assert subprocess.check_output(spec.command, env=variables, text=True).strip() == words


def test_a_secret_before_the_launcher_is_hidden_with_a_warning(manifest, write):
    block = f"hub login --token pw7x\ncat > key <<END\n{SHAPED}\nEND\nhyperpodrun a.py"
    said = everything_shown(write(manifest(block)))
    assert not any(value in said for value in (SHAPED, "pw7x"))
    assert "which only workers get" in said


@pytest.mark.parametrize(
    "line",
    [
        ': "${DB_PASSWORD:=VALUE}"',
        "cd /x # was DB_PASSWORD=VALUE",
        "A=(x # VALUE\n)",
        "aws configure set aws_secret_access_key VALUE",
        "git config --global hub.token 'VALUE'",
        "wandb login VALUE",
        "wandb login --host https://w.example --relogin \\\n VALUE",
        "python -c \"import wandb; wandb.login(key='VALUE')\"",
        "docker login -u me -p VALUE registry",
        "echo VALUE | docker login -u me --password-stdin",
        "curl -u me:VALUE https://files.example",
        "curl -H 'Authorization: token VALUE' https://files.example",
        'X="$(get --password VALUE)"',
        "cat > credentials <<END\naws_secret_access_key = VALUE-and-more\nEND",
        """echo '{"api_key": "VALUE-and-more"}' > keys""",
    ],
)
@pytest.mark.parametrize("value", ["pw7x", "0123456789abcdef" * 2])
def test_no_line_before_the_launcher_shows_a_secret(load, line, value):
    line = line.replace("VALUE", value)
    for command in (f"{line}\ntorchrun a.py", f"{line}\n./start.sh", ["sudo", "sh", "-c", line]):
        spec, remarks, obstacles, _ = load(command)
        assert value not in f"{spec.model_dump_json()} {remarks} {obstacles}"


@pytest.mark.parametrize(
    "line",
    [
        "git checkout " + "0123456789" * 4,
        "echo 'HF_TOKEN: configured'",
        "aws configure set region us-west-2",
        "fetch --secret-id arn:aws:secretsmanager:us-west-2:1:secret:hub-AbC123",
        "ssh login -p 2222 true",
        "wandb login --relogin",
    ],
)
def test_a_line_with_no_secret_stays_as_it_is(load, line):
    spec = load(f"{line} && torchrun a.py").spec
    assert (spec.setup, spec.secrets) == (line, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"pod": {"initContainers": [SIDECAR | {"env": [{"name": "A_TOKEN", "value": "pw7x"}]}]}},
        {"pod": {"initContainers": [SIDECAR | {"args": ["get", "$HF_TOKEN"]}]}},
        {"pod": {"initContainers": [SIDECAR | {"args": ["get", "--password", "pw7x"]}]}},
        {"pod": {"initContainers": [SIDECAR | {"args": ["wandb", "login", "pw7x"]}]}},
        {"pod": {"initContainers": [SIDECAR | {"args": ["get", "${A_TOKEN:-pw7x}"]}]}},
        {"metadata": {"annotations": {"note": "${HF_TOKEN}"}}},
        {"container": {"workingDir": f"/{SHAPED}"}},
    ],
)
def test_a_secret_that_only_a_pods_spec_could_carry_stops_the_run(manifest, write, fields):
    os.environ["HF_TOKEN"] = PLAIN
    path = write(manifest(**fields))
    said = everything_shown(path) + (refusal := regrow("run", path, code=2))
    assert not any(value in said for value in (PLAIN, SHAPED, "pw7x"))
    assert "must not go into a pod's spec" in refusal


def test_no_error_and_no_other_document_shows_a_secret(manifest, write):
    os.environ["HF_TOKEN"] = PLAIN
    stored = {"apiVersion": "v1", "kind": "Secret", "stringData": {"key": "pw7x"}}
    assert "pw7x" not in everything_shown(write(stored, manifest()))
    assert PLAIN not in regrow("validate", write(manifest(replicas="$HF_TOKEN")), code=2)
    assert "pw7x" not in regrow("validate", write("apiVersion: v1\nvalue: *pw7x"), code=2)


def test_a_secret_that_is_not_set_is_named(manifest, write):
    path = write(manifest(env={"HF_TOKEN": "${HF_TOKEN}"}))
    assert "Warning: secrets: HF_TOKEN is not set" in regrow("validate", path)
    assert "HF_TOKEN is not set" in regrow("run", path, code=2)


def test_what_only_looks_like_a_secret_is_left_alone(load):
    os.environ["HUB_SECRET"] = "hub-credentials"
    words = ["a.py", "--eos_token", "</s>", "--max_tokens=9", "--use_auth_token", "true"]
    words += ["--mlm_token", "[MASK]", "--response_token", "assistant", "--turn_token=user"]
    words += ["+data.fill_token=<|fim_1|>", "--answer-token", "### Answer:"]
    stored = {"secretKeyRef": {"name": "$HUB_SECRET", "key": "token"}}
    env = {"HF_TOKEN": stored, "TOKEN_FILE": "/run/token", "TOKENIZERS_PARALLELISM": "false"}
    env |= {"TURN_TOKEN": "<|im_end|>", "CLOUD_CREDENTIALS": "/var/run/cloud"}
    spec, _, obstacles, _ = load(["hyperpodrun", *words], env)
    assert (spec.command, spec.secrets, obstacles) == (words, [], [])
    assert "hub-credentials" in spec.model_dump_json()
