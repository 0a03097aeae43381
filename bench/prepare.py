"""Measures how long the agent takes to prepare claims for shares, one at a time and 30 at once.

Preparing calls no GPU, so the simulated driver does not enter into it.
As root, from the repository: .venv/bin/python -m bench.prepare
"""

import argparse
import json
import os
import re
import statistics
import sys
from contextlib import nullcontext

from aliquot.kube.kinds import NODES, RESOURCE_CLAIMS
from tests.claims import claiming, request
from tests.e2e.cluster import REPO, Cluster
from tests.e2e.dra import add_claim, by_claims, create_with_claim, user_of
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import Pods

NODE = "node-1"
CLAIMS = 30
TARGET_MS = 20
# The kubelet prepares a pod's claims once it has its volumes, so it leaves these to us.
HELD_BACK = {"volumes": [{"name": "missing", "configMap": {"name": "missing"}}]}


def summary(milliseconds):
    return {
        "calls": len(milliseconds),
        "ms, median": round(statistics.median(milliseconds), 1),
        "ms, 95th percentile": round(statistics.quantiles(milliseconds, n=20)[-1], 1),
    }


def in_the_kubelets_place(cluster, how):
    """Each call is a new claim's first. It is timed from outside, so its wait behind the others counts."""
    with Pods(cluster) as pods:
        for number in range(CLAIMS):
            name = f"held-{number}"
            add_claim(pods, name, request(memory="400Mi", compute=3))
            user = user_of(name) | {"volumeMounts": [{"name": "missing", "mountPath": "/missing"}]}
            pods.create(name, **claiming(user), **HELD_BACK)
        wait_for(lambda: all("nodeName" in pod["spec"] for pod in pods.all()), "the pods to be placed")
        claims = [claim["metadata"] for claim in cluster.list(RESOURCE_CLAIMS, pods.namespace)]
        caller = [sys.executable, REPO / "bench/prepare_calls.py", how]
        return json.loads(cluster.on(NODE, *caller, stdin=json.dumps(claims)))


def kubelets_totals(cluster):
    text = cluster.call("GET", f"{NODES.path(NODE)}/proxy/metrics")
    series = r"(?m)^dra_grpc_operations_duration_seconds_{}\{{.*NodePrepareResources.*\}} (\S+)$"
    return [sum(map(float, re.findall(series.format(part), text))) for part in ("sum", "count")]


def by_the_kubelet(cluster, at_once):
    """Its own clock, while it starts the pods on the same cores. It keeps no median."""
    seconds, calls = kubelets_totals(cluster)
    with Pods(cluster) as pods:
        for number in range(CLAIMS):
            create_with_claim(pods, f"pod-{number}", memory="400Mi", compute=3)
            if not at_once:
                pods.wait(f"pod-{number}")
        for number in range(CLAIMS):
            pods.wait(f"pod-{number}")
        seconds_now, calls_now = kubelets_totals(cluster)
    calls = int(calls_now - calls)
    return {"calls": calls, "ms, mean": round(1000 * (seconds_now - seconds) / calls, 1)}


def measure(cluster, rounds):
    with by_claims(cluster, NODE):
        return {
            "target, ms at the median": TARGET_MS,
            "load before": round(os.getloadavg()[0], 1),
            **{
                how: summary([ms for _ in range(rounds) for ms in in_the_kubelets_place(cluster, how)])
                for how in ("in-turn", "at-once")
            },
            "the kubelet, pod after pod": by_the_kubelet(cluster, at_once=False),
            f"the kubelet, {CLAIMS} pods at once": by_the_kubelet(cluster, at_once=True),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--running", action="store_true", help="use the cluster that is up")
    options = parser.parse_args()
    own = nullcontext(Cluster()) if options.running else Cluster.started("bench", "up", GPUS="2xT4")
    with own as started:
        print(json.dumps(measure(started, options.rounds), indent=1))
