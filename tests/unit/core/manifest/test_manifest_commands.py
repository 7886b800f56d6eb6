"""The container's command. Real bash says what a block means, before and after translation."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from in_process_cli import regrow
from regrow.core.common.errors import BadInput
from regrow.infra.agent import startup
from regrow.infra.jobs import specs

SHOW = """\
import json, os, sys
seen = {name: value for name, value in os.environ.items() if name.startswith("SEEN")}
with open(os.environ["REPORT"], "w") as file:
    json.dump([sys.argv[1:], os.getcwd(), seen], file)
"""
# Stands for the launcher on one node: it drops its flags, and gives the worker a rank.
LAUNCHER = """\
#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec python3 "$@"
"""
WORKER = {"MASTER_ADDR": "10.0.0.9", "RANK": "5", "GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2"}
OPERATOR = {"NNODES": "2", "NPROC_PER_NODE": "4", "NODE_RANK": "1"}
CONTAINER = {"DATA": "/data/my set", "FLAGS": "--a 1  --b"}


@pytest.fixture
def pod(tmp_path):
    """The variables of a pod whose image has the script in two folders."""
    for folder in ("bin", "code"):
        Path(folder).mkdir()
    for script in ("show.py", "code/show.py"):
        Path(script).write_text(SHOW)
    Path("bin/python3").symlink_to(sys.executable)
    Path("bin/hyperpodrun").write_text(LAUNCHER)
    Path("bin/hyperpodrun").chmod(0o755)
    Path("bin/conda").write_text('#!/bin/bash\nshift 3\nSEEN_IN=conda exec "$@"\n')
    Path("bin/conda").chmod(0o755)
    path = f"{tmp_path}/bin:{os.defpath}"
    return {"PATH": path, "HOME": "/pod", "POD": "p-0", "REPORT": str(tmp_path / "report")}


def reported(words, variables, folder="."):
    Path("report").unlink(missing_ok=True)
    subprocess.run(words, env=variables, cwd=folder, check=True)
    return json.loads(Path("report").read_text())


def as_regrow_runs(loaded, pod):
    spec, variables = loaded.spec, pod | loaded.spec.env
    if spec.setup:
        variables = startup._after_setup(spec.setup, variables, 60)
    words = spec.command if spec.command[0] == "bash" else ["python3", *spec.command]
    return reported(words, variables | loaded.secrets | WORKER, variables.get("PWD", "."))


@pytest.mark.parametrize(
    ("block", "warm"),
    [
        ("""hyperpodrun --tee=3 show.py a "b c" 'd $e' f\\ g "" x=[8] "\\$q\\n" # remark""", True),
        (
            "cd code && \\\n\n# why\nexport SEEN=1 && \\\n\nhyperpodrun \\\n"
            ' show.py "$DATA" 2>&1 | cat',
            True,
        ),
        ('false\n[ -f none ] && exit 3\nexec hyperpodrun show.py $DATA $FLAGS "${FLAGS}"', True),
        ('set -euo pipefail\nA=x; B="$A/y z"\nSEEN="$B" hyperpodrun show.py $B ${A:-no}', True),
        (
            'L=(--tee=3 --nnodes=$NNODES)\nS=(a "b c" # it\'s\n)\nS+=(d)\n'
            'hyperpodrun "${L[@]}" show.py "${S[@]}"',
            True,
        ),
        ('CMD="hyperpodrun --master_addr=$MASTER_ADDR show.py \'a b\'"\neval "$CMD"', True),
        (
            "cat > note <<'END'\ndon't hyperpodrun\nEND\n"
            "hyperpodrun show.py n=$NNODES $NPROC_PER_NODE",
            True,
        ),
        (
            "f() { cd code; }\nfor i in 1 2; do\n case $i in 1) f;; esac\ndone\n"
            "hyperpodrun show.py",
            True,
        ),
        ("export SEEN=$NNODES\npython3 -u show.py 1", True),
        ('hyperpodrun show.py ${MASTER_ADDR}:1 "$HOME" ~/x $POD $NODE_RANK ${DATA##*/}', False),
        (
            "A=1\nif [ -d code ]; then A=2; fi\n[ -d none ] && B=3\nhyperpodrun show.py $A $B.",
            False,
        ),
        ('N=$(echo "a )" | wc -w)\nOUT=/x/$RANK\nhyperpodrun show.py $N $((N * 2)) $OUT', False),
        ('A=(x)\nif true; then A+=("y z"); fi\nhyperpodrun show.py "${A[@]}"', False),
        ("ONE=1\necho ONE=2 > more\n. ./more\nhyperpodrun show.py $ONE", False),
        ('TWO=$(echo a b)\nCMD="hyperpodrun show.py $TWO"\neval "$CMD"', False),
        ("trap 'echo bye' EXIT; export SEEN=1; cd code; hyperpodrun show.py", True),
        ('if true; then EXTRA="--tee=3"; fi; hyperpodrun $EXTRA --nnodes=2 show.py a', True),
        ("E=(); [ -d code ] && E+=(--tee=3)\nhyperpodrun ${E[@]} show.py", True),
        ("hyperpodrun $(echo --tee=3) --nnodes=2 show.py", True),
        ("set -euo pipefail; echo $MASTER_ADDR $((NODE_RANK + 1)); hyperpodrun show.py", True),
        ("set -u; NNODES=$NNODES; export SEEN=$NNODES; hyperpodrun show.py", True),
        ("echo '# a' b#c # d\ncommand -v hyperpodrun\nhyperpodrun show.py '# e' $#x", False),
        ("timeout -s TERM 10h nice -n 5 hyperpodrun show.py", True),
        ("cd code\npython3 show.py 1\necho done", True),
        ("conda run -n python3 hyperpodrun show.py 1", False),
        ("if true; then S='show.py --tee 1'; fi; hyperpodrun $S", False),
        ('hyperpodrun show.py $(echo a b) "x$(echo c d)" `echo $NNODES` $(echo $RANK)', False),
        ("hyperpodrun show.py co*e {a,b}.txt $'x\\ty' --glob=*.bin", False),
    ],
)
def test_a_worker_gets_what_it_would_under_bash(load, pod, block, warm):
    os.environ.update(
        A="not", B="these", i="0", DATA="/local", POD="x", MASTER_ADDR="y", NNODES="9"
    )
    named = {"POD": {"fieldRef": {"fieldPath": "metadata.name"}}}
    loaded = load(block, CONTAINER | named, nprocPerNode="4")
    expected = reported(["bash", "-c", block], pod | CONTAINER | OPERATOR | WORKER)
    assert as_regrow_runs(loaded, pod) == expected
    assert (loaded.spec.command[0] == "show.py") == warm


