"""`regrow events` and `regrow logs`: print or follow a job's journal and its workers' output."""

import json
import sys
import time
from collections.abc import Iterator

from regrow.cli.common.terminal_text import LogReader, format_time
from regrow.core.common.text import one_line
from regrow.core.job.narrate import narrate
from regrow.infra.state import journal
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder

_FOLLOW_SECONDS = 0.1
_MAX_EVENT_CHARS = 1000


def print_events(name: str, *, as_json: bool, follow: bool) -> None:
    """Print a job's journal, one event per line."""
    folder = JobFolder.existing(name)
    reader = journal.JournalReader(folder.journal)
    for _ in _polls(folder, follow=follow):
        for event in reader.read():
            fields = event.model_dump(mode="json")
            text = one_line(narrate(event), _MAX_EVENT_CHARS)
            when = format_time(event.time, date=True)
            print(json.dumps(fields) if as_json else f"{when}  {fields['kind']:<18}  {text}")


def print_logs(name: str, rank: int | None, *, follow: bool) -> None:
    """Print the output of one rank, or of all."""
    folder = JobFolder.existing(name)
    reader, shown = LogReader(folder.log, rank), False
    for _ in _polls(folder, follow=follow):
        for line in reader.read():
            print(line)
            shown = True
    if not shown:
        print(
            f"{name} has no output{'' if rank is None else f' from rank {rank}'}.", file=sys.stderr
        )


def _polls(folder: JobFolder, *, follow: bool) -> Iterator[None]:
    """Yield once per poll while a followed job runs or is queued, and once more at the end."""
    queue = ClusterStore().queue
    while follow and (folder.running or queue.has(folder.name)):
        yield
        sys.stdout.flush()
        time.sleep(_FOLLOW_SECONDS)
    yield
