"""Files that a job writes itself are neither copied with its code nor taken for a change."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from regrow.core.job.state import JobState
from regrow.core.reproducibility import generated_files
from regrow.infra.agent.workers.scratch import NodeScratch
from regrow.infra.jobs import specs
from regrow.infra.state import inputs
from regrow.infra.state.home import JobFolder


def begun(files, *command):
    for name, text in files.items():
        Path(name).write_text(text)
    (folder := JobFolder("job")).path.mkdir(parents=True)
    spec = specs.from_command(command, {"name": "job"})
    inputs.begin(spec, folder, finished=False)
    controller = inputs.InputsRecorder(spec, folder)
    (scratch := NodeScratch(Path("node/scratch").absolute())).prepare()
    scratch.write_code(controller.code, None, ".")

    def worker(*words):
        scratch.write_record(controller.for_workers())
        own = {"PYTHONPATH": str(scratch.imports), "REGROW_WATCH": "1", "PYTHON": sys.executable}
        env = os.environ | scratch.variables(1, 0) | own
        said = subprocess.check_output(words, env=env, text=True)
        if news := scratch.new_uses():
            assert controller.add_uses("one", news, JobState()) == []
        return said

    return spec, folder, worker


def test_every_rank_imports_the_module_that_one_has_generated():
    script = "import sys\nif sys.argv[1] == '0': open('made.py', 'w').write('X = 20')\n"
    files = {"train.py": f"{script}import made\nprint(made.X)", "made.py": "X = 1"}
    spec, folder, worker = begun(files, "train.py")
    assert [worker(sys.executable, "train.py", rank) for rank in "01"] == ["20\n", "20\n"]
    assert inputs.changed_code(spec, folder) == []


def test_a_shell_script_may_patch_the_code_and_print_new_settings_for_each_worker():
    train = "from regrow.training.util import input_tracker as reads\nopen('run.yaml').read()\n"
    train += "reads.watched.check(lambda: 'same', plain=False)\nprint('old')"
    wrapper = "sed -i s/old/new/ train.py\ncat > run.yaml <<E\npid: $$\nE\n$PYTHON train.py"
    _, _, worker = begun({"train.py": train, "run.sh": wrapper}, "bash", "run.sh")
    assert [worker("bash", "run.sh") for _ in range(2)] == ["new\n", "new\n"]


@pytest.mark.parametrize(
    ("text", "shell", "names"),
    [
        ('Path("a.py").write_text(x)', False, ["a.py"]),
        ('(out / "train.py").write_text(x); open("train.py").read()', False, []),
        ('open(os.path.join(out, "train.py"), "w")', False, []),
        ("cp big.py config.py && python train.py", True, ["config.py"]),
        ("cp train.py $OUT/train.py\ncp train.py out/\n# cp a.py train.py", True, []),
        ("python make.py > 'config.py'", True, ["config.py"]),
        ('echo "id: $(date)" > run.yaml; python train.py', True, ["run.yaml"]),
        ("cp big.yaml a.yaml\nenvsubst < in.yaml > b.yaml\ncat x.csv y.csv > c.csv", True, []),
    ],
)
def test_only_a_file_that_is_plainly_written_counts(text, shell, names):
    assert generated_files.written(text, shell=shell) == names
