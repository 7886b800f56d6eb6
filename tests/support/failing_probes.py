"""For the tests of health checks: probes that misbehave on cue."""

import os

from harness import SCRIPTS

# One child leaves its session, and is an orphan by the time that the probe is ended.
HANGS = "(setsid sleep 600 &); sleep 600 & touch hanging; wait"


def shell(name, script, **more):
    return {"name": name, "command": ["sh", "-c", script], **more}


def inject_probe_faults(workdir, *faults):
    """Lists how the first checks of node-1, node-2 and so on go. Returns the job's `env`."""
    workdir.mkdir(exist_ok=True)
    for number, words in enumerate(faults, start=1):
        (workdir / f"node-{number}.probe-faults").write_text(words)
    folders = [str(SCRIPTS / "probe_faults"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def doubtful_details(checks):
    probes = [probe for check in checks for probe in check["probes"]]
    return " ".join(probe["detail"] for probe in probes if probe["doubtful"])
