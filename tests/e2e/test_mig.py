"""MIG from a node's label to a pod's device, with the real kubelet and the simulated driver."""

import json
import re

import pytest

from aliquot.api.claims import MIG_CLASS
from tests.e2e.cluster import Cluster
from tests.e2e.dra import by_claims, create_with_claim, listed
from tests.e2e.examples import Example
from tests.e2e.mig import lay_out, set_policy, settle
from tests.e2e.node_programs import DESCRIBE, described, event, fault, gpus
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import VECTOR_ADD

NODE = "node-1"
SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
SLICED = json.dumps({"sharing": {"timeSlicing": {"resources": [{"name": SMALL, "replicas": 4}]}}})


@pytest.fixture(scope="module")
def cluster():
    """Every step waits for the kubelet's next report, so this one reports often."""
    with Cluster.started("mig", "up", GPUS="2xA100", NODE_STATUS_PERIOD="300ms") as started:
        yield started


def test_from_disabled_to_mixed_to_another_layout_under_a_running_pod(cluster, pods):
    example, stays = Example(pods, "mig.yaml", {"node-2": NODE}), "on-a-mig-device"
    example.type(before="some-of-each")
    lay_out(cluster, NODE, "all-1g.6gb", "failed", "has no layout 'all-1g.6gb'")
    assert not any(gpu.get("migEnabled") for gpu in gpus(cluster, NODE))

    example.type(before="small-only")
    settle(cluster, NODE, "some-of-each")
    pods.create("in-the-way", limits={LARGE: 1}, node=NODE)
    assert wait_for(lambda: pods.logs(stays), "the pod to compute") == "holding 1024 of 4864 MiB\n"
    seen = pods.exec(stays, "sh", "-c", "nvidia-smi -L; ls /dev/nvidia-caps")
    [device] = re.findall(r"MIG-[0-9a-f-]+", seen)
    assert (seen.count("GPU-"), seen.count("nvidia-cap")) == (1, 2)
    labels = cluster.labels(NODE)
    assert [labels[name] for name in (f"{LARGE}.count", f"{LARGE}.memory")] == ["1", "20096"]
    cluster.wait_offering(NODE, 1, LARGE)
    cluster.wait_offering(NODE, 1)

    pods.wait("in-the-way")
    example.type()
    settle(cluster, NODE, "small-only", "failed", f"in use by {pods.namespace}/in-the-way.")
    event(cluster, NODE, "MIGLayoutFailed", "in-the-way")
    pods.delete("in-the-way")
    settle(cluster, NODE, "small-only")
    with cluster.configured({NODE: SLICED}):
        # The device that a pod has whole stays one, and the other six have four replicas each.
        cluster.wait_offering(NODE, 25, SMALL)
        assert cluster.allocatable(NODE, LARGE) == 0
        assert pods.get(stays)["status"]["containerStatuses"][0]["restartCount"] == 0
        computing = "nvidia-smi -L; nvidia-smi --query-compute-apps=used_memory --format=csv,noheader"
        assert re.search(rf"{device}\)\n1[0-9]{{3}} MiB", pods.exec(stays, "sh", "-c", computing))

        other = next(gpu for gpu in gpus(cluster, NODE) if "migIndex" in gpu and gpu["uuid"] != device)
        fault(cluster, NODE, f"xid:0:{other['migIndex']}:94")
        cluster.wait_offering(NODE, 21, SMALL)
        sick = wait_for(lambda: [gpu for gpu in gpus(cluster, NODE) if not gpu["healthy"]], "the report")
        assert [gpu["uuid"] for gpu in sick] == [other["uuid"]]

    pods.clear()
    lay_out(cluster, NODE, "all-3g.20gb")
    set_policy(cluster, None)
    cluster.wait_offering(NODE, 4)
    product = "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"
    wait_until_equal(lambda: cluster.labels(NODE)["nvidia.com/gpu.product"], product, "the label to follow")
    assert re.search(r"MIG 3g.20gb[\s\S]*Test PASSED", pods.run("single", VECTOR_ADD, node=NODE))

    with by_claims(cluster, NODE):
        wait_for(lambda: len(listed(cluster, NODE)) == 4, "the MIG devices to be listed")
        wanted = "@.profile == '3g.20gb'"
        create_with_claim(pods, "claimed", DESCRIBE, kind=MIG_CLASS, where=wanted)
        seen = described(pods.output("claimed"))
        assert (len(seen["gpus"]), seen["total"], seen["limiter"]) == (1, 20096, False)
