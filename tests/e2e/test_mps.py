"""MPS on a node with two RTX 3060s, beside a fractional node, in a cluster of their own."""

import json
import tempfile

import pytest
import yaml

from aliquot.api.overlap import OVERLAP_ANNOTATION
from aliquot.api.pod_grants import GRANT_ANNOTATION
from aliquot.kube.kinds import CONFIG_MAPS, NAMESPACES
from tests.e2e.cluster import CONFIG_LABEL, REPO, Cluster
from tests.e2e.dra import by_claims, create_with_claim
from tests.e2e.examples import Example, type_commands
from tests.e2e.node_programs import DESCRIBE, IS_MPS_CLIENT, describe, described, gpus
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import RESTRICTED, container

NODE, FRACTIONAL = "node-1", "node-2"
FOUR, EIGHT = "nvidia.com/gpu-4gb", "nvidia.com/gpu-8gb"
LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
CONFIGS = yaml.safe_load((REPO / "examples/mps.yaml").read_text())["data"]
VALUES = {
    "sharing": {"mode": "fractional"},
    "config": {"map": CONFIGS | {"one-group": "dra: {setAside: 128Mi}"}},
}
WORKING = (
    "python3",
    "-uc",
    """
import sys
from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX
cuda = CUDA()
cuda.open_context()
spin = cuda.function(cuda.load_module(PTX), "spin")
while True:
    cuda.launch(spin, int(float(sys.argv[1] if sys.argv[1:] else 0.1) * 1e9))
    print("working")
    cuda.synchronize()
""",
)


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
    wait_for(lambda: "offers 1 of 2 x nvidia.com/gpu-8gb" in cluster.gpu_node(NODE)["notes"][0], "the note")
    wait_for(lambda: EIGHT in pods.admitted({EIGHT: 1}), "the webhook to know the sizes")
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
    wait_for(lambda: gpus(cluster, NODE)[0]["slices"][0]["resource"] == "nvidia.com/gpu", "the new slices")
    part, shm = gpus(cluster, NODE)[0]["slices"][0]["memoryMiB"], [{"name": "shm", "mountPath": "/dev/shm"}]
    own = container(limits={"nvidia.com/gpu": 2}, securityContext=RESTRICTED, volumeMounts=shm)
    pods.create(
        "two", node=NODE, containers=[own], volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    )
    pods.wait("two")  # first, since a later server on a card is paid for from its pod's slice
    kept = [{"name": "shm", "hostPath": {"path": "/tmp"}}]
    pods.create("kept", node=NODE, containers=[container(volumeMounts=shm)], volumes=kept)
    pods.create("root", node=NODE)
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


def test_the_example_of_a_group(pods):
    assert Example(pods, "overlap.yaml").type().count("under MPS") == 2


def test_a_namespaces_group_outlasts_its_agent_and_the_deletion_of_a_busy_member(cluster, pods):
    cluster.patch(NAMESPACES, pods.namespace, {"metadata": {"annotations": {OVERLAP_ANNOTATION: "models"}}})
    share = {"nvidia.com/gpumem": 2000, "nvidia.com/gpucores": 25}
    pods.create("outside", limits=share, annotations={OVERLAP_ANNOTATION: ""})
    pods.create("stays", WORKING, share, annotations={OVERLAP_ANNOTATION: "models"})
    pods.wait("stays")
    # As its container's first process it ignores SIGTERM, so the kubelet kills it in the middle of a kernel.
    pods.create("goes", (*WORKING, "0.3"), share, terminationGracePeriodSeconds=4)
    for name in ("stays", "goes"):
        pods.wait(name)
        wait_for(lambda name=name: "working" in pods.logs(name), f"{name} to work")
    pods.wait("outside")
    pods.exec("stays", "touch", "/dev/shm/ours")
    assert [pods.exec(name, *IS_MPS_CLIENT) for name in ("goes", "outside")] == ["1\n", "0\n"]
    assert ["ours" in pods.exec(name, "ls", "/dev/shm") for name in ("goes", "outside")] == [True, False]
    type_commands(cluster, "kubectl aliquot resize pod/stays --compute 30", pods.namespace)
    assert json.loads(pods.get("stays")["metadata"]["annotations"][GRANT_ANNOTATION])["overlap"] == "models"

    agent = cluster.ready_pod("agent", FRACTIONAL)["metadata"]
    cluster.kubectl("delete", "pod", "-n", cluster.namespace, agent["name"])
    wait_for(lambda: cluster.ready_pod("agent", FRACTIONAL)["metadata"]["uid"] != agent["uid"], "a new agent")
    cluster.kubectl("delete", "pod", "-n", pods.namespace, "goes")
    steps = pods.logs("stays").count("working")
    wait_for(lambda: pods.logs("stays").count("working") > steps + 2, "the other member to go on")
    assert pods.get("stays")["status"]["phase"] == "Running"


def test_claims_join_their_namespaces_group_within_the_room_set_aside(cluster, pods):
    cluster.patch(NAMESPACES, pods.namespace, {"metadata": {"annotations": {OVERLAP_ANNOTATION: "models"}}})
    with by_claims(cluster, FRACTIONAL):
        cluster.label(FRACTIONAL, {CONFIG_LABEL: "one-group"})
        wait_for(
            lambda: cluster.gpu_node(FRACTIONAL).get("config", {}).get("key") == "one-group", "the config"
        )
        for name in "ab":
            create_with_claim(pods, name, WORKING, memory="2Gi", compute=25)
        for name in "ab":
            pods.wait(name)
            wait_for(lambda name=name: "working" in pods.logs(name), f"{name} to work")
        assert [pods.exec(name, *IS_MPS_CLIENT) for name in "ab"] == ["1\n", "1\n"]
        create_with_claim(pods, "c", spec={"annotations": {OVERLAP_ANNOTATION: "other"}}, memory="2Gi")
        wait_for(lambda: any("raise dra.setAside" in said for said in cluster.events("c")), "a refusal")
        assert "dra.setAside" in cluster.kubectl("aliquot", "why", "c", "-n", pods.namespace)
        assert {gpu.get("setAsideMiB") for gpu in cluster.gpu_node(FRACTIONAL)["gpus"]} == {128}
        pods.clear()
        cluster.label(FRACTIONAL, {CONFIG_LABEL: None})


def test_a_config_map_of_ones_own(cluster, pods):
    """Last, since it takes the chart's configs away."""
    Example(pods, "mps.yaml").type()
    cluster.wait_offering(NODE, 2, FOUR)