@pytest.mark.parametrize("value", ["plain", "a'; touch oops; '\" $(touch oops) `touch oops`"])
def test_a_placeholders_value_stays_text(load, pod, value):
    os.environ["NOTE"] = value
    loaded = load("""export SEEN="$NOTE" SEEN2='${NOTE}'\nhyperpodrun show.py "$NOTE" '$NOTE'""")
    words, _, seen = as_regrow_runs(loaded, pod)
    assert (words, seen) == ([value] * 2, {"SEEN": value, "SEEN2": value})
    assert not Path("oops").exists()


def test_a_name_is_filled_until_the_block_gives_it_a_value(load):
    os.environ.update(LR="0.1", SIZE="big")
    block = "LR=${LR:-0.5}\nSIZE=small\nhyperpodrun a.py $LR $SIZE"
    assert load(block).spec.command == ["a.py", "0.1", "small"]


def test_a_variable_that_is_not_set_is_left_for_the_pod(load, pod):
    loaded = load("hyperpodrun --nnodes=$COUNT show.py ${OF_THE_IMAGE}")
    assert "OF_THE_IMAGE is not set here" in loaded.remarks[0]
    assert as_regrow_runs(loaded, pod | {"OF_THE_IMAGE": "there"})[0] == ["there"]


def test_kubernetes_references_in_a_command_with_no_shell(load, pod):
    os.environ["MORE"] = "x y"
    named = {"POD": {"fieldRef": {"fieldPath": "metadata.name"}}}
    words = ["$(DATA)", "$(POD)/z", "$(NONE)", "$$(DATA)", "$MORE", "${hydra}", "a;b"]
    loaded = load(["hyperpodrun", "show.py", *words], CONTAINER | named)
    expected = ["/data/my set", "p-0/z", "$(NONE)", "$(DATA)", "x y", "${hydra}", "a;b"]
    assert as_regrow_runs(loaded, pod)[0] == expected


def test_env_may_build_on_the_images(load, pod):
    named = {"POD": {"fieldRef": {"fieldPath": "metadata.name"}}}
    loaded = load(
        ["hyperpodrun", "show.py"], {"SEEN": "$HOME/x", **named, "LOG": "$(POD).log", "RANK": "0"}
    )
    assert as_regrow_runs(loaded, pod)[2] == {"SEEN": "/pod/x"}
    entries = loaded.spec.provider.template["spec"]["containers"][0]["env"]
    assert entries == [
        {"name": "POD", "valueFrom": named["POD"]},
        {"name": "LOG", "value": "$(POD).log"},
    ]


def test_an_elastic_jobs_size_is_read_as_each_worker_starts(load, pod):
    loaded = load("hyperpodrun show.py $NNODES", replicas=1, elasticPolicy={"maxReplicas": 4})
    assert as_regrow_runs(loaded, pod)[0] == [WORKER["GROUP_WORLD_SIZE"]]


