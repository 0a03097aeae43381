"""Times `helm install` to the first finished GPU pod, with the driver and the image already on the node.

As root, from the repository: .venv/bin/python -m bench.install
"""

import argparse
import json
import os
import statistics
import time

from tests.e2e.cluster import Cluster
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import VECTOR_ADD, Pods


def measure():
    # The development cluster's kubelets report sooner than stock ones, which would flatter the figure.
    with Cluster.started("bench", "up", GPUS="1xT4", CHART="no", NODE_STATUS_PERIOD="10s") as cluster:
        pods, times = Pods(cluster), {}
        started = time.monotonic()
        cluster.dev("chart")
        times["helm returned"] = time.monotonic() - started
        wait_for(lambda: pods.create("first", VECTOR_ADD), "the webhook to accept the pod")
        cluster.wait_offering("node-1", 1)
        times["GPU offered"] = time.monotonic() - started
        assert "Test PASSED" in pods.output("first")
        times["pod finished"] = time.monotonic() - started
        return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = [measure() for _ in range(parser.parse_args().runs)]
    seconds = {step: sorted(round(run[step], 1) for run in runs) for step in runs[0]}
    median = statistics.median(seconds["pod finished"])
    print(json.dumps({"seconds": seconds, "median": median, "load": round(os.getloadavg()[0], 1)}, indent=1))
