"""`regrow govern`: runs the governor's flow in this process, and prints its decisions."""

import logging
import threading
from pathlib import Path
from typing import NoReturn

from regrow.cli.common.terminal_text import format_time
from regrow.cli.jobs.run import EXIT_CODES, exit_now, print_error
from regrow.core.common.text import printable
from regrow.core.common.units import count
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.flows.hosting import drain_reports
from regrow.infra.cluster.governor import Governor
from regrow.infra.controller.controller import Controller
from regrow.infra.prefect import local_server
from regrow.infra.state import journal

_SHOWN = (ev.FlowLinked, ev.Notice, ev.NodeLost, ev.NodeWarned, ev.NodeDelayed, ev.StopRequested)
_VIEW_SECONDS = 0.1


def run_governor(file: Path) -> NoReturn:
    """Govern the cluster in a cluster file until it is stopped, and exit."""
    local_server.require_users_server()
    governor = Governor(file)
    cluster, pool = governor.cluster, governor.pool
    size = f"{count(cluster.nodes, 'node')} and {count(cluster.spares, 'spare')}"
    _say(f"{format_time()} cluster {cluster.name}: {size}. Add jobs with `regrow submit JOB.yaml`")
    (viewer := threading.Thread(target=_follow, args=[pool], daemon=True)).start()
    try:
        local_server.connect()
        # Prefect reads its settings as it is imported, which must therefore follow `connect`.
        from regrow.flows.govern import govern_cluster, opened_cluster
        from regrow.flows.outcomes import outcome_of

        logging.basicConfig(handlers=[logging.NullHandler()], force=True)
        opened_cluster.set(governor)
        named = govern_cluster.with_options(flow_run_name=cluster.name)
        state = named(str(file.absolute()), return_state=True)
    finally:
        governor.close(release=not governor.is_in_use)
    viewer.join()
    if (outcome := outcome_of(state)) == "stopped":
        _say(f"{cluster.name}: {state.message}.")
    else:
        print_error(f"Error: {state.message}")
    drain_reports()
    exit_now(EXIT_CODES[outcome])


def _follow(pool: Controller) -> None:
    reader, over = journal.JournalReader(pool.folder.journal), False
    reader.offset = pool.journal_offset
    while not over:
        over = pool.closed.wait(_VIEW_SECONDS)
        for event in reader.read():
            if isinstance(event, ev.NodeAdmitted):
                _say(f"{format_time(event.time)} {event.node} has passed its checks")
            elif isinstance(event, _SHOWN):
                _say(f"{format_time(event.time)} {narrate(event)}")


def _say(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except OSError:  # the terminal has gone, and the cluster goes on
        return
