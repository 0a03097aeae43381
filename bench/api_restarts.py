"""How long Kubernetes itself, without Aliquot, needs to run a pod after each of several API server restarts.

This is the floor for the soak's time to settle. As root: .venv/bin/python -m bench.api_restarts
"""

import time

from tests.e2e.cluster import Cluster
from tests.e2e.soak.faults import wait_for_api_server
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import Pods

RESTARTS = 6
PAUSE_SECONDS = 20
# After repeated restarts of the API server, Kubernetes' own programs can back off for over two minutes.
BACK_OFF_DEADLINE = 300


def seconds_to_run(pods, name, node=None):
    """For a pod that asks for no GPU."""
    started = time.monotonic()
    pods.create(name, ["true"], limits=None, node=node)
    wait_for(lambda: pods.get(name)["status"]["phase"] != "Pending", name, BACK_OFF_DEADLINE)
    return round(time.monotonic() - started, 1)


if __name__ == "__main__":
    with Cluster.started("restarts", "up", GPUS="none", CHART="no") as cluster:
        pods = Pods(cluster)
        print(f"before any restart: {seconds_to_run(pods, 'first')} s", flush=True)
        for number in range(1, RESTARTS + 1):
            cluster.kill("apiserver")
            wait_for_api_server(cluster)
            print(f"after restart {number}: {seconds_to_run(pods, f'after-{number}')} s", flush=True)
            time.sleep(PAUSE_SECONDS)
