"""`regrow govern`: runs the governor's flow in this process, and prints its decisions."""

import logging
import threading
from pathlib import Path
from typing import NoReturn

from regrow.cli.lines import clock
from regrow.cli.running import EXIT_CODES, complain, leave
from regrow.core import events as ev
from regrow.core.narrate import narrate
from regrow.core.text import printable
from regrow.core.units import count
from regrow.flows.hosting import drain_reports
from regrow.infra import journal, prefect_server
from regrow.infra.controller import Controller
from regrow.infra.sharing.governor import Governor

_SHOWN = (ev.FlowLinked, ev.Notice, ev.NodeLost, ev.NodeWarned, ev.NodeDelayed, ev.StopRequested)
_VIEW_SECONDS = 0.1


def run_governor(file: Path) -> NoReturn:
    """Govern the cluster in a cluster file until it is stopped, and exit."""
    prefect_server.require_users_server()
    governor = Governor(file)
    cluster, pool = governor.cluster, governor.pool
    size = f"{count(cluster.nodes, 'node')} and {count(cluster.spares, 'spare')}"
    _say(f"{clock()} cluster {cluster.name}: {size}. Add jobs with `regrow submit JOB.yaml`")
    (viewer := threading.Thread(target=_follow, args=[pool], daemon=True)).start()
    try:
        prefect_server.connect()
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
        complain(f"Error: {state.message}")
    drain_reports()
    leave(EXIT_CODES[outcome])


def _follow(pool: Controller) -> None:
    reader, over = journal.Reader(pool.folder.journal), False
    reader.offset = pool.journal_offset
    while not over:
        over = pool.closed.wait(_VIEW_SECONDS)
        for event in reader.read():
            if isinstance(event, ev.NodeAdmitted):
                _say(f"{clock(event.time)} {event.node} has passed its checks")
            elif isinstance(event, _SHOWN):
                _say(f"{clock(event.time)} {narrate(event)}")


def _say(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except OSError:  # the terminal has gone, and the cluster goes on
        return
