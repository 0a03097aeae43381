"""Claims from `kubectl apply` to the limiter, with the stock scheduler and real kubelets."""

import json
import re
import time

import pytest

from aliquot.agent.dra.checkpoint import PATH as CHECKPOINT
from aliquot.kube.client import Client
from aliquot.kube.kinds import EVENTS, RESOURCE_SLICES
from aliquot.kubelet.dra_plugin import FOLDER_NAME, SOCKET_NAME
from aliquot.maintenance import draining
from tests.claims import claim, claiming, request
from tests.e2e.dra import CLAIM_TEMPLATES, add_claim, by_claims, create_with_claim, listed, user_of
from tests.e2e.examples import Example
from tests.e2e.node_programs import DESCRIBE, describe, described, gpus, holding
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import GATE

NODE = "node-1"
LIST = ("sh", "-c", "nvidia-smi -L && exec sleep infinity")
CONTEXT_AND_BLOCK_MIB = 400


def seen_by(pods, name, container_name="main"):
    return wait_for(lambda: re.findall(r"GPU-[0-9a-f-]+", pods.logs(name, container_name)), f"{name} to list")


def aliquot(cluster, *arguments):
    return cluster.dev("connect", "aliquot", *arguments)


def claims_files(cluster):
    """What the node keeps for claims."""
    found = cluster.on(NODE, "find", "/run/cdi", "/run/aliquot", "-name", "*claim-*", check=False).stdout
    return [*found.split(), *json.loads(cluster.on(NODE, "cat", CHECKPOINT))["claims"]]


def test_a_card_changes_route_once_it_is_free_and_is_never_out_by_both(cluster, pods):
    def problems():
        return {gpu["uuid"]: gpu.get("problem", "") for gpu in gpus(cluster, NODE)}

    pods.create("classic", LIST, node=NODE)
    (held,) = seen_by(pods, "classic")
    (free,) = problems().keys() - {held}
    with by_claims(cluster, NODE):
        assert list(listed(cluster, NODE)) == [free]
        wait_for(lambda: f"{pods.namespace}/classic" in problems()[held], "status to name the pod")
        cluster.wait_offering(NODE, 0)
        pod = create_with_claim(pods, "claimed", LIST, NODE, memory="1Gi")
        assert (pod["spec"]["schedulerName"], pod["metadata"].get("annotations")) == (
            "default-scheduler",
            None,
        )
        assert seen_by(pods, "claimed") == [free]
        pods.delete("classic")
        wait_until_equal(lambda: listed(cluster, NODE).keys(), {held, free}, "both cards to be listed")

        cluster.label(NODE, {"aliquot.dev/dra": None})
        cluster.wait_offering(NODE, 1)
        assert not listed(cluster, NODE)
        wait_for(lambda: f"{pods.namespace}/claimed" in problems()[free], "status to name the pod")
        assert describe(pods, "claimed")["total"] == 1024
        pods.clear()


def test_a_card_that_another_dra_driver_lists_is_left_to_it(cluster):
    theirs = gpus(cluster, NODE)[0]["uuid"]
    spec = {
        "driver": "gpu.example.com",
        "nodeName": NODE,
        "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "card", "attributes": {"uuid": {"string": theirs}}}],
    }
    cluster.create(RESOURCE_SLICES, {"metadata": {"name": "theirs"}, "spec": spec})
    try:
        cluster.wait_offering(NODE, 1)
        wait_for(lambda: "gpu.example.com" in gpus(cluster, NODE)[0].get("problem", ""), "status to say why")
    finally:
        cluster.delete(RESOURCE_SLICES, "theirs")
    cluster.wait_offering(NODE, 2)


@pytest.fixture(scope="class")
def route(cluster):
    with by_claims(cluster, NODE, "node-2"):
        yield


