"""A secret is hidden however it is written, and `env` does not store one."""

import base64
import html
import json
import os
import shlex
import subprocess
from urllib.parse import quote, quote_plus, urlencode

import pytest

import without_prefect
from in_process_cli import regrow
from regrow.core.common.text import Redactor
from regrow.core.config.env_secrets import secrets_among
from regrow.core.scheduler.records import Submission
from regrow.infra.jobs import specs

KEY = "0f3c9a7be1d24c6f8a5b7e9d1c3f5a7b9e0d2c4f"
AWKWARD = "pä'ss\"w\\ord/ 1+&$🌱"


def bash_quoted(text):
    words = ["bash", "-c", 'printf %q "$1"', "-", text]
    return subprocess.check_output(words, env={"LC_ALL": "C", "PATH": os.defpath}, text=True)


WRITERS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    shlex.quote,
    bash_quoted,
    html.escape,
    lambda text: repr(text.encode()),
    lambda text: repr(f"{text}'\"").replace("\\'\"'", "'"),
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: json.dumps(json.dumps(text)),
    lambda text: repr(json.dumps(text)),
    lambda text: json.dumps(shlex.quote(text)),
    lambda text: quote(quote(text, safe="")),
    lambda text: quote(json.dumps(text)[1:-1]),
    lambda text: text.replace("'", "'\\''"),
    lambda text: base64.b64encode(text.encode()).decode(),
    lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="),
    lambda text: urlencode({"k": base64.b64encode(text.encode())})[2:],
]


@pytest.mark.parametrize("secret", [KEY, AWKWARD, "pw7x", "first line\tof it\nand the second"])
def test_nothing_is_left_of_a_secret_but_its_quotes(secret):
    hide = Redactor([secret])
    for write in WRITERS:
        shown = hide(f"< {write(secret)} >")
        assert shown.strip("<> b$'\"\\") == "***", (write(secret), shown)


@pytest.mark.parametrize("before", ["", "a:", "me:", "user:"])
def test_a_secret_is_hidden_inside_other_base64(before):
    shown = Redactor([KEY])(f"Basic {base64.b64encode(f'{before}{KEY}!'.encode()).decode()} sent")
    left, right = shown.removeprefix("Basic ").removesuffix(" sent").split("***")
    assert len(left) <= 2 * len(before)
    assert len(right) <= 5


def test_wrapped_base64_and_a_url_s_password_are_hidden_and_other_text_is_not():
    hide = Redactor([KEY * 5, "postgres://me:p%40ssword1@db/runs", "\\" * 40 + "x"])
    assert set(map(hide, base64.encodebytes(KEY.encode() * 5).decode().split())) == {"***"}
    assert hide("login with p@ssword1 failed") == "login with *** failed"
    for line in ("step 10 loss 0.25", "", "x " + "\\" * 500 + " y"):
        assert hide(line) == line


def test_which_variables_are_secrets():
    secret = {
        "WANDB_API_KEY": KEY,
        "HF_TOKEN": "short",
        "HF_TOKEN_PROD": "a1b2c3d4e5",
        "PGPASSWORD": "123456",
        "db_password": AWKWARD,
        "AWS_SECRET_ACCESS_KEY": "abc/DEF+ghi",
        "AZURE_STORAGE_KEY": "Zm9vYmFy" * 5 + "1Q==",
        "DATABASE_URL": "postgres://me:pw@db/runs",
        "INNOCENT": "hf_" + "a" * 30,
        "FLAGS": f"--key {KEY}",
    }
    plain = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "2048000",
        "TOKENS_PER_STEP": "524288",
        "EOS_TOKEN": "</s>",
        "FILL_TOKEN": "50256",
        "FIRST_PASS": "2",
        "HF_TOKEN_PATH": "tokens/hf-2024",
        "AWS_SECRET_NAME": "training-2024",
        "GOOGLE_APPLICATION_CREDENTIALS": "service.json",
        "METRIC_KEY": "val_loss",
        "GITHUB_TOKEN": "",
    }
    assert secrets_among(plain | secret) == secret


def test_validate_shows_the_name_alone(bare_site, monkeypatch):
    monkeypatch.setenv("LISTED", "the exported value")
    env = {"WANDB_API_KEY": KEY, "MAX_TOKENS": "9", "LISTED": "the written value"}
    bare_site.script("", env=env, secrets=["LISTED"])
    path = bare_site.folder / "job.yaml"
    shown = json.loads(regrow("validate", path, "--json"))
    assert (shown["env"], shown["secrets"]) == ({"MAX_TOKENS": "9"}, ["LISTED", "WANDB_API_KEY"])
    assert KEY not in regrow("validate", path)
    spec = specs.from_file(path)
    assert specs.secret_values(spec) == {"LISTED": "the exported value", "WANDB_API_KEY": KEY}
    assert KEY not in f"{spec!r} {Submission(time=0, spec=spec, priority=0).model_dump_json()}"
    assert "WANDB_API_KEY" not in os.environ


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"command": ["true", f"--key={KEY}"]}, "command: it holds the value"),
        ({"command": ["true"], "setup": f"fetch {KEY}"}, "setup: it holds the value"),
        ({"command": ["a"], "setup": "fetch $HF_TOKEN", "provider": "slurm"}, "setup: it reads"),
        ({"nodes": 2, "teams": {"a": {"quota": 2}}}, "every job on the cluster could print"),
    ],
)
def test_a_secret_that_would_be_stored_or_missed_is_refused(tmp_path, fields, problem):
    (path := tmp_path / "file.yaml").write_text(json.dumps({"env": {"HF_TOKEN": KEY}, **fields}))
    said = regrow("validate", path, code=2)
    assert problem in said
    assert KEY not in said


PRINTS = """
import base64, json, os, pathlib, urllib.parse
values = [os.environ["WANDB_API_KEY"], os.environ["DB_PASSWORD"]]
pathlib.Path("seen.json").write_text(json.dumps(values))
for value in values:
    print(json.dumps(value), urllib.parse.quote(value), base64.b64encode(value.encode()).decode())
"""


@pytest.mark.extended
def test_a_secret_under_env_reaches_the_script_and_no_file(bare_site):
    job = bare_site.script(PRINTS, env={"WANDB_API_KEY": KEY, "DB_PASSWORD": AWKWARD})
    without_prefect.run(job)
    assert json.loads((bare_site.folder / "seen.json").read_text()) == [KEY, AWKWARD]
    assert (job.folder / "workers.log").read_text().count('[rank 0] "***" *** ***\n') == 2
    for path in bare_site.home.rglob("*"):
        assert path.is_dir() or KEY.encode() not in path.read_bytes(), path
