import subprocess
import sys

from harness import PATIENCE_SECONDS, Site

INTERRUPT_A_HOOK = """
import contextlib, subprocess
from regrow.infra.providers.launched.hooks import run_hook

server = subprocess.Popen(["sleep", "3000"])
with contextlib.suppress(KeyboardInterrupt):
    run_hook("--post-train-script", ["hook.sh"])
    print("not interrupted")
print(server.poll())
server.kill()
"""


def test_an_interrupted_hook_is_ended_and_the_launcher_s_earlier_children_are_not(tmp_path):
    (tmp_path / "hook.sh").write_text("sleep 3000 & kill -INT $PPID; wait")
    words = [sys.executable, "-c", INTERRUPT_A_HOOK]
    assert subprocess.check_output(words, text=True, timeout=PATIENCE_SECONDS) == "None\n"
    Site(tmp_path).assert_nothing_left()
