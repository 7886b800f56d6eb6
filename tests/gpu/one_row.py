"""The process of one row. Its argument is the row's folder."""

import faulthandler
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

from gpu.bench import Bench
from gpu.table import FAILED, MISSED, PASSED, GoalMissed
from harness import Site


def _attempt(folder):
    row, gpus = pickle.loads((folder / "row.pickle").read_bytes())
    site = Site(folder)
    os.environ["REGROW_HOME"] = str(site.home)
    try:
        detail = row.run(Bench(site, gpus, row.nccl, row.spares))
        site.assert_nothing_left()
    except GoalMissed as missed:
        return MISSED, str(missed)
    except Exception as error:  # noqa: BLE001 - it is the row's result
        traceback.print_exc()
        return FAILED, f"{type(error).__name__}: {error!s:.800}"
    return PASSED, str(detail)


if __name__ == "__main__":
    faulthandler.enable()
    folder = Path(sys.argv[1])
    (folder / "outcome.json").write_text(json.dumps(_attempt(folder)))
    sys.stdout.flush()
    os._exit(0)  # an orderly exit would wait for a failed row's threads, and for CUDA
