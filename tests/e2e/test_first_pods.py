"""What a newly installed cluster gives: labels, a ready policy, and GPUs for the pods that ask."""

import json
import time

from aliquot.kube.kinds import CLUSTER_POLICIES, RUNTIME_CLASSES
from tests.e2e.cluster import POLICY
from tests.e2e.examples import Example
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import RESTRICTED, VECTOR_ADD, Pods, container


def policy_status(cluster, name=POLICY):
    return cluster.get(CLUSTER_POLICIES, name).get("status", {})


def test_from_labels_to_a_finished_cuda_pod(cluster, pods):
    wait_until_equal(lambda: policy_status(cluster).get("state"), "ready", "the policy")
    assert cluster.kubectl("describe", "node").count("feature.node.kubernetes.io/pci-10de.present=true") == 2
    cluster.kubectl("wait", "--for=condition=Ready", f"clusterpolicy/{POLICY}")
    products = {node: cluster.labels(node)["nvidia.com/gpu.product"] for node in cluster.gpus}
    assert products == {"node-1": "Tesla-T4", "node-2": "NVIDIA-A100-SXM4-40GB"}

    assert Example(pods, "vector-add.yaml").type().endswith("Test PASSED\n")


def test_a_pod_sees_only_the_gpus_that_it_asked_for(cluster, pods):
    pods.create("one", ["nvidia-smi", "-L"], node="node-2")
    look = ["sh", "-c", "ls /dev /usr/bin /usr/lib/*/ /run"]
    greedy = container(command=look, limits=None, env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])
    pods.create("none", containers=[greedy], runtimeClassName="nvidia")

    listing = pods.output("none")
    assert "libc.so.6" in listing
    assert "nvidia" not in listing and "libcuda" not in listing
    assert sum(gpu["uuid"] in pods.output("one") for gpu in cluster.gpu_node("node-2")["gpus"]) == 1


def test_a_restricted_pod_of_the_nvidia_runtime_class_works(cluster):
    with Pods(cluster, labels={"pod-security.kubernetes.io/enforce": "restricted"}) as pods:
        main = container(command=VECTOR_ADD, securityContext=RESTRICTED)
        pods.create("restricted", containers=[main], runtimeClassName="nvidia")
        assert "Test PASSED" in pods.output("restricted")


def test_a_deleted_runtime_class_comes_back(cluster):
    cluster.delete(RUNTIME_CLASSES, "nvidia-cdi")
    assert wait_for(lambda: cluster.find(RUNTIME_CLASSES, "nvidia-cdi"), "the class")["handler"] == "runc"


def test_a_second_policy_is_ignored(cluster):
    spec = {"devicePlugin": {"enabled": False}}
    cluster.create(CLUSTER_POLICIES, {"metadata": {"name": "a-second"}, "spec": spec})
    try:
        wait_until_equal(lambda: policy_status(cluster, "a-second").get("state"), "ignored", "the new policy")
        assert POLICY in policy_status(cluster, "a-second")["conditions"][0]["message"]
        wait_until_equal(lambda: policy_status(cluster)["state"], "ready", "the first policy")
        assert cluster.allocatable("node-1") == 2
    finally:
        cluster.delete(CLUSTER_POLICIES, "a-second")


def test_the_gpu_operators_fields_are_kept_and_those_without_effect_named(cluster):
    theirs = {
        "vfioManager": {"enabled": True},
        "validator": {"env": [{"name": "WITH_WORKLOAD", "value": "true"}]},
    }
    assert theirs.items() <= cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": theirs})["spec"].items()
    try:
        expected = ["validator.env", "vfioManager.enabled"]
        wait_until_equal(
            lambda: policy_status(cluster).get("ignoredFields"), expected, "the fields to be named"
        )
    finally:
        cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": dict.fromkeys(theirs)})
    wait_until_equal(lambda: policy_status(cluster).get("ignoredFields"), None, "the names to go")


def test_an_idle_agent_writes_nothing(cluster):
    log = cluster.state / "run/logs/agent-writes.jsonl"

    def stays_silent():
        before = len(log.read_text().splitlines())
        assert before, "the audit log has not even the first labels"
        # Longer than any of the agent's polls. Earlier tests may still be settling, hence the retries.
        time.sleep(12)
        writes = [json.loads(line)["requestURI"] for line in log.read_text().splitlines()[before:]]
        assert not writes
        return True

    wait_for(stays_silent, "a spell without writes", timeout=60)
