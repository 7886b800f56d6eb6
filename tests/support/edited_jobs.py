"""Runs a job whose files the user edits while it waits."""

import without_prefect
from harness import wait_for
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job


def run(job, edit=None, **flags):
    """To its end, whatever that is. After `edit`, a node is lost."""
    folder = job.site.folder
    controller = Controller(open_job(specs.from_file(folder / "job.yaml"), **flags))
    try:
        control = without_prefect._start(without_prefect._control, controller)
        if edit:
            wait_for(lambda: (folder / "waiting").exists() or controller.state.ended)
            edit()
            (folder / "go").touch()
        wait_for(lambda: not control.is_alive())
    finally:
        controller.close()
    assert (folder / "fired").exists(), controller.state.ended.reason
    return controller.state.ended
