"""The presets' collective times against measured ones: python benchmarks/collective_times.py TIMES.csv

The table has the columns gpu, nodes, ranks, collective, bytes and time_us; see docs/cost-model.md.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from planner.cost.calibration import LARGE, Timing, errors, fit
from planner.cost.cluster import Cluster, Link, NodeLink, cluster_of


def read(path: str) -> dict[str, list[Timing]]:
    timings = defaultdict(list)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            ranks, size = int(row["ranks"]), int(row["bytes"])
            together = ranks // int(row["nodes"])
            timings[row["gpu"]].append(Timing(row["collective"], ranks, together, size, float(row["time_us"])))
    return timings


def held_out(cluster: Cluster, timings: list[Timing], fold: Callable[[Timing], object]) -> list[float]:
    """Each fold's errors, with the constants fitted anew to the other folds."""
    blank = cluster.model_copy(update={"intra_node": NodeLink(), "inter_node": Link()})
    found = []
    for left_out in dict.fromkeys(map(fold, timings)):
        fitted = fit(blank, [timing for timing in timings if fold(timing) != left_out])
        found += errors(fitted, [t for t in timings if fold(t) == left_out and t.bytes >= LARGE])
    return found


def main(path: str) -> None:
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for gpu, timings in read(path).items():
        cluster = cluster_of(gpu)
        columns = {
            "from 1 MiB": errors(cluster, [timing for timing in timings if timing.bytes >= LARGE]),
            "curve held out": held_out(cluster, timings, lambda timing: timing[:3]),
            "below 1 MiB": errors(cluster, [timing for timing in timings if timing.bytes < LARGE]),
        }
        for column, found in columns.items():
            table[gpu][column] += found
            table["all"][column] += found
    print("Relative error: median / 90th percentile / worst (rows)")
    for gpu, columns in sorted(table.items(), key=lambda entry: entry[0] == "all"):
        cells = [
            f"{column}: {' / '.join(f'{q:.1%}' for q in np.quantile(found, [0.5, 0.9, 1]))} ({len(found)})"
            for column, found in columns.items()
        ]
        print(f"{gpu:5}", *cells, sep="   ")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
