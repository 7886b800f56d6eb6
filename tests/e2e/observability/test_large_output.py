"""A job that prints more than one log file holds."""

import re

import pytest

import without_prefect
from regrow.infra.system import log_files


@pytest.mark.extended
def test_all_of_200_megabytes_reaches_the_job_s_log_in_order(bare_site):
    job = bare_site.script("for number in range(200_000): print(f'{number:<999}')")
    without_prefect.run(job)
    parts = [path for path in log_files.parts(job.folder / "workers.log") if path.exists()]
    numbers = []
    for path in parts:
        numbers += map(int, re.findall(rb"\[rank 0\] (\d+) ", path.read_bytes()))
        path.unlink()
    assert len(parts) > 1
    assert numbers == list(range(200_000))
