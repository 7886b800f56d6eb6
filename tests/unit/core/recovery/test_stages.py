"""The training flow's next task follows from the job's state alone."""

from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.recovery.stages import next_stage
from scripted_journals import ScriptedJob


def stages(job):
    """Each change of stage, as a controller that took over at that event would find it."""
    state, seen = JobState(), []
    for event in job.journal:
        state = apply(state, event)
        if seen[-1:] != [stage := next_stage(state)]:
            seen.append(stage)
    return seen


def training():
    return ScriptedJob(2, 1).boot(1).restore(1).train(3).boot(1)


def test_a_lost_node_is_diagnosed_and_replaced_before_training_resumes():
    job = training().lose("node-2").restore(1).train(2).end()
    assert stages(job) == ["train", "detect_failure", "replace_node", "resume", "train", None]


def test_a_second_fault_cuts_the_resume_short():
    job = training().lose("node-2").lose("node-1")
    assert stages(job)[3:] == ["resume", "detect_failure", "replace_node"]


def test_a_pause_has_its_own_stage():
    job = training().record(ev.PauseRequested(reason="asked")).decide()
    assert stages(job) == ["train", "pause"]


def test_a_stop_goes_before_any_other_stage():
    job = training().lose("node-2").record(ev.StopRequested(reason="asked"))
    assert stages(job)[-2:] == ["resume", "stop"]
