"""One T4 beside an existing NFD, in namespace nvidia-gpu-operator: install, share, restart, uninstall.

These tests have a cluster of their own, since they stop its API server and remove Aliquot. They run in
the order in which they are written, and the last one ends the installation.
"""

import json
import shlex

import pytest

from aliquot.api.claims import ROUTE_LABEL
from aliquot.api.node_condition import read_condition
from aliquot.kube import kinds
from aliquot.kube.kinds import CLUSTER_POLICIES, CRDS, DEPLOYMENTS, NODE_FEATURE_RULES, NODES, PODS, Kind
from tests.claims import claim, request
from tests.e2e.cluster import CONFIG_LABEL, HAS_CLAIMS, POLICY, Cluster, Refused, foreign_crd, needs_claims
from tests.e2e.dra import CLAIM_TEMPLATES, create_with_claim, listed
from tests.e2e.examples import Example
from tests.e2e.node_programs import DESCRIBE, described, event, fault
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import GATE, VECTOR_ADD, container

NAMESPACE = "nvidia-gpu-operator"
NODE = "node-1"
NFD_LABELS = {"feature.node.kubernetes.io/pci-10de.present": "true", "feature.node.kubernetes.io/cpu-x": "1"}
NVIDIA_DRIVERS = Kind("nvidia.com/v1alpha1", "NVIDIADriver", "nvidiadrivers")
LOAD_IMAGE = "localhost/load-generator:local"
# Computes until it is told to stop, and fails if the GPU ever does.
LOAD_GENERATOR = """#!/opt/aliquot/bin/python3
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while True:
    exec({program!r})
    cuda.close_context()
    time.sleep(1)
"""


def inventory(cluster):
    """Everything that an installation could leave behind, or take with it."""
    names = "crd,clusterroles,clusterrolebindings,runtimeclasses,nodefeaturerules"
    names += ",deviceclasses" * HAS_CLAIMS
    names += ",mutatingwebhookconfigurations"
    names += ",validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings"
    names += ",all,secrets,leases,roles,rolebindings,serviceaccounts,poddisruptionbudgets"
    metadata = cluster.get(NODES, NODE)["metadata"]
    folders = ["/run", "/etc/cdi", "/var/lib", "-path", "/run/containerd", "-prune", "-o"]
    folders += [
        "-path",
        "/var/lib/containerd",
        "-prune",
        "-o",
        "-path",
        "/var/lib/kubelet/pods",
        "-prune",
        "-o",
    ]
    return {
        "objects": cluster.kubectl("get", names, "--namespace", NAMESPACE, "--output", "name").split(),
        "labels": metadata["labels"],
        "annotations": metadata["annotations"],
        "condition": read_condition(cluster.get(NODES, NODE)),
        "files": cluster.on(
            NODE, "find", *folders, "-name", "aliquot*", "-print", check=False
        ).stdout.split(),
    }


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    settings = {"GPUS": "1xT4", "NAMESPACE": NAMESPACE, "CHART": "no", "FEATURE_GATES": ""}
    with Cluster.started("one-t4", "up", **settings) as cluster:
        program = tmp_path_factory.mktemp("image") / "usr/bin/dcgmproftester12"
        program.parent.mkdir(parents=True)
        program.write_text(LOAD_GENERATOR.format(program=VECTOR_ADD[-1]))
        program.chmod(0o755)
        cluster.dev("image", LOAD_IMAGE, program.parents[2], FROM="aliquot")

        cluster.create(kinds.NAMESPACES, {"metadata": {"name": NAMESPACE}})
        cluster.create(CRDS, foreign_crd(NODE_FEATURE_RULES))
        rule = {
            "metadata": {"name": "nfds"},
            "spec": {"rules": [{"name": "all", "labels": {"matched": "yes"}}]},
        }
        wait_for(lambda: cluster.create(NODE_FEATURE_RULES, rule), "NFD's CRD")
        cluster.label(NODE, NFD_LABELS)
        cluster.kubectl("wait", "--for=create", "--namespace", NAMESPACE, "serviceaccount/default")
        before = inventory(cluster)

        cluster.dev("chart", "--wait")
        cluster.wait_offering(NODE, 1)
        yield cluster, before


@pytest.fixture
def cluster(installation):
    return installation[0]


def policy_status(cluster):
    return cluster.get(CLUSTER_POLICIES, POLICY).get("status", {})


