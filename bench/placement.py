"""Packing on Alibaba's cluster-trace-gpu-v2023, beside the results published for it.

    python bench/placement.py FOLDER [--seeds 10] [--policies default,fgd,bestfit]

FOLDER holds openb_node_list_gpu_node.csv and any openb_pod_list_*.csv, from data/csv in
https://github.com/hkust-adsl/kubernetes-scheduler-simulator. If it also holds that repository's
analysis_allo_discrete.csv, under the name expected_allocation.csv, the published means are shown too.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean

from aliquot.placement.replay import replay
from aliquot.placement.traces import read_nodes, read_pods

POINTS = (100, 130)


def published(folder, trace, policy):
    path = folder / "expected_allocation.csv"
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    rows = [row for row in rows if row["workload"] == trace and row["sc_policy"].lower().endswith(policy)]
    return " / ".join(f"{fmean(float(row[str(point)]) for row in rows):.2f}" for point in POINTS if rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--policies", default="default,fgd,bestfit")
    options = parser.parse_args()
    nodes = read_nodes(options.folder / "openb_node_list_gpu_node.csv")
    print(f"{'trace':14}{'policy':9}{'at 100% / 130%':17}published")
    for policy in options.policies.split(","):
        for path in sorted(options.folder.glob("openb_pod_list_*.csv")):
            trace = read_pods(path)
            runs = [replay(nodes, trace, policy, 42 + seed).allocated for seed in range(options.seeds)]
            ours = " / ".join(f"{fmean(run[point] for run in runs):.2f}" for point in POINTS)
            name = path.stem.removeprefix("openb_pod_list_")
            print(f"{name:14}{policy:9}{ours:17}{published(options.folder, path.stem, policy)}", flush=True)


if __name__ == "__main__":
    main()
