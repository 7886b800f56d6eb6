"""The commands that act on what is running: stop, down and ui."""

import sys
from urllib.parse import urlsplit

from regrow.core.text import printable
from regrow.core.units import count
from regrow.infra import prefect_server, stopping
from regrow.infra.home import JobFolder
from regrow.infra.status import read_status


def stop(name: str, *, force: bool) -> None:
    folder = JobFolder.existing(name)
    if not _stop_all([folder], "`regrow stop`", force=force):
        print(f"{name} is not running: its state is {read_status(folder).state}.")


def down(*, force: bool) -> None:
    stopped = _stop_all(JobFolder.all(), "`regrow down`", force=force)
    if prefect_server.stop_own():
        print("The Prefect server is stopped.")
    elif not stopped:
        print("Nothing was running.")


def _stop_all(folders: list[JobFolder], command: str, *, force: bool) -> bool:
    running = [folder for folder in folders if folder.running]
    for folder in running:
        stopping.request_stop(folder, f"{command} was run", force=force)
    anything = bool(running)
    for folder in folders:
        if orphans := stopping.wait_stopped(folder, force=force):
            anything = True
            print(f"{folder.name}: ended {count(orphans, 'node')} that had no controller.")
        elif folder in running:
            status = read_status(folder)
            print(printable(f"{folder.name} {status.state}: {status.reason}"))
    return anything


def ui(name: str | None) -> None:
    link = read_status(JobFolder.existing(name)).url if name is not None else None
    prefect_server.require_users_server()
    own = not prefect_server.users_api()
    try:
        address = prefect_server.ui_of(prefect_server.connect())
    except prefect_server.ServerError as error:
        sys.exit(f"Error: {error}")
    if link and own:  # the server may have had to take another port since
        link = address + urlsplit(link).path
    print(link or f"{address}/v2/runs")