def test_nfds_kind_and_labels_are_left_to_it(cluster):
    wait_until_equal(lambda: policy_status(cluster).get("state"), "ready", "the policy")
    assert any("Node Feature Discovery" in note for note in policy_status(cluster)["notes"])
    labels = cluster.labels(NODE)
    assert {key: labels[key] for key in labels if key.startswith("feature.node.")} == NFD_LABELS
    assert labels["nvidia.com/gpu.product"] == "Tesla-T4"
    assert cluster.get(CRDS, NODE_FEATURE_RULES.crd_name)["metadata"]["generation"] == 1
    assert "status" not in cluster.get(NODE_FEATURE_RULES, "nfds")


def test_time_slicing_as_the_openshift_guides_set_it_up(cluster, pods):
    def kubectl(*arguments, manifest=None):
        return cluster.kubectl(*arguments, stdin=manifest and json.dumps(manifest))

    def phases():
        return sorted(
            pod["status"]["phase"] for pod in pods.all() if "deletionTimestamp" not in pod["metadata"]
        )

    tester = container("dcgmproftester12", ["/usr/bin/dcgmproftester12"], image=LOAD_IMAGE)
    tester |= {"args": ["-t 1004", "-d 30"], "securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "tester", "namespace": pods.namespace},
        "spec": {
            "parallelism": 4,
            "template": {"spec": {"restartPolicy": "OnFailure", "containers": [tester]}},
        },
    }
    kubectl("apply", "-f", "-", manifest=job)
    wait_until_equal(phases, ["Pending"] * 3 + ["Running"], "one pod to run")
    assert sum("nodeName" in pod["spec"] for pod in pods.all()) == 1

    product = kubectl("get", "node", "-o", r"jsonpath={.items[*].metadata.labels.nvidia\.com/gpu\.product}")
    sliced = {"renameByDefault": False, "resources": [{"name": "nvidia.com/gpu", "replicas": 8}]}
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "device-plugin-config", "namespace": NAMESPACE},
        "data": {product: json.dumps({"version": "v1", "sharing": {"timeSlicing": sliced}})},
    }
    kubectl("apply", "-f", "-", manifest=config_map)
    patch = json.dumps({"spec": {"devicePlugin": {"config": {"name": "device-plugin-config"}}}})
    answer = kubectl("patch", "clusterpolicy", POLICY, "-n", NAMESPACE, "--type", "merge", "-p", patch)
    assert answer == "clusterpolicy.nvidia.com/gpu-cluster-policy patched\n"
    selector = f"nvidia.com/gpu.product={product}"
    kubectl("label", "--overwrite", "node", f"--selector={selector}", f"{CONFIG_LABEL}={product}")

    def capacities():
        return [
            node["status"]["capacity"]["nvidia.com/gpu"]
            for node in cluster.list(NODES, "", f"{selector}-SHARED")
        ]

    wait_until_equal(capacities, ["8"], "eight replicas on the -SHARED node")

    kubectl("delete", "job", "tester", "-n", pods.namespace, "--cascade=foreground")
    kubectl("apply", "-f", "-", manifest=job)
    wait_until_equal(phases, ["Running"] * 4, "all four pods to run")
    for name in (pod["metadata"]["name"] for pod in pods.all()):
        wait_for(lambda name=name: "Test PASSED" in pods.logs(name), f"{name} to compute")
    kubectl("delete", "job", "tester", "-n", pods.namespace)


