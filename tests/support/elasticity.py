"""What the tests of elastic jobs share."""

import os
import signal

# No wait of the policy's can end within a test, so whatever happens has not waited for one.
NEVER = {"scale_up_after": "1h", "shrink_after": "1h", "stable_for": "1h", "max_backoff": "1h"}
AT_ONCE = {"scale_up_after": 0, "shrink_after": 0, "max_backoff": 0}


class Capacity:
    """How many nodes the local provider will run."""

    def __init__(self, site, nodes):
        self.path = site.folder / "capacity"
        self.provider = {"kind": "local", "capacity_file": str(self.path)}
        self.set(nodes)

    def set(self, nodes):
        self.path.write_text(str(nodes))


def kill(nodes, number=signal.SIGKILL):
    for node in nodes:
        os.killpg(node["pid"], number)
