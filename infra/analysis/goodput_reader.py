"""Computes a job's goodput from its journal and progress files."""

import time

from regrow.core.common.errors import BadInput
from regrow.core.goodput.ledger import GoodputReport, LedgerBuilder
from regrow.core.job.fold import from_a_journal
from regrow.core.job.state import JobState
from regrow.infra.state import journal, live_progress
from regrow.infra.state.home import JobFolder


class GoodputReader:
    """Follows one job's journal. Each call reads only what has been added since the last."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._reader = journal.JournalReader(folder.journal)
        self._builder = LedgerBuilder()

    def read_state(self) -> JobState:
        """Read the new events, and return the job's state."""
        with from_a_journal():
            self._builder.add(self._reader.read())
        if not self._builder.state.started:
            raise BadInput(f"{self._folder.journal} records no run yet. Start the job first.")
        return self._builder.state

    def read_report(self, price: float | None = None) -> GoodputReport:
        """Return the job's goodput up to now. `price` overrides the job's node-hour price."""
        # `running` is checked before and after the read, as the job may start or end meanwhile.
        controlled, tally = self._folder.running, live_progress.read(self._folder).tally
        self.read_state()
        now = time.time() if controlled or self._folder.running else None
        return self._builder.build(now, tally, price)
