import mmap
import platform
import subprocess
import sys

import pytest

# In a new interpreter: what a process has freed before changes glibc's thresholds.
FILL_AND_FREE = """
import resource
from regrow.training.util import memory_pages as pages

pages.keep_when_freed(2**25)
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    gradients = [b"x" * 2**20 for _ in range(32)]
    del gradients
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's setting")
def test_memory_that_is_kept_is_not_faulted_in_again():
    faults = int(subprocess.check_output([sys.executable, "-c", FILL_AND_FREE]))
    assert faults < 2**25 // mmap.PAGESIZE // 100


RESERVE_AND_FILL = """
import resource
from regrow.training.util import memory_pages

memory_pages.reserve_heap()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
state = [b"x" * 2**20 for _ in range(32)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's setting")
def test_a_spare_s_first_allocations_come_from_its_reserved_heap():
    faults = int(subprocess.check_output([sys.executable, "-c", RESERVE_AND_FILL]))
    assert faults < 2**25 // mmap.PAGESIZE // 100
