"""The entry point of the `regrow` command."""

import os
import signal
import sys

from regrow.core.common.errors import BadInput, ServerError
from regrow.core.common.text import printable

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    """Run the command in `sys.argv`, and turn expected errors into messages and exit codes."""
    for stream in (sys.stdout, sys.stderr):  # a worker's text may not fit the locale
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        # The imports are in here, so that an early Ctrl-C is quiet.
        from regrow.infra.system import debug_log, imports

        debug_log.level_from(os.environ)  # refuses a bad value before anything starts
        if sys.argv[1:2] == ["launch"]:  # its flags follow torchrun's rules, not Typer's
            with imports.gc_frozen():
                from regrow.cli.jobs.launch import launch

            launch(sys.argv[2:])
        from regrow.cli.app import app

        app(prog_name="regrow")
    except BadInput as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except ServerError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os._exit(0)
