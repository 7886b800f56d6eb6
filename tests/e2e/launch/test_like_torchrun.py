"""The same command line under the real torchrun and under `regrow launch`."""

import json
import re
import socket
import subprocess
import sys

import pytest

from harness import PATIENCE_SECONDS

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SCRIPT = """
import json, os, sys
import torch.distributed as dist

dist.init_process_group("gloo")
print(json.dumps({"argv": sys.argv[1:], "name": __name__, **os.environ}))
print("from", os.environ["LOCAL_RANK"], file=sys.stderr)
dist.barrier()
dist.destroy_process_group()
sys.exit(int(os.environ.get("CODE", 0)))
"""
# Their values are new in every run.
VARYING = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def both(site, *lines, **variables):
    """For each launcher, what each node printed and exited with. `{}` is the launcher's name."""
    (site.folder / "show.py").write_text(SCRIPT)
    env = {k: v for k, v in site.env.items() if k != "OMP_NUM_THREADS"} | variables
    for name, program in {"theirs": TORCHRUN, "ours": [*site.program, "launch"]}.items():
        nodes = [
            subprocess.Popen(
                [*program, *line.replace("{}", name).split()],
                env=env,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            for line in lines
        ]
        yield [(*node.communicate(timeout=PATIENCE_SECONDS), node.returncode) for node in nodes]


def workers(output):
    return sorted(map(json.loads, re.findall(r'\{"argv".*?"\}(?=$|\{)', output, re.M)), key=rank_of)


def rank_of(seen):
    return seen["RANK"]


def assert_same_variables(theirs, ours, varying=VARYING):
    assert len(theirs) == len(ours) > 0
    for wanted, found in zip(theirs, ours, strict=True):
        assert wanted.keys() <= found.keys()
        assert {k: found[k] for k in wanted if k not in varying} == {
            k: v for k, v in wanted.items() if k not in varying
        }
        assert ("OMP_NUM_THREADS" in found) == ("OMP_NUM_THREADS" in wanted)


def logs(folder):
    [run] = folder.iterdir()
    return {str(path.relative_to(run)): path.is_file() for path in run.rglob("*")}


def test_variables_arguments_output_and_log_folders(site):
    line = "--standalone --nproc_per_node=2 --tee 0:3,1:2 -r 1:1 --log-dir {} --role r -m show"
    [theirs], [ours] = both(site, line + " --nnodes ${local_rank}", PET_MAX_RESTARTS="2")
    assert theirs[2] == ours[2] == 0, ours[1]
    assert_same_variables(workers(theirs[0]), workers(ours[0]))
    for out, err, _ in (theirs, ours):
        assert [line[:12] for line in out.splitlines()] == ['[r0]:{"argv"']
        assert sorted(re.findall(r".*from \d", err)) == ["[r0]:from 0", "[r1]:from 1"]
    assert logs(site.folder / "ours") == logs(site.folder / "theirs")
    [redirected] = site.folder.glob("ours/*/attempt_0/1/stdout.log")
    assert json.loads(redirected.read_text())["argv"] == ["--nnodes", "1"]


@pytest.mark.extended
def test_static_ranks_on_two_nodes(site):
    line = f"--nnodes 2 --master_port {free_port()} --rdzv-id mine --node_rank"
    theirs, ours = both(site, f"{line} 1 show.py one", f"{line} 0 show.py zero")
    for wanted, found in zip(theirs, ours, strict=True):
        assert wanted[2] == found[2] == 0, found[1]
        assert_same_variables(workers(wanted[0]), workers(found[0]), ["TORCHELASTIC_ERROR_FILE"])


@pytest.mark.extended
def test_a_script_that_fails_ends_every_node_with_1(site):
    line = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()} show.py"
    theirs, ours = both(site, line, line, CODE="7", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert [code for *_, code in theirs] == [code for *_, code in ours] == [1, 1]
    assert all("exited with code 7" in err for _, err, _ in ours)
    assert sorted(rank_of(one) for out, *_ in ours for one in workers(out)) == ["0", "1"]


@pytest.mark.extended
def test_no_python_with_restarts(site):
    (site.folder / "go.sh").write_text(
        'echo "$TORCHELASTIC_RESTART_COUNT of $TORCHELASTIC_MAX_RESTARTS"; printf end; exit 3'
    )
    [theirs], [ours] = both(site, "--max-restarts 2 --no-python sh go.sh")
    assert (ours[0], ours[2]) == (theirs[0], theirs[2]) == ("0 of 2\nend1 of 2\nend2 of 2\nend", 1)


@pytest.mark.extended
@pytest.mark.parametrize("last_line", ["sys.exit(130)", "os.kill(os.getpid(), 9)"])
def test_a_script_that_only_looks_killed_from_outside_fails(site, last_line):
    (site.folder / "t.py").write_text(f"import os, sys\nprint('ran')\n{last_line}")
    ran = site.regrow("launch", "t.py", code=1).stdout.count("ran")
    assert ran == (1 if "130" in last_line else 26)


@pytest.mark.extended
def test_stdin_reaches_the_script(site):
    (site.folder / "t.py").write_text("print(input()[::-1])")
    command = [*site.program, "launch", "--standalone", "--nnodes=1:2", "t.py"]
    assert subprocess.check_output(command, env=site.env, input=b"abc\n") == b"cba\n"