def test_the_pre_train_script_runs_after_the_block(load, pod):
    Path("code/pre.sh").write_text('echo "$2" > made')
    flags = """--pre-train-script=pre.sh --pre-train-args="a 'b c'" --post-train-script=post.sh"""
    loaded = load(f"cd code && hyperpodrun {flags} show.py\necho done")
    as_regrow_runs(loaded, pod)
    assert Path("code/made").read_text() == "b c\n"
    assert all(one in "".join(loaded.remarks) for one in ("--post-train-script", "lines after"))


@pytest.mark.parametrize("before", ["true\nfalse &&", "set -e\nfalse\n"])
def test_a_failure_that_would_stop_the_block_stops_the_node(load, pod, before):
    with pytest.raises(SystemExit, match="`setup` exited with code 1"):
        as_regrow_runs(load(f"{before} hyperpodrun show.py"), pod)


@pytest.mark.parametrize(
    ("written", "command", "python"),
    [
        ("/opt/env/bin/torchrun -m pkg.train x", ["-m", "pkg.train", "x"], "/opt/env/bin/python"),
        ("python -m torch.distributed.run --standalone a.py", ["a.py"], "python3"),
        ("python -u -X faulthandler -m torch.distributed.run a.py", ["a.py"], "python3"),
        (
            "uv run --python python3.12 torchrun a.py",
            ["bash", "-c", "exec python3 -u a.py"],
            "python3",
        ),
        (["python", "-X", "dev", "a.py"], ["python3", "-X", "dev", "a.py"], "python3"),
        (["/usr/bin/tini", "--", "bash", "-lc", "torchrun a.py"], ["a.py"], "python3"),
        ("hyperpodrun --no-python ./one.sh x", ["./one.sh", "x"], "python3"),
        (". env/bin/activate; torchrun a.py", ["bash", "-c", "exec python3 -u a.py"], "python3"),
    ],
)
def test_other_ways_to_start(load, written, command, python):
    spec = load(written).spec
    assert (spec.command, spec.python) == (command, python)


def test_a_substitution_is_run_once_and_not_at_each_start(load, pod):
    loaded = load("hyperpodrun show.py run-$(echo x >> calls; wc -l < calls)")
    variables = startup._after_setup(loaded.spec.setup, pod, 60)
    assert [reported(loaded.spec.command, variables)[0] for _ in range(2)] == [["run-1"]] * 2
    assert "pods may differ" in loaded.remarks[0]


def test_a_trap_is_warned_of(load):
    assert "before the training starts" in load("trap 'rm x' EXIT; torchrun a.py").remarks[0]


def test_what_setup_reads_of_a_workers_is_not_passed_on_empty(load, pod):
    loaded = load("set -u; echo $LOCAL_RANK $HF_TOKEN; torchrun a.py", {"HF_TOKEN": "pw7x"})
    assert not {"LOCAL_RANK", "HF_TOKEN"} & startup._after_setup(loaded.spec.setup, pod, 60).keys()


def test_a_setup_that_leaves_nothing_says_so(pod, caplog):
    assert startup._after_setup("A=1; exec true", pod, 60) == pod
    assert "neither its variables nor its folder" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "cannot see the image's entrypoint"),
        (["/code/start.sh"], "put its lines in a `bash -c` block"),
        ("python get.py; bash start.sh", "put its lines in a `bash -c` block"),
        ("timeout 1h ./start.sh a.py", "put its lines in a `bash -c` block"),
        ("numactl -N 0 torchrun a.py", "through `numactl`"),
        (["nsys", "profile", "torchrun", "a.py"], "through `nsys`"),
        ("hyperpodrun a.py\nhyperpodrun b.py", "starts a launcher 2 times"),
        ("if true; then hyperpodrun a.py; fi", "inside a branch"),
        ("hyperpodrun $LAUNCH_FLAGS a.py", "cannot tell whether $LAUNCH_FLAGS"),
        ("hyperpodrun $ONE $TWO a.py", "cannot tell whether $ONE"),
        ("if true; then A='--tee 3 a.py'; fi; hyperpodrun $A", "cannot tell whether $A"),
        ("echo ${MASTER_ADDR:?}; hyperpodrun a.py", "fail without MASTER_ADDR"),
    ],
)
def test_a_command_that_cannot_be_a_workers_is_valid_and_does_not_run(
    manifest, write, command, message
):
    path = write(manifest(command))
    assert message in regrow("validate", path)
    with pytest.raises(BadInput, match=re.escape(message)):
        specs.to_run(path, {}, print)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["hyperpodrun", "--tee=3"], "names no script"),
        (["hyperpodrun", "--nodes=2", "a.py"], "Did you mean --nnodes"),
        ("echo\nhyperpodrun 'a.py", "line 2 of its script opens a quote"),
    ],
)
def test_a_command_that_cannot_be_read_says_why(load, command, message):
    with pytest.raises(BadInput, match=message):
        load(command)
