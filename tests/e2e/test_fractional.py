"""Fractional pods from `kubectl apply` to the limiter, with real kubelets."""

import json
import os
import random
import re
import time
from collections import Counter
from contextlib import suppress

import pytest
import yaml

from aliquot.core.pod_grants import read_grant
from aliquot.core.pods import read_pod
from aliquot.kube.kinds import PODS
from tests.e2e.cluster import REPO, Refused
from tests.e2e.node_programs import describe, gpus
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import IMAGE, container

FRACTIONAL = "sharing: {fractional: {resources: [{name: nvidia.com/gpu, replicas: 20}]}}"
NODES = ("node-1", "node-2")
REPORT = (
    "sh",
    "-c",
    "nvidia-smi --query-gpu=uuid,memory.total --format=csv,noheader,nounits && exec sleep infinity",
)


@pytest.fixture(scope="module")
def cards(cluster):
    """Makes both nodes fractional, and gives the MiB of each card by UUID."""
    with cluster.configured(dict.fromkeys(NODES, FRACTIONAL)):
        for node in NODES:
            cluster.wait_offering(node, 40)
        yield {gpu["uuid"]: gpu["memoryMiB"] for node in NODES for gpu in gpus(cluster, node)}


def share(mib, **more):
    return {"nvidia.com/gpumem": mib, **{f"nvidia.com/{name}": amount for name, amount in more.items()}}


def granted(pod, name="main"):
    grant = read_grant(read_pod(pod))
    return [(gpu.uuid, gpu.memory_mib) for gpu in grant.containers[name]] if grant else []


def reported(pods, name, container_name="main"):
    """What nvidia-smi showed in the container."""
    output = wait_for(lambda: pods.logs(name, container_name), f"{name} to report")
    return [(uuid, int(mib)) for uuid, mib in re.findall(r"^(GPU-\S+), (\d+)$", output, re.MULTILINE)]


def assert_not_overbooked(listed, cards):
    booked = Counter()
    for pod in map(read_pod, listed):
        if (grant := read_grant(pod)) and not pod.finished:
            booked.update({uuid: holding.memory_mib for uuid, holding in grant.holdings(pod).items()})
    if any(booked[uuid] > cards[uuid] for uuid in booked):
        pytest.fail(f"overbooked: {booked} on {cards}")


def test_thirty_pods_at_once_each_see_their_own_limit(pods, cards):
    sizes = {f"p{index}": 1000 + 101 * index for index in range(30)}
    for name, mib in sizes.items():
        pods.create(name, REPORT, share(mib))
    for name, mib in sizes.items():
        ((uuid, granted_mib),) = granted(pods.wait(name))
        assert granted_mib == mib
        assert reported(pods, name) == [(uuid, mib)]
    assert_not_overbooked(pods.all(), cards)
    assert 0 < describe(pods, "p5")["taken"] < sizes["p5"]


def test_init_containers_and_sidecars_get_their_own_grants(pods, cards):
    init = [
        container("proxy", limits=None, restartPolicy="Always"),
        container("warm-up", ["sh", "-c", REPORT[2].partition(" &&")[0]], share(9000)),
        container("helper", REPORT, share(4000), restartPolicy="Always"),
    ]
    pods.create("mixed", REPORT, share(5000, gpu=2), node="node-1", initContainers=init)
    pod = pods.wait("mixed")
    for name, sizes in (("warm-up", [9000]), ("helper", [4000]), ("main", [5000, 5000])):
        assert [mib for _, mib in granted(pod, name)] == sizes
        assert sorted(reported(pods, "mixed", name)) == sorted(granted(pod, name))


def aliquot(cluster, *arguments):
    """As a kubectl plugin."""
    return cluster.kubectl("aliquot", *arguments)


