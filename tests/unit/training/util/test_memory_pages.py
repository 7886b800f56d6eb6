import mmap
import platform
import re
import subprocess
import sys
from pathlib import Path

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


ADVISE_AND_FILL = """
import pathlib
from regrow.training.util import memory_pages

memory_pages.use_huge_heap()
state = [b"x" * 2**20 for _ in range(32)]
print(id(state[-1]), pathlib.Path("/proc/self/smaps").read_text())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's setting")
@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages"
)
def test_a_new_worker_s_first_allocations_may_have_huge_pages():
    output = subprocess.check_output([sys.executable, "-c", ADVISE_AND_FILL], text=True)
    address, maps = output.split(" ", 1)
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    [flags] = [one for start, end, one in areas if int(start, 16) <= int(address) < int(end, 16)]
    assert "hg" in flags.split()
