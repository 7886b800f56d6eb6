"""Whatever a parser is given, it returns a value or raises `BadInput`, and it does not hang."""

import contextlib
import copy
import gzip
import io
import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import FIXTURES
from regrow.core.common import units
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import Section
from regrow.core.compat import launch_flags, torchrun
from regrow.core.config.signal_table import RULES
from regrow.core.config.spec import JobSpec
from regrow.core.health import classify, dcgm
from regrow.core.manifest import command_block, shell
from regrow.core.providers import slurm
from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.infra.analysis import traces
from regrow.infra.cluster import cluster_file
from regrow.infra.jobs import specs
from regrow.infra.state import journal
from regrow.training.recipes import lines

JOURNAL = (FIXTURES / "journal-2.jsonl").read_text()
HUNG_AFTER_CPU_SECONDS = 20

ODD = [*"\0\t\n\r \xa0\u2028\ufeff\ue002\ue003\ue005\x1b\x85\\\"'é\u0301\u0664²\U0001f331"]
NUMBERS = "0 1 2 9 -1 +4 010 4.0 0.5 1,000 1_0 1e3 1e308 1e999 1e-999 1e99999999999 nan inf . _ e"
UNITS = "s ms m h d steps % GB KiB B/s $ : - auto never true null ~"
WORDS = [*NUMBERS.split(), *UNITS.split(), *ODD]
YAML = [*"[]{},:#&*!|>?%@`", ": ", "- ", "\n  ", "&a ", "*a", "<<: ", "\n---\n", "!!str ", "!a!b "]
YAML += ['"\\ud800"', '"\\U00110000"', '"\\UFFFFFFFF"', "%YAML 1.9\n---\n", "%YAML 9.0\n", "|9\n"]
SHELL = [*"'\"`\\(){};&|<>#$=*~\n -", "$(", "${", "$((", "$'", "<<E\n", "\nE\n", "&&", "||", "\\\n"]
SHELL += [
    "A=",
    "A+=",
    "A=(",
    "$A",
    "$A$A",
    "${A[@]}",
    "${A:-",
    "$@",
    "$1",
    "$(A)",
    "$SET",
    "$UNSET",
]
SHELL += ["A=$A$A;", "a", "a ", "a=", "a.py ", "--nnodes=2 ", "-m ", "--pre-train-args ", "{a,b}"]
COMMANDS = "export if then fi for do done eval exec env timeout nice hyperpodrun python set source"
SHELL += [f"{word} " for word in [*COMMANDS.split(), "trap", "echo", "curl", "config"]]
SHELL += ["conda run ", "bash -c ", "--token ", "HF_TOKEN=", "a://b:c@", f"hf_{'a' * 20} ", "sk-a-"]
FLAGS = "--nnodes --nproc-per-node --rdzv-endpoint --rdzv-backend --rdzv-conf --standalone -m -t"
FLAGS += " --node-rank --master-port --max-restarts --shutdown-timeout --local-ranks-filter --n --"
FLAGS += " --redirects --no-python --run-path --pre-train-script --pre-train-args --job c10d 1:2"
FLAGS += " hyperpod host:1 [::1] timeout= is_host= a.py = ,"

