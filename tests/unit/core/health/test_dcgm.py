"""The samples are written after DCGM's source and users' reports. No GPU made them."""

import json

import pytest

from regrow.core.health import dcgm


def v3(name, status, **more):
    fine = {"name": "Inforom", "results": [{"status": "Pass"}]}
    results = [{"gpu_id": "0", "status": "Pass"}, {"gpu_id": "1", "status": status, **more}]
    categories = [{"category": "Hardware", "tests": [fine, {"name": name, "results": results}]}]
    return json.dumps({"DCGM GPU Diagnostic": {"test_categories": categories}}, indent="\t")


def v4(name, status, *warnings, overall=()):
    result = {"entity_group": "GPU", "entity_id": 1, "status": status, "warnings": warnings}
    summary = {"status": "Fail", "warnings": overall} if overall else {"status": status}
    categories = [{"tests": [{"name": name, "results": [result], "test_summary": summary}]}]
    document = {"DCGM Diagnostic": {"test_categories": categories}, "metadata": {"version": "4.2"}}
    return json.dumps(document, indent="\t")


def error(number, category, severity, text="something"):
    numbers = {"error_id": number, "error_category": category, "error_severity": severity}
    return {"warning": text, **numbers}


BAD_CELL = error(58, 10, 2, "a cell changed while in use")
NOT_PERSISTENT = error(29, 8, 5, "turn persistence on")
NO_ENGINE = json.dumps({"DCGM Diagnostic": {"runtime_error": "no host engine"}})


@pytest.mark.parametrize(
    ("code", "output", "result", "said"),
    [
        (0, v3("GPU Memory", "Pass"), "passed", "2 tests"),
        (0, f"a {{banner}}\n{v4('software', 'Pass')}\nthe end", "passed", "1 test"),
        (0, v3("PCIe", "Warn", warnings=["narrow"]), "passed", "warnings from PCIe"),
        (226, v3("GPU Memory", "Fail", warnings=[BAD_CELL]), "failed", "GPU Memory on GPU 1"),
        (226, v3("GPU Memory", "FAIL", warnings="two bits flipped"), "failed", "two bits"),
        (0, v3("Targeted Stress", "Fail"), "failed", "Targeted Stress"),
        (226, v4("memory", "Fail", BAD_CELL), "failed", "memory on GPU 1: a cell"),
        (226, v4("software", "Fail", NOT_PERSISTENT, BAD_CELL), "failed", "a cell"),
        (226, v4("memory", "Pass", overall=[BAD_CELL]), "failed", "memory: a cell"),
        (226, v4("software", "Fail", NOT_PERSISTENT), "doubtful", "persistence"),
        (226, v4("software", "Fail", error(25, 8, 2)), "doubtful", "set-up"),
        (226, v4("memory", "Fail", error(59, 6, 2, "no device")), "doubtful", "no device"),
        (226, v3("Persistence Mode", "Fail", warnings=["it is off"]), "doubtful", "it is off"),
        (226, v3("Permissions and OS Blocks", "Fail"), "doubtful", "Permissions"),
        (235, NO_ENGINE, "doubtful", "no host engine"),
        (255, "Error: cannot connect\n", "doubtful", "cannot connect"),
        (0, v4("memory", "Skip"), "doubtful", "ran no test"),
        (1, v4("memory", "Pass"), "doubtful", "code 1"),
        (0, v4("memory", "Fail", BAD_CELL)[:-30], "doubtful", "no report"),
        (0, '{"DCGM Diagnostic": [1]}', "doubtful", "no report"),
        (0, "", "doubtful", "no report"),
    ],
    ids=lambda value: str(value) if len(str(value)) < 30 else "report",
)
def test_only_a_finding_about_the_hardware_fails(code, output, result, said):
    probe = dcgm.read(code, output)
    assert probe.result == result
    assert said in probe.detail
