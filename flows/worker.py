"""The Prefect worker that `regrow serve` runs.

Prefect's own gives up when its server stays away, and kills its runs as it exits. This one waits.
It also restarts the runs that died with an earlier worker.
"""

import asyncio
import contextlib
import threading
import warnings

import httpx
from prefect.client.schemas.objects import FlowRun
from prefect.workers.process import ProcessWorker

from regrow.flows import restarts
from regrow.infra.prefect.serving import POOL

with warnings.catch_warnings(action="ignore"):  # it replaces the worker type `process`

    class ReconnectingWorker(ProcessWorker):
        async def get_and_submit_flow_runs(self) -> list[FlowRun]:
            with contextlib.suppress(httpx.HTTPError):
                return await super().get_and_submit_flow_runs()
            return []

        async def sync_with_backend(self) -> None:
            with contextlib.suppress(httpx.HTTPError):
                await super().sync_with_backend()


if __name__ == "__main__":
    threading.Thread(target=restarts.supervise, daemon=True).start()
    asyncio.run(ReconnectingWorker(POOL).start(printer=lambda *words: print(*words, flush=True)))
