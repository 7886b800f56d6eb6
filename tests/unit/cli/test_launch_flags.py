import pytest
from torch.distributed.run import get_args_parser

from in_process_cli import regrow
from regrow.core.compat import launch_flags, torchrun
from regrow.core.compat.launch_logs import STDERR, STDOUT


def read(line, **variables):
    return launch_flags.interpret(torchrun.parse(line.split(), variables), variables)


def test_it_knows_every_flag_of_the_installed_torchrun_in_every_spelling():
    for action in get_args_parser()._actions:
        for spelling in action.option_strings:
            words = [spelling] if action.nargs == 0 else [spelling, "1"]
            line = torchrun.parse([*words, "train.py", "--lr", "3"], {})
            assert line == ({action.dest: "1"}, ["train.py", "--lr", "3"])


@pytest.mark.parametrize(
    "line",
    [
        "--nproc-per=2 --nnode 3 train.py",
        "--redirect=3 -t 1 --log_dir=a=b train.py --nnodes 5 -m",
        "-r2 --max_restarts=4 -m pkg.train --tee",
        "--nnodes 1:2 --nnodes=3 -- train.py",
    ],
)
def test_it_reads_a_command_line_as_torchrun_does(line):
    theirs, ours = get_args_parser().parse_args(line.split()), torchrun.parse(line.split(), {})
    assert ours.script == [theirs.training_script, *theirs.training_script_args]
    assert ours.flags
    for flag, value in ours.flags.items():
        assert str(getattr(theirs, flag)).replace("True", "1") == value


def test_a_flag_goes_before_its_variable():
    found = read("--nnodes 2:4 t.py", PET_NNODES="8", PET_NPROC_PER_NODE="3", PET_STANDALONE="0")
    assert (found.rendezvous.min_nodes, found.rendezvous.max_nodes, found.procs_per_node) == (
        2,
        4,
        "3",
    )


@pytest.mark.parametrize(
    ("line", "endpoint", "rank", "is_host"),
    [
        ("", "localhost:0", None, True),
        ("--standalone --rdzv-endpoint a:1", "localhost:0", None, True),
        ("--nnodes 2", "127.0.0.1:29500", 0, True),
        ("--nnodes 2 --node_rank 1 --master_addr a --master_port 7", "a:7", 1, False),
        ("--nnodes 2 --rdzv-endpoint a", "a:29500", 0, True),
        ("--nnodes 2 --rdzv-backend c10d", "localhost:29400", None, None),
        ("--rdzv-backend c10d --rdzv-endpoint a --rdzv-conf is_host=0", "a:29400", None, False),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0", "localhost:0", None, True),
        ("--rdzv-backend hyperpod", "localhost:0", None, True),
    ],
)
def test_where_the_nodes_meet(line, endpoint, rank, is_host):
    plan = read(f"{line} t.py").rendezvous
    assert (str(plan.endpoint), plan.node_rank, plan.is_host) == (endpoint, rank, is_host)


@pytest.mark.parametrize(
    ("line", "variables", "command"),
    [
        ("t.py a", {}, ["t.py", "a"]),
        ("-m pkg.t a", {}, ["-m", "pkg.t", "a"]),
        ("train a", {}, ["python", "train", "a"]),
        ("--no-python ./go.sh a", {}, ["./go.sh", "a"]),
        ("-m t", {"PYTHON_EXEC": "/opt/py"}, ["/opt/py", "-u", "-m", "t"]),
    ],
)
def test_the_command(line, variables, command):
    assert read(line, **variables).command == command


def test_a_flag_with_no_effect_says_so_and_no_other_does():
    line = "--server-port=8080 --inprocess_restart --monitor-interval 1 --rdzv-conf x=1,timeout=5"
    notes = read(f"{line} --node-rank 1 --standalone --tee 3 --max-restarts 2 t.py").notes
    assert {note.partition(" has no effect: ")[0] for note in notes} == {
        *("--server-port", "--inprocess-restart", "--monitor-interval", "--rdzv-conf x"),
        "--node-rank",
    }


def test_where_output_goes():
    logs = read("--redirects 0:1 --tee 1:2,2:3 --local-ranks-filter 0,1 t.py").logs
    routes = {
        (local, stream): logs.route(stream, local, local + 8)[:3]
        for local in range(3)
        for stream in (STDOUT, STDERR)
    }
    assert routes == {
        (0, STDOUT): (True, False, ""),
        (0, STDERR): (False, True, ""),
        (1, STDOUT): (False, True, ""),
        (1, STDERR): (True, True, "[default1]:"),
        (2, STDOUT): (True, False, "[default2]:"),
        (2, STDERR): (True, False, "[default2]:"),
    }
    logs = read("--tee 3 t.py", TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="${rank}|").logs
    assert logs.route(STDOUT, 1, 9).prefix == "9|"


def test_flags_go_before_the_job_file_and_it_before_torchruns_defaults():
    settings = {"recovery": {"max_restarts": "5", "stop_timeout": "1"}, "elastic": {"step": "2"}}
    fields = launch_flags.job_fields(read("--nnodes 2:6 --shutdown-timeout 90 t.py"), settings)
    assert fields["recovery"] == {"max_restarts": "5", "stop_timeout": "90"}
    assert (fields["nodes"], fields["elastic"]["min_nodes"], fields["elastic"]["step"]) == (
        6,
        2,
        "2",
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "There is no script"),
        ("missing.py", "there is no 'missing.py'"),
        ("--nnodes", "--nnodes needs a value"),
        ("--nnodes --standalone t.py", "--nnodes needs a value"),
        ("--nnodes 4:2 t.py", "'4:2'"),
        ("--nnodes 2 --standalone t.py", "no other node can find this one"),
        ("--nproc-per-node 0 t.py", "a whole number from 1, auto, cpu or gpu"),
        ("--nproc-per-node gpu t.py", "shows no GPU"),
        ("--nproc-per-nod3 2 t.py", "Did you mean --nproc-per-node?"),
        ("--rdzv 2 t.py", "--rdzv-backend or --rdzv-endpoint"),
        ("--rdzv-backend etcd t.py", "static, c10d or hyperpod"),
        ("--rdzv-backend hyperpod --nnodes 2 t.py", "Add --rdzv-endpoint"),
        ("--rdzv-endpoint a:99999 t.py", "up to 65535"),
        ("--rdzv-conf join_timeout=soon t.py", "a number of seconds"),
        ("--signals-to-handle SIGKILL t.py", "no signal that can be handled"),
        ("--tee 4 t.py", "3 (both)"),
        ("--standalone=1 t.py", "takes no value"),
        ("--no-python -m t", "Keep one"),
        ("--log-dir t.py/logs t.py", "--log-dir: cannot write"),
        ("--pre-train-script nope.sh t.py", "no such file"),
        ("--job job.yaml t.py", "settle nodes. Remove it"),
        ("--name ../up t.py", "must be 1 to 63 letters"),
    ],
)
def test_bad_input(tmp_path, line, said):
    (tmp_path / "t.py").touch()
    (tmp_path / "job.yaml").write_text("nodes: 3")
    assert said in regrow("launch", *line.split(), code=2)


def test_help():
    assert "--nnodes N|MIN:MAX" in regrow("launch", "--help", code=0)
    assert "launch" in regrow("--help")
