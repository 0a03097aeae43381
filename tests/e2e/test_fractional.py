"""Fractional pods from `kubectl apply` to the limiter, with real kubelets."""

import json
import re
from collections import Counter

import pytest

from aliquot.api.pod_grants import read_grant
from aliquot.api.pods import read_pod
from aliquot.core.quantities import MIB
from tests.e2e.examples import Example
from tests.e2e.node_programs import describe, gpus
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import container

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
            booked.update({uuid: amount.memory // MIB for uuid, amount in grant.amounts(pod).items()})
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
    assert re.findall(r"(\d+) MiB", Example(pods, "fractional.yaml").type()) == ["3000", "8192"]

    pods.create("holder", REPORT, share(10000, gpu=2, gpucores=30), node="node-1")
    uuid = granted(pods.wait("holder"))[0][0]
    pods.create("late", REPORT, share(8000), node="node-1")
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
    metrics = cluster.scrape("controller")
    assert re.search(
        rf'^hami_gpu_memory_allocated_bytes{{.*"{uuid}".*}} {10000 << 20}$', metrics, re.MULTILINE
    )
