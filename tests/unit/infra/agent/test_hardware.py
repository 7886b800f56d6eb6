"""The kernel's log as a file, and NVML as a mock."""

from pathlib import Path
from types import SimpleNamespace

import pynvml

from regrow.core.health.gpus import GpuReading
from regrow.infra.agent.health import nvml
from regrow.infra.agent.health.kernel_log import KernelLog


def test_only_new_and_whole_lines_are_read_also_after_a_rotation():
    (path := Path("kern.log")).write_text("an old fault\n")
    log = KernelLog(path)
    with path.open("a", buffering=1) as file:
        print("first\nsec", end="", file=file, flush=True)
        assert log.read() == "first"
        print("ond", file=file)
    path.rename("kern.log.1")
    path.write_text("the third line\n")
    assert log.read() == "second\nthe third line"
    path.write_text("fourth\n")
    assert (log.read(), log.read()) == ("fourth", "")


def test_a_gpu_that_is_lost_is_left_out_and_a_refused_question_has_no_answer(monkeypatch):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Count": lambda: 2,
        "HandleByIndex": lambda index: refuse() if index else "handle",
        "PciInfo": lambda _: SimpleNamespace(domain=0, bus=0x3B, device=0),
        "RemappedRows": lambda _: (0, 1, 1, 0),
        "NvLinkState": lambda _, link: refuse() if link > 3 else int(link != 2),
        "TotalEccErrors": refuse,
        "Temperature": lambda *_: 61,
        "TemperatureThreshold": refuse,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    assert nvml.read() == {"0000:3b:00": GpuReading(None, True, False, 3, 61, None)}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", refuse)
    assert nvml.read() == {}
