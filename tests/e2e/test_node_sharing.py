"""Time-slicing and its config, with the real kubelet."""

import json
import shlex
from contextlib import nullcontext

import pytest

from aliquot.kube.kinds import CONFIG_MAPS, PODS
from tests.claims import claiming
from tests.e2e.dra import by_claims, create_with_claim, user_of
from tests.e2e.node_programs import DESCRIBE, describe, described, event, gpus, holding, running_on
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import container

NODE = "node-1"
SHARED = "nvidia.com/gpu.shared"
FRACTIONAL = "sharing: {fractional: {}}"
LINGERING = ("sh", "-c", f"{shlex.join(holding(12000))} & wait")
"""As PID 1 the shell ignores SIGTERM, so it lasts until it is killed."""


def sliced(entry, **block):
    return json.dumps({"sharing": {"timeSlicing": {**block, "resources": [{"name": "gpu", **entry}]}}})


def edit(cluster, config_map, text):
    cluster.patch(CONFIG_MAPS, config_map, {"data": {NODE: text}}, cluster.namespace)


def test_edits_apply_live_and_a_bad_one_keeps_the_last_good_config(cluster, pods):
    with cluster.configured({NODE: sliced({"replicas": 8})}) as config_map:
        cluster.wait_offering(NODE, 16)
        pods.create("two", limits={"nvidia.com/gpu": 2}, node=NODE)
        pods.wait("two")
        assert len(describe(pods, "two")["gpus"]) == 2

        edit(cluster, config_map, sliced({"replicas": 4}, failRequestsGreaterThanOne=True))
        cluster.wait_offering(NODE, 8)
        wait_for(lambda: cluster.labels(NODE)["nvidia.com/gpu.replicas"] == "4", "the label to follow")
        pods.create("refused", limits={"nvidia.com/gpu": 2}, node=NODE)
        assert "failRequestsGreaterThanOne" in pods.wait("refused", "Failed")["status"]["message"]

        edit(cluster, config_map, "version: v1\nsharing:\n  timeslicing: {}\n")
        event(cluster, NODE, "InvalidGPUConfig", f"[{NODE}]:3: sharing.timeslicing")
        cluster.restart("agent", NODE)
        wait_for(lambda: cluster.gpu_node(NODE)["ready"], "the node to be ready")
        assert "did you mean 'timeSlicing'" in cluster.gpu_node(NODE)["config"]["error"]
        assert [gpu["replicas"] for gpu in gpus(cluster, NODE)] == [4, 4]
        assert not describe(pods, "two")["limiter"]
        pods.clear()


def test_each_pod_on_a_time_sliced_card_has_its_own_series(cluster, pods):
    def used_mib():
        used = cluster.metric("aliquot_tenant_memory_used_bytes", "pod", "agent", NODE)
        return {pod: int(size) >> 20 for pod, size in used.items()}

    with cluster.configured({NODE: sliced({"replicas": 2, "devices": [0]}, renameByDefault=True)}):
        cluster.wait_offering(NODE, 2, SHARED)
        for name, mib in (("small", 100), ("large", 900)):
            pods.create(name, holding(mib), {SHARED: 1}, node=NODE)
        wait_for(lambda: (used := used_mib()).get("large", 0) - 800 == used.get("small") > 100, "both series")
        assert f"1 x {SHARED}  {pods.namespace}/small" in cluster.dev("connect", "aliquot", "status")
        pods.clear()


def test_enforced_replicas_hold_beside_a_whole_gpu_and_a_later_config_cannot_overbook(cluster, pods):
    def enforced(replicas):
        return sliced({"replicas": replicas, "devices": [0], "enforce": True}, renameByDefault=True)

    with cluster.configured({NODE: enforced(4)}) as config_map:
        cluster.wait_offering(NODE, 4, SHARED)
        cluster.wait_offering(NODE, 1)
        shared, whole = gpus(cluster, NODE)
        part = shared["memoryMiB"] // 4
        first = container("first", DESCRIBE, {SHARED: 1})
        pods.create("one", limits={SHARED: 1}, node=NODE, initContainers=[first])
        pods.create("two", limits={SHARED: 2}, node=NODE)
        pods.create("whole", DESCRIBE, node=NODE)
        pods.wait("one")
        pods.wait("two")
        assert described(pods.logs("one", "first"))["total"] == part
        for name, limit in (("one", part), ("two", 2 * part)):
            seen = describe(pods, name)
            assert (seen["gpus"], seen["total"]) == ([shared["uuid"]], limit)
            assert limit - 1024 < seen["taken"] < limit
        seen = described(pods.output("whole"))
        assert (seen["gpus"], seen["limiter"]) == ([whole["uuid"]], False)

        # Three replicas are held, and the quarter of the card that is left makes two of the new ones.
        edit(cluster, config_map, enforced(8))
        cluster.wait_offering(NODE, 5, SHARED)
        pods.create("late", DESCRIBE, {SHARED: 3}, node=NODE)
        wait_for(lambda: any("Insufficient" in message for message in cluster.events("late")), "a refusal")
        assert describe(pods, "one")["total"] == part
        pods.delete("two")
        assert described(pods.output("late"))["total"] == shared["memoryMiB"] // 8 * 3
        pods.clear()
        leftovers = ["find", "/run/cdi", "/run/aliquot/pods", "-type", "f", "!", "-name", "aliquot.json"]
        wait_for(lambda: not cluster.on(NODE, *leftovers), "tickets and tenants to be removed")