JOBS = [
    {
        "command": "-m train --lr 3e-4",
        "env": {"A": "b"},
        "nodes": 2,
        "elastic": {"max_nodes": 4, "step": 1, "scale_config": {"2": {"lr": 0.1}}},
        "checkpoints": {"every": "5 steps", "path": "here", "snapshot_memory": "2GB"},
        "recovery": {"heartbeat_timeout": "3s"},
        "health": {
            "audit_budget": "1%",
            "signals": {"mine": {"action": "fail", "pattern": "a"}},
            "log_rules": [{"name": "a", "pattern": "(b)", "start_within": 5}],
            "checks": {"min_bandwidth": "1GB/s", "probes": [{"name": "a", "command": "true"}]},
        },
        "metrics": {"prometheus": 9400},
        "retrain": {"data": "data", "metric": "loss"},
        "provider": {"kind": "local"},
    },
    {
        "recipe": {"model": "a/b", "data": ["*"], "lora": {"rank": 2}, "config": {"a": 1}},
        "provider": {"kind": "slurm", "time_limit": "1-02:00", "sbatch_flags": "--qos=a"},
    },
    {"command": ["-m", "a"], "provider": {"kind": "ec2", "stack": "s", "launch_template": "t"}},
    {
        "command": ["a.py"],
        "provider": {"kind": "kubernetes", "template": {"spec": {"containers": [{"name": "a"}]}}},
    },
]
CLUSTER = {
    "nodes": 4,
    "teams": {"a": {"quota": 2, "borrow_limit": "50%", "sharing": "lend_and_borrow"}},
    "priority_classes": {"urgent": 100},
    "checks": {"gpus": 1},
    "claims": [
        {"name": "day", "nodes": 1, "start": "8:00", "end": "20:00", "days": "mon-fri"},
        {"name": "night", "nodes": 1, "cron": "0 8 * * 1", "duration": "2h", "timezone": "UTC"},
    ],
}
SCRIPT = 'export A=x; cd /a && hyperpodrun --nnodes=$NNODES a.py --out "$A/$(date)" | tee log'
REPAIRS = [
    {"node_id": "a", "event_time": 1.5, "event_type": f"fault_{k}"} for k in ("start", "end")
]
CAPACITY = 'time,event,node\n0,add,a\n0,add,"b"\n60000,remove,a\n90000,add,c\n'
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "tool_calls": []}]
RECORDS = [{"text": "a"}, {"prompt": "a", "completion": "b"}, {"messages": CHAT, "tools": []}]
RECORDS += [{"prompt": CHAT[:1], "completion": CHAT[1:]}]
WARNING = {"warning": "a", "error_id": 58, "error_category": 10, "error_severity": 2}
RESULT = {"entity_id": 1, "status": "Fail", "warnings": [WARNING]}
TESTS = [{"name": "a", "results": [RESULT], "test_summary": RESULT}]
REPORT = {"DCGM Diagnostic": {"test_categories": [{"tests": TESTS}]}, "runtime_error": ""}
SLURM_JOB = (
    "7 RUNNING None a[1-2] 100 900 N/A b run=1,node=n 1 1 2 4 10:00 p a q r f N/A gres/gpu:4"
)
GRES = "  Nodes=a[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:h100(CNT:2),shard:2(IDX:0-1)\n"
LOG = "NVRM: Xid (PCI:0000:3b:00): 154, pid=1, changed to 0x1 (None)\nValueError: a\n"


def manifest(script=SCRIPT):
    env = [{"name": "A", "value": "$SET"}, {"name": "B", "valueFrom": {"secretKeyRef": {"key": 1}}}]
    main = {"name": "a", "image": "a:1", "command": ["bash", "-c", script], "env": env}
    helper = {"name": "b", "command": ["sh", "-c", script], "env": env}
    pod = {"priorityClassName": "a", "containers": [main, helper]}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": pod}
    rule = {"name": "a", "logPattern": "(a)", "operator": "lt", "metricThreshold": 1}
    policy = {"minReplicas": 1, "maxReplicas": 4, "replicaDiscreteValues": [1, 2]}
    spec = {
        "nprocPerNode": 2,
        "elasticPolicy": policy | {"replicaIncrementStep": 1},
        "runPolicy": {"logMonitoringConfiguration": [rule], "restartPolicy": {}, "suspend": False},
        "replicaSpecs": [{"replicas": n, "maxReplicas": 2, "template": template} for n in (2, 0)],
    }
    metadata = {"name": "a", "namespace": "b", "labels": {"c": "d"}}
    return {"apiVersion": "v1", "kind": "HyperPodPyTorchJob", "metadata": metadata, "spec": spec}


