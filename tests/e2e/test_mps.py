"""MPS on a node with two RTX 3060s, beside a fractional node, in a cluster of their own."""

import json
import tempfile

import pytest
import yaml

from aliquot.kube.kinds import CONFIG_MAPS
from tests.e2e.cluster import CONFIG_LABEL, REPO, Cluster
from tests.e2e.examples import Example
from tests.e2e.node_programs import DESCRIBE, IS_MPS_CLIENT, describe, described, gpus
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import RESTRICTED, container

NODE, FRACTIONAL = "node-1", "node-2"
FOUR, EIGHT = "nvidia.com/gpu-4gb", "nvidia.com/gpu-8gb"
LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
CONFIGS = yaml.safe_load((REPO / "examples/mps.yaml").read_text())["data"]
VALUES = {"sharing": {"mode": "fractional"}, "config": {"map": CONFIGS}}


@pytest.fixture(scope="module")
def cluster():
    with tempfile.NamedTemporaryFile("w") as values:
        print(json.dumps(VALUES), file=values, flush=True)
        with Cluster.started("mps", "up", "--values", values.name, GPUS="2xRTX3060 1xT4") as cluster:
            assert cluster.our_pods("mps") == []
            cluster.label(NODE, {CONFIG_LABEL: "by-size"})
            yield cluster


def daemons(cluster):
    """Each pod's node, UID and restarts."""
    return [
        (pod["spec"]["nodeName"], pod["metadata"]["uid"], status["restartCount"])
        for pod in cluster.our_pods("mps")
        for status in pod["status"].get("containerStatuses", ())
    ]


def refused_after(pods, name):
    pods.wait(name)
    return int(wait_for(lambda: pods.logs(name).partition("refused after ")[2], f"{name}'s limit").split()[0])


def test_three_pods_on_two_cards_through_an_upgrade(cluster, pods):
    cluster.wait_offering(NODE, 2, FOUR)
    cluster.wait_offering(NODE, 1, EIGHT)
    assert "offers 1 of 2 x nvidia.com/gpu-8gb" in cluster.gpu_node(NODE)["notes"][0]
    pods.create("other-size", DESCRIBE, {"nvidia.com/gpu-2gb": 1})
    example = Example(pods, "mps-pods.yaml")
    example.type(before="delete")
    assert (refused_after(pods, "a"), refused_after(pods, "b")) == (3, 7)
    assert pods.exec("b", "printenv", LIMIT) == "0=8192M\n"
    assert pods.exec("b", "env", "-i", "/opt/aliquot/bin/python3", *IS_MPS_CLIENT[1:]) == "1\n"
    # A second process gets what the first has left, and not a limit of its own.
    second = describe(pods, "b")
    assert (second["gpus"], second["total"]) == ([gpus(cluster, NODE)[1]["uuid"]], 8192)
    assert 512 < second["taken"] < 1024
    wait_for(lambda: any(f"Insufficient {EIGHT}" in said for said in cluster.events("c")), "c to be told why")
    # A size that no MPS node offers is a fractional share.
    assert described(pods.output("other-size"))["total"] == 2048
    assert pods.get("other-size")["spec"]["nodeName"] == FRACTIONAL

    def shown():
        agent = cluster.ready_pod("agent", NODE)["metadata"]["name"]
        top = cluster.kubectl("exec", "-n", cluster.namespace, agent, "--", "aliquot", "top", "--json")
        return [
            ([(each["memory"] >> 30, len(each["pids"])) for each in gpu["tenants"]], gpu["strangers"])
            for gpu in json.loads(top)["gpus"]
        ]

    wait_until_equal(shown, [([(3, 1)], []), ([(7, 1)], [])], "top to show each tenant's own")

    (before,), agent = daemons(cluster), cluster.ready_pod("agent", NODE)["metadata"]["uid"]
    assert before[0] == NODE
    cluster.dev("chart", "--values", "-", "--set=mps.resources.requests.cpu=11m", stdin=json.dumps(VALUES))
    wait_for(lambda: cluster.ready_pod("agent", NODE)["metadata"]["uid"] != agent, "a new agent")
    wait_for(lambda: "updated once" in str(cluster.gpu_node(NODE)["notes"]), "the update to be put off")
    example.type()
    assert refused_after(pods, "c") == 7
    assert (daemons(cluster), pods.get("a")["status"]["phase"]) == ([before], "Running")
    pods.clear()
    wait_for(lambda: daemons(cluster) not in ([], [before]), "the idle daemon's pod to be replaced")


def test_two_gpus_other_users_and_a_pods_own_shm(cluster, pods):
    def configure(text):
        cluster.patch(CONFIG_MAPS, "aliquot-config", {"data": {"by-size": text}}, cluster.namespace)

    configure("sharing: {mps: {failRequestsGreaterThanOne: false, resources: [{replicas: 4}]}}")
    cluster.wait_offering(NODE, 8)
    part, shm = gpus(cluster, NODE)[0]["slices"][0]["memoryMiB"], [{"name": "shm", "mountPath": "/dev/shm"}]
    own = container(limits={"nvidia.com/gpu": 2}, securityContext=RESTRICTED, volumeMounts=shm)
    pods.create(
        "two", node=NODE, containers=[own], volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    )
    kept = [{"name": "shm", "hostPath": {"path": "/tmp"}}]
    pods.create("kept", node=NODE, containers=[container(volumeMounts=shm)], volumes=kept)
    pods.create("root", node=NODE)
    pods.wait("two")
    assert pods.exec("two", "printenv", LIMIT) == f"0={part}M,1={part}M\n"
    assert pods.exec("two", *IS_MPS_CLIENT) == "1\n"
    for place in "01":
        seen = described(pods.exec("two", "env", f"CUDA_VISIBLE_DEVICES={place}", *DESCRIBE))
        assert seen["gpus"] == [gpus(cluster, NODE)[int(place)]["uuid"]]
        assert part - 200 < seen["taken"] < part
    wait_for(lambda: any("volume shm at /dev/shm" in said for said in cluster.events("kept")), "a refusal")

    # The daemon outlasts the config that asked for it, for as long as it has clients.
    pods.wait("root")
    configure("version: v1")
    wait_for(lambda: cluster.labels(NODE)["nvidia.com/mps.capable"] == "false", "the config to change")
    assert pods.exec("root", *IS_MPS_CLIENT) == "1\n"
    pods.clear()
    cluster.wait_offering(NODE, 2)
    wait_for(lambda: not cluster.our_pods("mps"), "the daemon's pod to go")


def test_a_config_map_of_ones_own(cluster, pods):
    """Last, since it takes the chart's configs away."""
    Example(pods, "mps.yaml").type()
    cluster.wait_offering(NODE, 2, FOUR)
