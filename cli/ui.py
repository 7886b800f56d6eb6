"""`regrow ui`: prints the address of the Prefect UI."""

from urllib.parse import urlsplit

from regrow.infra import prefect_server
from regrow.infra.home import JobFolder
from regrow.infra.status import read_status


def print_ui_address(name: str | None) -> None:
    """Print the address of a job's Prefect run, or of the list of runs."""
    link = read_status(JobFolder.existing(name)).url if name is not None else None
    prefect_server.require_users_server()
    own = not prefect_server.users_api()
    address = prefect_server.ui_of(prefect_server.connect())
    if link and own:  # the server may have had to take another port since
        link = address + urlsplit(link).path
    print(link or f"{address}/v2/runs")