ANY_TEXT = st.binary(max_size=4).map(lambda data: data.decode(errors="ignore"))


def soup(words, most=8):
    """A word may be repeated thousands of times, which shows what is slower than linear."""
    word = st.sampled_from(words) | st.sampled_from(words) | ANY_TEXT
    times = st.sampled_from([1] * 12 + [2, 70, 5000])
    return st.lists(st.builds(lambda one, n: one * n, word, times), max_size=most).map("".join)


@st.composite
def spliced(draw, text, words):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from(range(len(text) + 1)))
        text = text[:at] + draw(soup(words, 3)) + text[at + draw(st.sampled_from([0, 0, 1, 9])) :]
    return text


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def edited(draw, samples, words=WORDS, keys=("a",)):
    """A valid document, with a few values changed, added or removed."""
    value = json.loads(json.dumps([draw(st.sampled_from(samples))]))
    odd = st.sampled_from([None, True, 0, -1, 1.5, 10**30, [], {}, [None], [[]], [{}], {"a": []}])
    for _ in range(draw(st.integers(1, 3))):
        spots = list(places(value))
        holder, key = spots[draw(st.sampled_from(range(len(spots))))]
        change = draw(st.sampled_from(["set", "set", "set", "add", "remove"]))
        if change == "remove" and holder is not value:
            del holder[key]
            continue
        if change == "add" and isinstance(holder, dict):
            key = draw(st.sampled_from(keys))
        holder[key] = copy.deepcopy(draw(odd | soup(words, 3)))
    return value[0]


def as_json(strategy):
    return strategy.map(lambda value: json.dumps(value, ensure_ascii=False))


@st.composite
def journals(draw):
    events = JOURNAL.splitlines()
    at, other = (draw(st.sampled_from(range(len(events)))) for _ in range(2))
    changed = as_json(edited([json.loads(events[at])])) | spliced(events[at], WORDS + YAML)
    events[at : at + 1] = draw(st.lists(changed | st.just(events[other]), max_size=2))
    return "".join(f"{line}\n" for line in events)


def saved(text, name="input"):
    (path := Path(name)).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read_units(text):
    units.whole_number(text)
    for parse in (units.parse_wait, units.parse_interval, units.parse_bytes, units.parse_price):
        try:
            parse(text)
        except ValueError as error:  # pydantic or the command line adds the key and the value
            if not str(error).startswith("must be"):
                raise


def read_job(text):
    with mock.patch.dict(os.environ, SET="a b"):
        spec = specs.from_file(saved(text))
    JobSpec.model_validate_json(spec.model_dump_json())


def read_cluster(text):
    ClusterSpec.model_validate_json(cluster_file.load(saved(text)).model_dump_json())


def read_script(text):
    """The translation turns each of these errors into a message."""
    with contextlib.suppress(shell.ShellSyntaxError, command_block.NoSingleStart, TimeoutError):
        command_block.split(shell.without_comments(text), {})


def read_flags(words):
    line = torchrun.parse(words[1:], {"PET_STANDALONE": words[0]} if words[0][:1].isdigit() else {})
    launch_flags.job_fields(launch_flags.interpret(line, {}), {})


def read_slurm(text):
    slurm.parse_gres(text)
    for job in slurm.parse_jobs(text).values():
        slurm.node_in(job.comment)
        slurm.capacity_end(job)
        slurm.flags_like(job, 1)


def read_log(text):
    classify.shown(classify.strongest(classify.SignalClassifier({}, 1.0).read(text)))


def read_records(text):
    data = text if isinstance(text, bytes) else text.encode()
    name = "a.jsonl.gz" if data.startswith(b"\x1f\x8b") else "a.jsonl"
    for where, line in lines.numbered(name, io.BufferedReader(io.BytesIO(data))):
        lines.parse(where, line)