@pytest.mark.usefixtures("route")
class TestOnTheRoute:
    def test_whole_gpus_by_template_and_shared_by_containers_and_by_pods(self, cluster, pods):
        spec = claim("", request())["spec"]
        cluster.create(CLAIM_TEMPLATES, claim("one", namespace=pods.namespace) | {"spec": {"spec": spec}})
        own = [{"name": "gpu", "resourceClaimTemplateName": "one"}]
        chosen = (
            "@.productName == 'NVIDIA A100-SXM4-40GB' && @.architecture == 'Ampere' && "
            "@.brand == 'Nvidia' && @.cudaComputeCapability == semver('8.0.0') && "
            "@.driverVersion.isGreaterThan(semver('500.0.0')) && "
            "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('30Gi'))"
        )
        add_claim(pods, "common", request(where=chosen))
        for name in ("c", "d"):
            pods.create(name, **claiming(user_of("common", command=LIST)))
        pods.wait("c")
        for name, containers in {"a": ["main"], "b": ["main"], "pair": ["main", "other"]}.items():
            users = [user_of("gpu", name=each, command=LIST) for each in containers]
            pods.create(name, containers=users, resourceClaims=own)

        seen = {name: seen_by(pods, name) for name in ("a", "b", "pair", "c")}
        assert sorted(uuid for (uuid,) in seen.values()) == sorted(
            {**listed(cluster, NODE), **listed(cluster, "node-2")}
        )
        assert (seen_by(pods, "pair", "other"), seen_by(pods, "d")) == (seen["pair"], seen["c"])
        assert seen["c"][0] in listed(cluster, "node-2")
        assert "libaliquot" not in pods.exec("a", "cat", "/proc/self/maps")

    def test_three_claims_share_a_card_each_to_its_limit_while_a_fourth_waits(self, cluster, pods):
        uuid = gpus(cluster, NODE)[1]["uuid"]
        on_it, sizes = f"@.uuid == '{uuid}'", {"a": 3000, "b": 4000, "c": 5000}
        for name, mib in sizes.items():
            create_with_claim(pods, name, where=on_it, memory=f"{mib}Mi", compute=20)
        for name, mib in sizes.items():
            pods.wait(name)
            got = describe(pods, name)
            assert (got["gpus"], got["total"]) == ([uuid], mib)
            assert mib - CONTEXT_AND_BLOCK_MIB <= got["taken"] < mib
        create_with_claim(pods, "fourth", DESCRIBE, where=on_it, memory="4000Mi")
        wait_for(
            lambda: any("cannot allocate all claims" in e for e in cluster.events("fourth")), "a refusal"
        )

        # Another pod of the first claim leaves its own container that much less.
        pods.create("a2", **claiming(user_of("a", command=holding(1500))))
        wait_for(lambda: "held" in pods.logs("a2"), "the second pod to take memory")
        assert 1500 - 2 * CONTEXT_AND_BLOCK_MIB <= describe(pods, "a")["taken"] < 1500

        def with_the_room_left():
            status = json.loads(aliquot(cluster, "status", "--json"))
            card = status["nodes"][0]["gpus"][1]
            assert card["room"] == {"memory_mib": card["memory_mib"] - 12000, "cores": 40}
            return status, card

        status, card = wait_for(with_the_room_left, "status to show the room")
        assert [(each["claim"], each["memory_mib"]) for each in card["tenants"]] == [
            (f"{pods.namespace}/{name}", mib) for name, mib in sizes.items()
        ]
        assert status["waiting"] == [f"{pods.namespace}/fourth"]

        agent = cluster.ready_pod("agent", NODE)["metadata"]["name"]

        def metric(name):
            text = cluster.scrape("agent", NODE)
            found = re.findall(rf'(?m)^aliquot_tenant_{name}{{.*,name="[^/]*/(\w+)".*}} (\S+)$', text)
            return sorted((claim_name, float(value)) for claim_name, value in found)

        granted = [(name, mib << 20) for name, mib in sizes.items()]
        wait_until_equal(lambda: metric("memory_granted_bytes"), granted, "one series for each claim")
        assert metric("compute_granted_ratio") == [(name, 0.2) for name in sizes]
        wait_for(lambda: dict(metric("memory_used_bytes"))["a"] > 1500 << 20, "the claim's use to show")
        top = cluster.kubectl("exec", "-n", cluster.namespace, agent, "--", "aliquot", "top", "--json")
        assert f'"{pods.namespace}/b"' in top

        assert "nodeName" not in pods.get("fourth")["spec"]
        pods.delete("c")
        assert described(pods.output("fourth"))["total"] == 4000

    def test_the_kubelet_is_woken_for_a_pod_that_came_while_the_agent_was_away(self, cluster, pods):
        def failures():
            events = cluster.list(EVENTS, pods.namespace, fields="reason=FailedPrepareDynamicResources")
            return sum(event["count"] for event in events)

        with cluster.agent_asleep(NODE):
            cluster.on(NODE, "rm", f"/var/lib/kubelet/{FOLDER_NAME}/{SOCKET_NAME}")
            time.sleep(2)  # the kubelet looks at its plugins every second
            create_with_claim(pods, "early", DESCRIBE, NODE, memory="2Gi")
            wait_for(failures, "the kubelet's first try")
            wait_for(lambda: failures() > 1, "another before its own, which takes a minute", timeout=55)
        assert described(pods.output("early"))["total"] == 2048

    def test_nothing_leaks_when_agent_and_kubelet_die_between_prepare_and_start(self, cluster, pods):
        # The kubelet has a pod's claims prepared before its first init container runs.
        for name in ("starts", "never"):
            create_with_claim(pods, name, DESCRIBE, NODE, {"initContainers": [GATE]}, memory="2Gi")
        for name in ("starts", "never"):
            wait_for(
                lambda name=name: not pods.exec(name, "true", container="gate"), f"{name} to be prepared"
            )
        prepared = cluster.on(NODE, "cat", CHECKPOINT)
        assert {"starts", "never"} == {each["name"] for each in json.loads(prepared)["claims"]}
        (before,) = cluster.list(RESOURCE_SLICES, fields=f"spec.nodeName={NODE}")

        cluster.kill("agent", NODE)
        cluster.kill("kubelet", NODE)

        def slice_is_back():
            """A kubelet that starts deletes its node's slices."""
            now = cluster.list(RESOURCE_SLICES, fields=f"spec.nodeName={NODE}")
            return now and now[0]["metadata"]["uid"] != before["metadata"]["uid"]

        wait_for(slice_is_back, "the slice to be put back")
        pods.open_gate("starts")
        pods.delete("never")
        assert described(pods.output("starts"))["total"] == 2048
        wait_until_equal(lambda: claims_files(cluster), [], "the node to forget both claims")

    async def test_the_example_runs_and_a_drain_knows_its_pods(self, cluster, pods):
        # More shares than the node has cards, which Kubernetes 1.34 survives only with the placeholders.
        create_with_claim(pods, "three", LIST, NODE, memory="1Gi", count=3)
        pods.create("plain", limits=None, node=NODE)
        assert re.findall(r"(\d+) MiB", Example(pods, "dra.yaml").type()) == ["3000", "8192"]
        pods.wait("plain")
        pods.wait("three")
        assert describe(pods, "three")["total"] == 3072
        with cluster.network():
            async with Client("test", str(cluster.kubeconfig)) as client:
                residents = await draining.pods_on(client, NODE)
        assert [each.name for each in residents if each.uses_gpus] == ["three"]
