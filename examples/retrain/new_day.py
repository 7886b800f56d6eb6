"""Adds one day of made-up readings to data/. The sensors drift a little from day to day."""

import math
import random
from pathlib import Path

folder = Path(__file__).with_name("data")
day = len(list(folder.glob("*.csv"))) + 1
draw = random.Random(day)
with (folder / f"day-{day:03d}.csv").open("w") as file:
    for _ in range(100):
        x = [draw.uniform(-2, 2) for _ in range(4)]
        y = math.sin(x[0]) + 0.3 * x[1] * x[2] + 0.1 * day * x[3] + draw.gauss(0, 0.05)
        print(",".join(f"{value:.3f}" for value in [*x, y]), file=file)
print(f"Wrote {file.name}")
