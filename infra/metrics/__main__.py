"""The metrics process. It feeds a job's sinks until standard input closes."""

import contextlib
import os
import sys
import threading

from regrow.infra.metrics import sinks
from regrow.infra.metrics.sender import FLUSH_SECONDS
from regrow.infra.state.home import JobFolder


def main() -> None:
    """Feed the sinks named on the command line. Each line of output becomes a journal notice."""
    stopping, notices, sys.stdout = threading.Event(), sys.stdout, sys.stderr

    def notify(line: str) -> None:
        with contextlib.suppress(OSError):  # the controller is gone
            os.write(notices.fileno(), f"{line}\n".encode(errors="replace"))

    def wait_for_the_end() -> None:
        os.read(0, 1)
        stopping.set()
        threading.Event().wait(FLUSH_SECONDS)  # also when no controller is left to end it
        os._exit(1)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    os._exit(not sinks.feed(JobFolder(sys.argv[1]), sys.argv[2:], stopping, notify))


if __name__ == "__main__":
    main()
