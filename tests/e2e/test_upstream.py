"""NVIDIA's sample manifests as they stand, but for the image. Collected only where they are supplied."""

import re

import pytest

from aliquot.kube.kinds import CLUSTER_POLICIES
from tests.e2e import upstream
from tests.e2e.cluster import POLICY, Cluster
from tests.e2e.dra import by_claims
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import IMAGE, VECTOR_ADD


@pytest.fixture(scope="module")
def cluster():
    with Cluster.started("upstream", "up", GPUS="2xT4") as started:
        yield started


@pytest.mark.parametrize(
    ("name", "containers", "cards"),
    [
        ("gpu-test1", [("pod1", "ctr"), ("pod2", "ctr")], 2),
        ("gpu-test2", [("pod", "ctr0"), ("pod", "ctr1")], 1),
        ("gpu-test3", [("pod1", "ctr"), ("pod2", "ctr")], 1),
    ],
)
def test_a_quickstart_of_the_dra_driver_runs(cluster, name, containers, cards):
    def card_of(pod, container):
        logs = ("logs", "--namespace", name, pod, container)
        (card,) = wait_for(lambda: re.findall(r"GPU-[0-9a-f-]+", cluster.kubectl(*logs)), f"{pod} to list")
        return card

    manifest = re.sub(r"image: \S+", f"image: {IMAGE}", upstream.text_of(f"{name}.yaml"))
    with by_claims(cluster, "node-1"):
        cluster.kubectl("apply", "--filename=-", stdin=manifest)
        try:
            cluster.kubectl(
                "wait", "--namespace", name, "--for=condition=Ready", "pods", "--all", "--timeout=2m"
            )
            assert len({card_of(*each) for each in containers}) == cards
        finally:
            cluster.kubectl("delete", "--filename=-", stdin=manifest)


def test_the_gpu_operators_sample_policy_applies(cluster, pods):
    def status():
        return cluster.get(CLUSTER_POLICIES, POLICY).get("status", {})

    cluster.kubectl("delete", "clusterpolicy", POLICY)
    cluster.kubectl("apply", "--filename=-", stdin=upstream.text_of("v1_clusterpolicy.yaml"))
    wait_until_equal(lambda: status().get("state"), "ready", "their policy")
    assert "vfioManager.enabled" in status()["ignoredFields"]
    cluster.wait_offering("node-1", 2)
    pods.create("add", VECTOR_ADD)
    assert "Test PASSED" in pods.output("add")
