import signal
import subprocess
import sys

import pytest

from harness import PATIENCE_SECONDS, Site
from regrow.infra.system import processes

END_A_FORKING_SHELL = """
import subprocess
import psutil
from regrow.infra.system import processes

{before}
forks = "for n in $(seq 500); do sleep 3000 & echo; done; wait"
shell = subprocess.Popen(["bash", "-c", forks], stdout=subprocess.PIPE)
shell.stdout.readline()
{end}
"""


@pytest.mark.parametrize(
    ("before", "end"),
    [
        ("processes.adopt_orphans()", "processes.kill_children()"),
        ("", "processes.kill_tree(psutil.Process(shell.pid))"),
    ],
    ids=["children", "tree"],
)
def test_what_forks_while_it_is_being_ended_leaves_nothing(tmp_path, before, end):
    site = Site(tmp_path)
    try:
        words = [sys.executable, "-c", END_A_FORKING_SHELL.format(before=before, end=end)]
        subprocess.run(words, check=True, timeout=PATIENCE_SECONDS)
        site.assert_nothing_left()
    finally:
        processes.send_signal(site.processes(), signal.SIGKILL)
