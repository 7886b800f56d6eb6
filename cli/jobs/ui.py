"""`regrow ui`: prints the address of the Prefect UI."""

from urllib.parse import urlsplit

from regrow.infra.jobs.status import read_status
from regrow.infra.prefect import local_server
from regrow.infra.state.home import JobFolder


def print_ui_address(name: str | None) -> None:
    """Print the address of a job's Prefect run, or of the list of runs."""
    link = read_status(JobFolder.existing(name)).url if name is not None else None
    local_server.require_users_server()
    own = not local_server.users_api()
    address = local_server.ui_of(local_server.connect())
    if link and own:  # the server may have had to take another port since
        link = address + urlsplit(link).path
    print(link or f"{address}/v2/runs")
