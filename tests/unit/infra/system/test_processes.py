import signal
import subprocess
import sys

from harness import PATIENCE_SECONDS, Site
from regrow.infra.system import processes

END_A_FORKING_SHELL = """
import subprocess
from regrow.infra.system import processes

processes.adopt_orphans()
forks = "for n in {1..500}; do sleep 3000 & echo; done; wait"
shell = subprocess.Popen(["bash", "-c", forks], stdout=subprocess.PIPE)
shell.stdout.readline()
processes.kill_children()
"""


def test_what_forks_while_it_is_being_ended_leaves_nothing(tmp_path):
    site = Site(tmp_path)
    try:
        words = [sys.executable, "-c", END_A_FORKING_SHELL]
        subprocess.run(words, check=True, timeout=PATIENCE_SECONDS)
        site.assert_nothing_left()
    finally:
        processes.send_signal(site.processes(), signal.SIGKILL)