BYTES = st.builds(bytes.__add__, st.sampled_from([b"", b"\xff\xfe", b"a\0", b"\0\0"]), st.binary())
ZIPPED = st.builds(
    lambda n, end: gzip.compress(b"{}", mtime=0)[:n] + end, st.integers(0, 25), BYTES
)
LISTING = "".join(f"{field}{slurm.SEPARATOR}" for field in SLURM_JOB.split()) + "\n"
PHRASES = [word for row in RULES for word in row.pattern.replace("\\", "").split("|")]
PHRASES += [word[:size] for word in PHRASES for size in (4, 12, 16)]
FIELDS = sorted({name for one in Section.__subclasses__() for name in one.model_fields})
PARSERS = {
    "units": (read_units, soup(WORDS, 4)),
    "job-text": (read_job, spliced(json.dumps(JOBS[0]), YAML + ODD) | soup(YAML + WORDS) | BYTES),
    "job-fields": (read_job, as_json(edited(JOBS, [*WORDS, *"*[(){},", "{999999999}"], FIELDS))),
    "cluster": (read_cluster, as_json(edited([CLUSTER], [*WORDS, *"/*,#L"], FIELDS))),
    "manifest-fields": (read_job, as_json(edited([manifest()], WORDS + SHELL, ["args", "value"]))),
    "manifest-script": (read_job, as_json(spliced(SCRIPT, SHELL + ODD).map(manifest))),
    "shell": (read_script, soup(SHELL + ODD, 12) | spliced(SCRIPT, SHELL)),
    "flags": (
        read_flags,
        st.lists(st.sampled_from(FLAGS.split()) | soup(FLAGS.split() + WORDS, 3), min_size=1),
    ),
    "trace": (
        lambda text: traces.read(saved(text)),
        spliced(CAPACITY, [*WORDS, *",;[{"]) | as_json(edited([REPAIRS])) | journals() | BYTES,
    ),
    "slurm": (read_slurm, spliced(LISTING + GRES, [*WORDS, *"(=", "run=", "(CNT:", " GRES="])),
    "log": (read_log, soup(PHRASES + WORDS) | spliced(LOG, [*WORDS, "\x1b[", "\x1b]", "Xid ("])),
    "dcgm": (
        lambda text: dcgm.read(1, text),
        as_json(edited([REPORT])) | spliced(json.dumps(REPORT), [*WORDS, *"[{", "\n{", '{"a":']),
    ),
    "records": (
        read_records,
        as_json(edited(RECORDS)) | spliced(json.dumps(RECORDS[2]), WORDS + YAML) | BYTES | ZIPPED,
    ),
    "journal": (lambda text: list(journal.JournalReader(saved(text)).read()), journals() | BYTES),
}


class Hung(BaseException):
    """No parser's `except` may take it for its own."""


def attempt(read, given):
    def give_up(*_):
        raise Hung

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, HUNG_AFTER_CPU_SECONDS)
    try:
        with contextlib.suppress(BadInput):
            read(given)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("examples", [20, pytest.param(1000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("parser", PARSERS)
def test_any_input_gives_a_value_or_bad_input(parser, examples):
    read, inputs = PARSERS[parser]

    @settings(
        max_examples=examples, derandomize=examples < 100, suppress_health_check=list(HealthCheck)
    )
    @given(inputs)
    def check(one):
        attempt(read, one)

    check()


def test_the_samples_are_valid_so_that_a_change_reaches_deep():
    for job in [*JOBS, manifest()]:
        read_job(json.dumps(job))
    read_cluster(json.dumps(CLUSTER))
    for text in (CAPACITY, json.dumps(REPAIRS), JOURNAL):
        assert traces.read(saved(text)).failures
    read_records("\n".join(map(json.dumps, RECORDS)))
    assert list(slurm.parse_jobs(LISTING)) == ["7"]
    assert dcgm.read(1, json.dumps(REPORT)).result == "failed"
