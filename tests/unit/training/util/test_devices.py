"""What can be tried of the GPU path with no GPU and no job."""

import stand_in
from harness import in_child


def test_exact_mode_is_strict_on_a_gpu_unless_the_script_has_chosen():
    assert in_child(stand_in.choose_kernels) == 0


def test_all_groups_are_aborted_at_once_and_a_new_one_forms_in_the_same_process():
    assert in_child(stand_in.abort_and_form_again) == 0


def test_closing_gives_up_if_an_abort_never_returns():
    assert in_child(stand_in.abort_for_ever) == 0


def test_steps_are_timed_by_events_without_waiting_for_the_gpu():
    assert in_child(stand_in.time_steps_on_a_gpu) == 0


def test_a_snapshot_is_dropped_if_a_weight_is_written_during_its_copy():
    assert in_child(stand_in.copy_aside) == 0