def test_the_example_runs_and_status_why_and_metrics_tell_the_truth(cluster, pods, cards):
    for manifest in yaml.safe_load_all((REPO / "examples/fractional.yaml").read_text()):
        manifest["metadata"]["namespace"] = pods.namespace
        manifest["spec"]["containers"][0] |= {"image": IMAGE, "imagePullPolicy": "Never"}
        cluster.create(PODS, manifest)
    assert "3000 MiB" in pods.output("small")
    assert "8192 MiB" in pods.output("large")

    pods.create("holder", REPORT, share(10000, gpu=2, gpucores=30), node="node-1")
    pods.create("late", REPORT, share(8000), node="node-1")
    uuid = granted(pods.wait("holder"))[0][0]
    left = cards[uuid] - 10000

    def free_on_node_1():
        return json.loads(aliquot(cluster, "status", "--json"))["nodes"][0]["largest_share"]

    wait_until_equal(free_on_node_1, {"memory_mib": left, "cores": 70}, "the room that is left")
    assert f"{pods.namespace}/holder" in aliquot(cluster, "status")
    verdicts = json.loads(aliquot(cluster, "why", "late", "-n", pods.namespace, "--json"))["nodes"]
    assert [(each["reasons"], each["would_fit"]) for each in verdicts] == [
        (["the node has no GPU with enough free memory"], f"up to {left} MiB and 70 cores"),
        (["the node lacks the label kubernetes.io/hostname=node-1"], ""),
    ]
    controller = cluster.ready_pod("controller")["metadata"]["name"]
    metrics = cluster.call("GET", f"{PODS.path(namespace=cluster.namespace)}/{controller}:8080/proxy/metrics")
    assert re.search(
        rf'^hami_gpu_memory_allocated_bytes{{.*"{uuid}".*}} {10000 << 20}$', metrics, re.MULTILINE
    )


def test_nothing_is_overbooked_misgranted_or_leaked_when_daemons_are_killed(cluster, pods, cards):
    """Set ALIQUOT_CHAOS_SEED and ALIQUOT_CHAOS_STEPS for other and longer runs."""
    chance = random.Random(int(os.environ.get("ALIQUOT_CHAOS_SEED", "1")))
    steps = int(os.environ.get("ALIQUOT_CHAOS_STEPS", "24"))
    daemons = ["controller", "agent", "kubelet"] * max(steps // 24, 1)
    kills = dict(zip(chance.sample(range(3, steps - 4), len(daemons)), daemons, strict=True))
    living, checked = [], set()

    def check():
        listed = pods.all()
        assert_not_overbooked(listed, cards)
        for pod in listed:
            name = pod["metadata"]["name"]
            if pod["status"]["phase"] == "Running" and name not in checked:
                with suppress(Refused):  # the kubelet, which serves logs, may be down
                    if seen := re.findall(r"^(GPU-\S+), (\d+)$", pods.logs(name), re.MULTILINE):
                        if [(uuid, int(mib)) for uuid, mib in seen] != granted(pod):
                            pytest.fail(f"{name} was granted {granted(pod)} and saw {seen}")
                        checked.add(name)
        return listed

    def create(name, mib):
        """It is refused, by design, while the webhook is away."""
        # A container whose start the kubelet's death cuts short needs its restart policy.
        options = {"node": "node-1", "restartPolicy": "Always"}
        wait_for(lambda: pods.create(name, REPORT, share(mib), **options), "the webhook")

    # All on the node with two T4s, which these pods overfill, so that many wait for another's room.
    for step in range(steps):
        create(f"p{step}", chance.randrange(2000, 7000))
        living.append(f"p{step}")
        if len(living) > 7:
            leaving = living.pop(chance.randrange(4))
            cluster.delete(PODS, leaving, pods.namespace, gracePeriodSeconds=1)
        time.sleep(chance.random() / 2)
        if step in kills:
            with suppress(AssertionError):  # it is still down from the last time
                cluster.kill(kills[step], "node-1")
        check()

    def drained():
        """Every pod that is left gets its turn. The kubelet fails those that came while no agent was up."""
        listed = check()
        for pod in listed:
            name, status = pod["metadata"]["name"], pod["status"]
            if status.get("reason") in ("OutOfnvidia.com/gpumem", "OutOfnvidia.com/gpucores"):
                pytest.fail(f"the kubelet found no room for {name}: {status['message']}")
            if name in checked or status["phase"] == "Failed":
                cluster.delete(PODS, name, pods.namespace, gracePeriodSeconds=1)
        return not listed

    wait_for(drained, "every pod to run and go", timeout=200)
    print(f"{len(checked)} pods ran; kills by step: {kills}")
    assert checked
    cluster.ready_pod("agent", "node-1")
    cluster.ready_pod("controller")

    def took_both_cards():
        pods.clear()
        pods.create("last", REPORT, {"nvidia.com/gpu": 2}, node="node-1")
        return pods.wait("last")

    pod = wait_for(took_both_cards, "both cards to be free", timeout=200)
    assert sorted(granted(pod)) == sorted((gpu["uuid"], gpu["memoryMiB"]) for gpu in gpus(cluster, "node-1"))
    wait_until_equal(
        lambda: set(re.findall(r"[0-9a-f-]{36}_main", cluster.on("node-1", "find", "/run/aliquot/pods"))),
        {f"{pod['metadata']['uid']}_main"},
        "the node to forget the pods that are gone",
    )
