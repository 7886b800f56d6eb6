"""A project for `regrow retrain`, whose one weight moves towards a target."""

import json
import shutil

from safetensors.torch import load_file

from harness import SCRIPTS

# Four steps of SGD at 0.05 on a squared error leave this share of the distance.
LEFT = 0.9**4


class Project:
    def __init__(self, site, fields=None, **retrain):
        self.site, self.folder = site, site.folder / "project"
        (self.folder / "data").mkdir(parents=True)
        shutil.copy(SCRIPTS / "retrained.py", self.folder)
        self.registry = site.home / "models/job"
        retrain = {"data": "data", "metric": "error", "warm_start": True, **retrain}
        env = {"CONTROLS": str(site.folder)}
        site.job(["retrained.py"], workdir="project", env=env, retrain=retrain, **(fields or {}))
        self.aim_at(1)

    def aim_at(self, target):
        (self.folder / "data/target").write_text(str(target))

    def retrain(self, *flags, code=0):
        result = self.site.regrow("retrain", "job.yaml", *flags, code=code)
        return (result.stderr if code in (1, 2) else result.stdout).strip().splitlines()[-1]

    def read(self, name):
        return json.loads((self.registry / name).read_text())

    def weight(self):
        folder = self.registry / self.read("latest")["folder"]
        return load_file(folder / "model.safetensors")["weight"].item()