def test_after_an_edit_the_idle_gpu_is_used_and_the_busy_one_waits_with_a_cause(cluster, pods):
    with cluster.configured({NODE: FRACTIONAL}) as config_map:
        cluster.wait_offering(NODE, 20)
        busy, idle = (gpu["uuid"] for gpu in gpus(cluster, NODE))
        for name in ("old-1", "old-2"):
            pods.create(
                name, limits={"nvidia.com/gpumem": 1000}, annotations={"nvidia.com/use-gpuuuid": busy}
            )
        pods.wait("old-1")
        pods.wait("old-2")
        edit(cluster, config_map, "version: v1")
        cluster.wait_offering(NODE, 3)
        pods.create("first", node=NODE)
        pods.wait("first")
        assert describe(pods, "first")["gpus"] == [idle]

        pods.create("second", DESCRIBE, node=NODE)
        pods.delete("old-1")
        cause = f"once these have ended: {pods.namespace}/old-2"
        wait_for(lambda: cause in gpus(cluster, NODE)[0]["problem"], "the agent to see the pod go")
        why = cluster.dev("connect", "aliquot", "why", "second", "--namespace", pods.namespace, check=False)
        assert cause in " ".join(why.stdout.split())
        assert "nodeName" not in pods.get("second")["spec"]
        pods.delete("old-2")
        assert described(pods.output("second"))["gpus"] == [busy]
        pods.clear()


@pytest.mark.parametrize("route", ["whole", "fractional", "claims"])
def test_after_a_forced_deletion_the_next_pod_starts_once_the_memory_is_free(cluster, pods, route):
    def create(name, command=LINGERING):
        spec = {"terminationGracePeriodSeconds": 8}
        if route == "claims":
            create_with_claim(pods, name, command, NODE, spec)
        else:
            pods.create(name, command, node=NODE, **spec)

    routes = {
        "whole": nullcontext(),
        "fractional": cluster.configured({NODE: FRACTIONAL}),
        "claims": by_claims(cluster, NODE),
    }
    with routes[route]:
        if route == "fractional":
            cluster.wait_offering(NODE, 20)
        for name in ("stays", "goes"):
            create(name)
        wait_for(lambda: all("held" in pods.logs(name) for name in ("stays", "goes")), "both to hold memory")
        create("next", DESCRIBE)
        cluster.delete(PODS, "goes", pods.namespace, gracePeriodSeconds=0)
        note = f"{pods.namespace}/goes (deleted)"
        wait_for(lambda: note in str(cluster.gpu_node(NODE).get("notes")), "the note", interval=0.05)
        assert described(pods.output("next"))["taken"] > 12000
        pods.clear()


def test_a_forced_deletions_replacement_in_the_same_claim_waits_for_the_memory(cluster, pods):
    with by_claims(cluster, NODE):
        create_with_claim(pods, "goes", LINGERING, NODE, {"terminationGracePeriodSeconds": 8})
        wait_for(lambda: "held" in pods.logs("goes"), "it to hold memory")
        cluster.delete(PODS, "goes", pods.namespace, gracePeriodSeconds=0)
        pods.create("next", node=NODE, **claiming(user_of("goes", command=DESCRIBE)))
        assert described(pods.output("next"))["taken"] > 12000
        pods.clear()


def test_a_second_device_plugin_is_reported_and_outlasted(cluster):
    path = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"
    listen = f"from socket import *\ns = create_server({path!r}, family=AF_UNIX)\nwhile True: s.accept()"
    try:
        with running_on(cluster, NODE, ("python3", "-c", listen)):
            wait_for(lambda: "another device plugin" in cluster.gpu_node(NODE)["summary"], "the conflict")
        # Its socket is still there, as after a crash.
        wait_for(lambda: cluster.gpu_node(NODE)["ready"], "the node to be ready")
    finally:
        cluster.on(NODE, "rm", "-f", path)
    cluster.wait_offering(NODE, 2)