def test_restarts_harm_no_running_pod_and_leak_nothing(cluster, pods):
    def files():
        folders = ["/run/cdi", "/run/aliquot", "/var/lib/kubelet/device-plugins"]
        return sorted(cluster.on(NODE, "find", *folders, "-not", "-type", "d", check=False).stdout.split())

    def registrations():
        return (cluster.state / "run/logs/kubelet-1.log").read_text().count("Got registration request")

    def device_ids():
        checkpoint = cluster.on(NODE, "cat", "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
        return sorted(json.loads(checkpoint)["Data"]["RegisteredDevices"]["nvidia.com/gpu"])

    def restart_kubelet():
        """While the driver does not answer, which must not hold the registration up."""
        fault(cluster, NODE, "hang")
        cluster.kill("kubelet")

    def restart_agent():
        cluster.restart("agent", NODE)

    def replace_agent():
        cluster.delete(PODS, cluster.ready_pod("agent", NODE)["metadata"]["name"], NAMESPACE)

    def still_serves(name):
        wait_for(lambda: cluster.gpu_node(NODE)["ready"], "the node to be ready")
        done = wait_for(lambda: pods.logs("steady").count("Test PASSED"), "the pod's log")
        wait_for(lambda: pods.logs("steady").count("Test PASSED") > done, "the running pod to go on")
        wait_for(lambda: pods.create(name, VECTOR_ADD), "a new pod to be accepted")
        assert "Test PASSED" in pods.output(name)

    Example(pods, "time-slicing.yaml", {"-n aliquot": f"-n {NAMESPACE}"}).type()
    cluster.wait_offering(NODE, 4)
    without_pods = files()
    pods.create("steady", ["dcgmproftester12"], image=LOAD_IMAGE)
    started = pods.wait("steady")["status"]["containerStatuses"][0]
    assert any("aliquot-ticket" in file for file in files())

    wait_for(lambda: cluster.labels(NODE)["nvidia.com/gpu.replicas"] == "4", "the labels to follow")
    # These hold the time of their last change, so a spell without them would show.
    labels, ids = cluster.labels(NODE), device_ids()

    for restart in (restart_kubelet, restart_agent, replace_agent):
        count = registrations()
        restart()
        # The kubelet fails a pod that arrives while no plugin is registered.
        wait_for(lambda count=count: registrations() > count, "the agent to register again")
        fault(cluster, NODE, "none")
        still_serves(f"after-{restart.__name__.replace('_', '-')}")
        assert (cluster.labels(NODE), device_ids()) == (labels, ids)

    cluster.kill("apiserver")
    wait_for(lambda: cluster.call("GET", "/readyz"), "the API server")
    still_serves("after-the-api-server")

    now = pods.get("steady")["status"]["containerStatuses"][0]
    assert (now["containerID"], now["state"]) == (started["containerID"], started["state"])
    pods.clear()
    wait_until_equal(files, without_pods, "the pods' files to go")
    cluster.label(NODE, {CONFIG_LABEL: None})
    cluster.wait_offering(NODE, 1)


def test_a_pod_that_a_restarted_kubelet_fails_for_its_init_container_is_explained(cluster, pods):
    """Kubernetes issue 124345: the finished container is allocated again, before any plugin is back."""
    pods.create("prepared", initContainers=[container("first", VECTOR_ADD)])
    pods.wait("prepared")
    with cluster.agent_asleep(NODE):
        cluster.kill("kubelet")
        pods.wait("prepared", "Failed")
        cluster.wait_offering(NODE, 0)
    assert "delete the pod" in cluster.dev(
        "connect", "aliquot", "why", f"{pods.namespace}/prepared", COLUMNS="999"
    )
    cluster.wait_offering(NODE, 1)
    assert "Test PASSED" in pods.run("next", VECTOR_ADD)


def test_a_container_waits_for_the_driver_and_does_not_start_without_it(cluster, pods):
    switch = "nvidia.com/gpu.deploy.operands"
    pods.create("patient", VECTOR_ADD, initContainers=[GATE])
    wait_for(lambda: "running" in str(pods.get("patient")["status"].get("initContainerStatuses")), "the gate")
    cluster.label(NODE, {switch: "false"})
    try:
        cluster.wait_offering(NODE, 0)
        pods.open_gate("patient")
        event(cluster, "patient", "Failed", "the node's GPUs are not ready")
        assert read_condition(cluster.get(NODES, NODE))["status"] == "False"
    finally:
        cluster.label(NODE, {switch: None})
    assert "Test PASSED" in pods.output("patient")


def test_a_second_controller_takes_over(cluster):
    first = cluster.ready_pod("controller")["metadata"]["name"]
    wait_until_equal(cluster.leader, first, "the only controller to lead")
    cluster.patch(DEPLOYMENTS, "aliquot-controller", {"spec": {"replicas": 2}}, NAMESPACE)
    wait_for(
        lambda: [pod["status"]["phase"] for pod in cluster.our_pods("controller")] == ["Running"] * 2, "two"
    )
    assert cluster.leader() == first

    cluster.delete(PODS, first, NAMESPACE)
    wait_for(lambda: cluster.leader() not in (first, None), "another leader")
    cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": {"psp": {"enabled": True}}})
    wait_until_equal(
        lambda: policy_status(cluster).get("ignoredFields"), ["psp.enabled"], "the new leader to act"
    )


def test_the_policy_is_left_to_a_gpu_operator_while_there_is_one(cluster):
    cluster.create(CRDS, foreign_crd(NVIDIA_DRIVERS))
    wait_until_equal(lambda: cluster.find(kinds.RUNTIME_CLASSES, "nvidia"), None, "our RuntimeClass to go")
    cluster.patch(CLUSTER_POLICIES, POLICY, {"status": {"state": "notReady"}}, subresource="status")
    wait_for(lambda: any("GPU Operator" in note for note in cluster.gpu_node(NODE)["notes"]), "a note")
    assert policy_status(cluster)["state"] == "notReady"

    # The operator has taken the labels over, and they leave with it.
    cluster.label(NODE, dict.fromkeys(key for key in cluster.labels(NODE) if key.startswith("nvidia.com/")))
    cluster.delete(CRDS, NVIDIA_DRIVERS.crd_name)
    wait_for(lambda: "nvidia.com/gpu.product" in cluster.labels(NODE), "the labels to be ours again")
    wait_until_equal(lambda: policy_status(cluster)["state"], "ready", "the policy to be ours again")


def test_tenants_keep_their_records_through_an_uninstall_or_status_says_that_they_lost_them(cluster, pods):
    def install():
        cluster.dev("chart", "--wait", "--set", "sharing.mode=fractional")
        cluster.wait_offering(NODE, 10)
        wait_for(lambda: "nvidia.com/gpu" in pods.admitted({"nvidia.com/gpumem": 1000}), "the webhook")

    def records(name):
        return pods.exec(name, "sh", "-c", "stat -c '%i %n' /usr/local/aliquot/gpus/*/*.usage").splitlines()

    cluster.label(NODE, {CONFIG_LABEL: None})
    install()
    pods.create("old", limits={"nvidia.com/gpumem": 1000})
    uid = pods.wait("old")["metadata"]["uid"]
    before = records("old")
    cluster.helm("uninstall", "aliquot", "--timeout", "200s")
    install()
    pods.create("new", limits={"nvidia.com/gpumem": 1000})
    pods.wait("new")
    assert set(before) < set(records("old")) == set(records("new"))
    assert "usage record" not in str(cluster.gpu_node(NODE).get("notes"))

    cluster.on(NODE, "sh", "-c", f"rm /run/aliquot/pods/state/gpus/*/{uid}_main.usage")
    event(cluster, "old", "GPURecordLost")
    note = f"until it is restarted: {pods.namespace}/old\n"
    wait_for(lambda: note in cluster.dev("connect", "aliquot", "status") + "\n", "status to name the pod")
    assert len(records("new")) == 2
    pods.clear()


def test_without_consumable_capacity_a_share_is_refused_and_status_says_why(cluster, pods):
    needs_claims()
    cluster.label(NODE, {ROUTE_LABEL: "true"})
    share = claim("share", request(memory="1Gi"), namespace=pods.namespace)
    for kind, spec in ((kinds.RESOURCE_CLAIMS, share["spec"]), (CLAIM_TEMPLATES, {"spec": share["spec"]})):
        with pytest.raises(Refused, match="turn on the feature gate DRAConsumableCapacity"):
            cluster.create(kind, share | {"spec": spec})
    create_with_claim(pods, "whole", DESCRIBE)
    seen = described(pods.output("whole"))
    assert (seen["gpus"], seen["limiter"]) == (list(listed(cluster, NODE)), False)
    wait_for(lambda: "DRAConsumableCapacity" in cluster.dev("connect", "aliquot", "status"), "the note")


def test_a_claim_gets_the_drivers_files_where_they_are_now(cluster, pods):
    needs_claims()
    move = "mv /usr/lib/*/libcuda.so.*.* /usr/local/lib/ && mv /usr/bin/nvidia-smi /usr/local/bin/"
    cluster.on(NODE, "sh", "-c", move)
    create_with_claim(pods, "after", ("sh", "-c", f"nvidia-smi -L && {shlex.join(VECTOR_ADD)}"))
    assert "Test PASSED" in pods.output("after")


def test_uninstalling_removes_what_is_ours_and_nothing_else(cluster, installation):
    refused = cluster.dev("connect", "aliquot", "uninstall", check=False)
    assert (refused.returncode, "still installed" in refused.stderr) == (2, True)
    refused = cluster.on(NODE, "aliquot", "uninstall", "--node", check=False)
    assert (refused.returncode, "still running" in refused.stderr) == (2, True)
    cluster.create(CLUSTER_POLICIES, {"metadata": {"name": "a-users-own"}})
    cluster.label(NODE, {CONFIG_LABEL: None})

    cluster.helm("uninstall", "aliquot", "--timeout", "200s")

    assert not (HAS_CLAIMS and cluster.list(kinds.RESOURCE_SLICES))
    assert [policy["metadata"]["name"] for policy in cluster.list(CLUSTER_POLICIES)] == ["a-users-own"]
    cluster.delete(CRDS, CLUSTER_POLICIES.crd_name)
    wait_until_equal(lambda: inventory(cluster), installation[1], "the cluster to be as it was", timeout=60)
    assert cluster.find(kinds.CONFIG_MAPS, "time-slicing", NAMESPACE)
