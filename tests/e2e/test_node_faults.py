"""Faulty GPUs, fractional shares and the node's own check of its tenants."""

import shlex

import pytest

from aliquot.api.node_condition import read_condition
from aliquot.kube.kinds import NODES, PODS
from tests.e2e.dra import by_claims, listed
from tests.e2e.node_programs import describe, event, fault, gpus, holding, running_on
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import BUSYBOX, container

NODE = "node-1"
FRACTIONAL = "sharing: {fractional: {}}"
UNMOUNT_PRELOAD = """
import ctypes, os, sys
assert ctypes.CDLL(None).umount(b"/etc/ld.so.preload") == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""
ON_THE_NODE = """
from pathlib import Path
from aliquot.limiter.state import StateDirectory
from aliquot.sim.node import SimulatedNode
node, state = SimulatedNode(Path("/")), StateDirectory(Path("/run/aliquot/pods/state"))
"""


@pytest.fixture(scope="module", autouse=True)
def strict_agents(cluster):
    def change(*settings):
        cluster.dev("chart", "--reuse-values", *(f"--set=agent.{setting}" for setting in settings))
        # All at once, where the rollout would take one node after the other.
        for pod in cluster.our_pods("agent"):
            cluster.delete(PODS, pod["metadata"]["name"], cluster.namespace)
        cluster.kubectl("rollout", "status", "--namespace", cluster.namespace, "daemonset/aliquot-agent")
        for node in cluster.gpus:
            assert cluster.settled_count(node) == 2

    change("quietSeconds=1")
    yield
    change("quietSeconds=30")


def share(mib):
    return {"nvidia.com/gpu": 1, "nvidia.com/gpumem": mib}


def test_a_fault_takes_all_replicas_of_one_gpu_until_a_probe_passes(cluster, pods):
    def condition():
        held = read_condition(cluster.get(NODES, NODE))
        return held["status"], held["message"]

    with cluster.configured({NODE: "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}"}):
        cluster.wait_offering(NODE, 8)
        pods.create("victim", node=NODE)
        pods.give_controller("victim")
        pods.wait("victim")
        (uuid,) = describe(pods, "victim")["gpus"]
        bad, good = sorted(gpus(cluster, NODE), key=lambda gpu: gpu["uuid"] != uuid)
        try:
            fault(cluster, NODE, f"xid:{good['index']}:13")
            fault(cluster, NODE, f"lost:{bad['index']}")
            cluster.wait_offering(NODE, 4)
            message = event(cluster, "victim", "GPUUnhealthy")
            assert all(word in message for word in (uuid, "XID 79", f"{pods.namespace}/victim"))
            assert cluster.gpu_node(NODE)["ready"]
            wait_for(lambda: condition()[0] == "True" and uuid in condition()[1], "the Node's condition")
            pods.create("other", node=NODE)
            pods.give_controller("other")
            pods.wait("other")
            assert describe(pods, "other")["gpus"] == [good["uuid"]]
            event(cluster, "victim", "GPUEvicted", "lost or needs a reset")
            wait_for(lambda: [pod["metadata"]["name"] for pod in pods.all()] == ["other"], "the victim to go")
        finally:
            fault(cluster, NODE, "none")
        pods.clear()
        cluster.wait_offering(NODE, 8)
        event(cluster, NODE, "GPURecovered", uuid)
        wait_for(lambda: condition()[0] == "False", "the condition to end")


def test_an_unhealthy_gpu_leaves_the_resource_slice_until_a_probe_passes(cluster):
    bad, good = (gpu["uuid"] for gpu in gpus(cluster, NODE))
    with by_claims(cluster, NODE):
        try:
            fault(cluster, NODE, "lost:0")
            wait_until_equal(lambda: list(listed(cluster, NODE)), [good], "the lost GPU to leave")
        finally:
            fault(cluster, NODE, "none")
        wait_until_equal(lambda: list(listed(cluster, NODE)), [bad, good], "it to come back")


def excess_mib(cluster, pod):
    used, granted = (
        cluster.metric(f"aliquot_tenant_memory_{kind}_bytes", "pod", "agent", NODE).get(pod, 0)
        for kind in ("used", "granted")
    )
    return granted and (used - granted) / 2**20


def test_fractional_shares_hold_and_what_gets_round_the_limiter_is_found(cluster, pods):
    pods.create("before", node=NODE)
    pods.wait("before")
    (held,) = describe(pods, "before")["gpus"]

    def offers():
        return {gpu["uuid"] == held: gpu["offer"] for gpu in gpus(cluster, NODE)}

    with cluster.configured({NODE: FRACTIONAL}):
        wait_for(lambda: offers() == {True: "none", False: "fractional"}, "the held card to be kept back")
        pods.delete("before")
        cluster.wait_offering(NODE, 20)

        pods.create("whole", node=NODE)
        pods.wait("whole")
        pods.create("small", limits=share(2000), node=NODE)
        pods.create("static", ("sleep", "600"), share(500), node=NODE, image=BUSYBOX)
        # Without the preload file, a program runs as it would under musl.
        hide = ("python3", "-c", UNMOUNT_PRELOAD)
        admin = {"capabilities": {"add": ["SYS_ADMIN"]}}
        greedy = container("main", (*hide, *holding(3000)), share(1000), securityContext=admin)
        pods.create("greedy", node=NODE, containers=[greedy])
        wait_for(lambda: excess_mib(cluster, "greedy") > 2000, "the metrics to show the excess")

        pods.wait("small")
        whole, small = describe(pods, "whole"), describe(pods, "small")
        assert not whole["limiter"] and whole["gpus"] != small["gpus"]
        assert small["total"] == 2000 and 1000 < small["taken"] < 2000
        event(cluster, "static", "GPULimiterMissing", "needs glibc")
        event(cluster, "greedy", "GPULimiterMissing", "without the limiter")
        event(cluster, "greedy", "GPUMemoryExceeded", "granted 1000 MiB")
        assert not cluster.gpu_node(NODE).get("evict")  # Nobody has booked what it takes.
        shared = next(gpu for gpu in gpus(cluster, NODE) if gpu["uuid"] in small["gpus"])
        pods.give_controller("greedy")
        pods.create("rest", limits=share(shared["memoryMiB"] - 4000), node=NODE)
        wait_for(lambda: cluster.find(PODS, "greedy", pods.namespace) is None, "the eviction")
        assert not [message for message in cluster.events("small") if "limiter" in message]
        pods.clear()

        # An older driver gives a container the host's PIDs, so the limiter needs the agent's figure.
        def on_the_node(code):
            return cluster.on(NODE, "python3", "-c", ON_THE_NODE + code).split()

        def agrees():
            code = "usage, = (u for t in state.tenants() for u in t.usage.values())\n"
            code += "print(usage.device_memory, usage.memory, node.memory_of(gpu=0) + node.memory_of(gpu=1))"
            ledger, corrected, truth = map(int, on_the_node(code))
            return 500 << 20 < ledger < corrected == truth

        on_the_node("node.show_host_pids(everywhere=False)")
        try:
            # Its second process stands for whatever the ledger does not see.
            unseen = shlex.join((*hide, *holding(300)))
            both = ("sh", "-c", f"{shlex.join(holding(500))} | (read held; {unseen})")
            blind = container("main", both, share(2000), securityContext=admin)
            pods.create("blind", node=NODE, containers=[blind])
            wait_for(agrees, "the tenant to be told what it holds")
        finally:
            fault(cluster, NODE, "none")
        pods.clear()

        with running_on(cluster, NODE, holding(9000)):
            wait_for(
                lambda: 9000 < gpus(cluster, NODE)[0].get("ungrantedMiB", 0) < 10000, "foreign use to show"
            )
        wait_for(lambda: not gpus(cluster, NODE)[0].get("ungrantedMiB"), "foreign use to end")
