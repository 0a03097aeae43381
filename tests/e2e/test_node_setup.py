"""Two bare nodes through their life: packages, an upgrade, maintenance, removal, then driver containers.

The tests run in order on a cluster of their own, and each starts where the last one ended.
"""

import json
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from aliquot.api.vms.workloads import WORKLOAD_LABEL
from aliquot.kube.kinds import (
    CLUSTER_POLICIES,
    CRDS,
    DISRUPTION_BUDGETS,
    GPU_NODES,
    NODE_CONFIG_ITEMS,
    NODE_FEATURE_RULES,
    NODES,
    NVIDIA_DRIVERS,
    PODS,
    SECRETS,
    Kind,
)
from aliquot.maintenance.record import POOL_LABEL, SKIP_LABEL, STARTUP_TAINTS, STATE_LABEL
from aliquot.sim.node import SimulatedNode
from tests import stand_ins
from tests.e2e.cluster import POLICY, Cluster, foreign_crd
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import VECTOR_ADD, Pods
from tests.node_config import CRI, NVSWITCH, default_runtime, lay_out, manifest, runtimecfg
from tests.stand_ins import StandIn

OLD, NEW = "570.86.15", "580.65.06"
BOTH = ("node-1", "node-2")
CONFIG = "/etc/containerd/config.toml"
PROGRAMS = Path(__file__).with_name("stand_ins")
ON_GPU_NODES = {"nodeconfigselector": {"nvidia.com/gpu.present": "true"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tools = tmp_path_factory.mktemp("tools")
    script = f"#!{sys.executable}\n" + (PROGRAMS / "module-tool").read_text().partition("\n")[2]
    lay_out(tools, {f"/usr/local/sbin/{name}": script for name in ("modprobe", "rmmod")})
    lay_out(tools, {f"/var/lib/dpkg/{name}": "" for name in ("status", "info/.keep", "updates/.keep")})
    with Cluster.started("setup", "up", GPUS="1xT4:bare 1xT4:bare") as cluster:
        for node in BOTH:
            # What follows must stay inside the node.
            mounts = cluster.on(node, "findmnt", "--raw", "--noheadings", "--output", "TARGET").split()
            assert {"/etc", "/usr", "/var/lib"} <= set(mounts)
            cluster.on(
                node, "sh", "-c", "rm -rf /etc/apt/sources.list* /etc/apt/apt.conf.d/* /etc/dpkg/*.d/*"
            )
            cluster.on(node, "cp", "-r", f"{tools}/usr", f"{tools}/var", "/")
            cluster.on(node, "mkdir", "-p", "/var/log/apt", "/var/lib/apt/lists", "/var/cache/apt/archives")
        yield cluster


@pytest.fixture(scope="module")
def repository(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    lay_out(folder / "toolkit", {"/usr/bin/nvidia-container-runtime": '#!/bin/sh\nexec runc "$@"\n'})
    packages = [StandIn("nvidia-container-toolkit", "1.18.0~rc.4", tree=folder / "toolkit")]
    for version in (OLD, NEW):
        SimulatedNode(folder / version).install_driver(version)
        packages.append(StandIn("nvidia-driver", version, tree=folder / version))
    stand_ins.apt_repository(folder / "apt", packages)
    secret = {"metadata": {"name": "aliquot-repository", "namespace": cluster.namespace}}
    cluster.create(SECRETS, secret | {"stringData": {"username": "user", "password": "hunter2"}})
    with cluster.network(), stand_ins.serving(folder, "user:hunter2", address="198.18.0.1") as port:
        yield {
            "name": "mirror",
            "address": f"http://198.18.0.1:{port}/apt",
            "secretRef": {"name": "aliquot-repository"},
            "gpgcheck": False,
        }


@pytest.fixture
def pods(cluster):
    with Pods(cluster) as made:
        yield made


def item_status(cluster, name):
    item = cluster.get(NODE_CONFIG_ITEMS, name)
    status = item.get("status", {})
    assert status.get("observedGeneration") == item["metadata"]["generation"]
    return status


def wait_applied(cluster, name, count):
    def applied():
        status = item_status(cluster, name)
        assert status["applied"] == count, status
        return status

    return wait_for(applied, f"{name} to be applied")


def want_driver(cluster, **package):
    packages = [{"name": "nvidia-driver", **package}, {"name": "nvidia-container-toolkit"}]
    cluster.patch(NODE_CONFIG_ITEMS, "driver", {"spec": {"packages": packages}})


def serving_versions(cluster):
    """By node: the driver with which it would take a GPU pod now."""
    open_nodes = {
        node["metadata"]["name"] for node in cluster.list(NODES) if not node["spec"].get("unschedulable")
    }
    statuses = {each["metadata"]["name"]: each.get("status", {}) for each in cluster.list(GPU_NODES)}
    return {
        name: status["driverVersion"]
        for name, status in statuses.items()
        if name in open_nodes and status.get("ready")
    }


def wait_serving(cluster, version):
    wait_until_equal(lambda: serving_versions(cluster), dict.fromkeys(BOTH, version), f"driver {version}")


def taints(cluster):
    return [{taint["key"] for taint in cluster.get(NODES, node)["spec"]["taints"]} for node in BOTH]


def policy_notes(cluster):
    return " ".join(cluster.get(CLUSTER_POLICIES, POLICY)["status"].get("notes", ()))


@contextmanager
def one_node_always_serves(cluster):
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            before = serving_versions(cluster)
            # Two lists are not one moment, so an empty answer has to repeat.
            samples.append(before or serving_versions(cluster))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
        assert watcher.is_alive()
    finally:
        done.set()
        watcher.join()
    assert min(map(len, samples)) == 1


def aliquot_node(cluster, *arguments):
    return cluster.dev("connect", sys.executable, "-m", "aliquot", "node", *arguments, check=False)


def test_bare_nodes_become_ready_from_manifests_alone(cluster, repository, pods, tmp_path):
    for node, key in zip(BOTH, STARTUP_TAINTS, strict=True):
        cluster.kubectl("taint", "node", node, f"{key}:NoSchedule", "team=a:PreferNoSchedule")
    # The controller has to get onto a tainted node itself.
    cluster.delete(PODS, cluster.ready_pod("controller")["metadata"]["name"], cluster.namespace)
    lay_out(tmp_path, NVSWITCH)
    cluster.on("node-2", "cp", "-r", f"{tmp_path}/sys/bus/pci/devices", "/sys/bus/pci/")
    # As containerd 1.7 comes.
    cluster.on("node-1", "sed", "-i", "s/enable_cdi = true/enable_cdi = false/", CONFIG)
    cluster.kill("containerd", "node-1")
    switch = {"vendor": {"op": "In", "value": ["10de"]}, "device": {"op": "In", "value": ["1af1", "22a3"]}}
    rules = [
        {
            "name": "switch",
            "labels": {"nvidia.com/nvswitch.present": "true"},
            "matchFeatures": [{"feature": "pci.device", "matchExpressions": switch}],
        },
        {"name": "other", "labels": {"avx": "true"}, "matchFeatures": [{"feature": "cpu.cpuid"}]},
    ]
    cluster.create(NODE_FEATURE_RULES, {"metadata": {"name": "switch"}, "spec": {"rules": rules}})
    packages = [
        {"name": "nvidia-driver", "version": OLD, "setlock": True},
        {"name": "nvidia-container-toolkit"},
    ]
    for item in (
        manifest("driver", priority=90, repositories=[repository], packages=packages, **ON_GPU_NODES),
        manifest("runtime", priority=100, runtimecfg=default_runtime(), **ON_GPU_NODES),
        manifest(
            "fabric",
            systemdunits=[{"name": "nvidia-fabricmanager", "active": True}],
            nodeconfigselector={"nvidia.com/nvswitch.present": "true"},
        ),
    ):
        cluster.create(NODE_CONFIG_ITEMS, item)

    wait_applied(cluster, "driver", "2/2")
    assert "envvar-when-unprivileged = false" in wait_applied(cluster, "runtime", "2/2")["warnings"][0]
    wait_for(lambda: cluster.gpu_node("node-1")["ready"], "node-1 to be ready")
    assert "Test PASSED" in pods.run("cuda", VECTOR_ADD, node="node-1")
    assert "enable_cdi = true " in cluster.on("node-1", "cat", CONFIG)
    assert cluster.on("node-1", "apt-mark", "showhold").split() == ["nvidia-driver"]
    assert "APPLIED" in (table := cluster.kubectl("get", "nci")) and "2/2" in table

    assert ["nvidia.com/nvswitch.present" in cluster.labels(node) for node in BOTH] == [False, True]
    assert "cpu.cpuid is not supported" in cluster.get(NODE_FEATURE_RULES, "switch")["status"]["message"]
    cause = "node-2: the unit nvidia-fabricmanager needs systemd"
    wait_for(lambda: cause in wait_applied(cluster, "fabric", "0/1")["message"], "the cause")
    wait_for(lambda: "fabric is not up" in cluster.gpu_node("node-2")["summary"], "the fabric to be missed")
    assert cluster.allocatable("node-2") == 0
    # A restart of containerd can taint a node for a moment.
    wait_until_equal(lambda: taints(cluster), [{"team"}, {"team", STARTUP_TAINTS[1]}], "one taint to stay")
    cluster.delete(NODE_CONFIG_ITEMS, "fabric")
    cluster.on("node-2", "touch", "/run/fabric-manager-runs")
    cluster.on("node-2", sys.executable, "-m", "aliquot", "sim", "--root", "/", "--fault", "none")
    wait_serving(cluster, OLD)
    wait_until_equal(lambda: taints(cluster), [{"team"}] * 2, "the start-up taint to go")


def test_a_broken_edit_is_rolled_back_and_drift_is_repaired(cluster, pods):
    before = cluster.on("node-1", "cat", CONFIG)
    pods.create("bystander", node="node-1")
    pods.wait("bystander")
    broken = runtimecfg({f"{CRI}.containerd.runtimes.nvidia": {"runtime_path": "/no/such/shim"}})
    selector = {"kubernetes.io/hostname": "node-1"}
    cluster.create(NODE_CONFIG_ITEMS, manifest("broken", runtimecfg=broken, nodeconfigselector=selector))
    cluster.on(
        "node-2", "sed", "-i", 's/default_runtime_name = "nvidia"/default_runtime_name = "runc"/', CONFIG
    )

    wait_for(lambda: "the old one is back" in item_status(cluster, "broken")["message"], "the roll-back")
    assert "/no/such/shim" in item_status(cluster, "broken")["message"]
    assert cluster.on("node-1", "cat", CONFIG) == before
    assert "ok" in pods.run("after", ["echo", "ok"], node="node-1", limits=None)
    assert pods.get("bystander")["status"]["phase"] == "Running"
    cluster.kubectl("wait", "--for=condition=Ready", "node/node-1")
    cluster.delete(NODE_CONFIG_ITEMS, "broken")
    wait_for(lambda: 'name = "nvidia"' in cluster.on("node-2", "cat", CONFIG), "the repair")


def test_a_missing_version_drains_nothing_and_no_credential_shows(cluster):
    want_driver(cluster, version="575.1")
    wait_for(
        lambda: [n["state"] for n in item_status(cluster, "driver")["nodes"]] == ["Failed"] * 2, "failures"
    )
    assert "no repository has nvidia-driver 575.1" in item_status(cluster, "driver")["message"]
    assert not any(STATE_LABEL in cluster.labels(node) for node in BOTH)
    shown = cluster.kubectl("get", "nci,nodes,gpunodes,events", "--all-namespaces", "--output", "yaml")
    shown += cluster.kubectl(
        "logs", "-n", cluster.namespace, "-l", "app.kubernetes.io/component=agent", "--tail=-1"
    )
    assert "install nvidia-driver" in shown and "hunter2" not in shown


def test_an_upgrade_honours_budgets_and_outlives_the_controller(cluster, pods):
    wait_serving(cluster, OLD)
    pods.create("protected", node="node-1")
    pods.wait("protected")
    budget = {
        "metadata": {"name": "keep", "namespace": pods.namespace},
        "spec": {"minAvailable": 1, "selector": {}},
    }
    cluster.create(DISRUPTION_BUDGETS, budget)
    with one_node_always_serves(cluster):
        want_driver(cluster, version=NEW, setlock=True)
        wait_for(lambda: "protected has no controller" in policy_notes(cluster), "the bare pod to be named")
        assert any("is not evicted" in message for message in cluster.events("protected"))
        pods.give_controller("protected")
        wait_for(lambda: "protected cannot be evicted" in policy_notes(cluster), "the blocker to be named")
        assert cluster.on("node-1", "cat", "/usr/share/stand-ins/nvidia-driver") == OLD
        cluster.kill("controller")
        cluster.delete(DISRUPTION_BUDGETS, "keep", pods.namespace)
        wait_serving(cluster, NEW)
    assert not pods.all()
    assert [cluster.labels(node)[STATE_LABEL] for node in BOTH] == ["upgrade-done"] * 2


def test_maintenance_by_hand_and_a_cordon_that_is_not_ours(cluster, pods):
    pods.create("idle", node="node-1")
    pods.wait("idle")
    cluster.patch(NODES, "node-2", {"spec": {"unschedulable": True}})
    want_driver(cluster, state="absent")
    wait_for(
        lambda: "node-2: upgrade-required: someone else" in policy_notes(cluster), "the cordon to be named"
    )
    wait_for(lambda: "node-1: upgrade-required: maxUnavailable" in policy_notes(cluster), "node-1 to wait")
    assert "T4" in pods.exec("idle", "nvidia-smi", "-L")

    spared = aliquot_node(cluster, "drain", "node-1", "--timeout=1")
    assert spared.returncode == 1 and f"{pods.namespace}/idle has no controller" in spared.stderr
    assert "deletionTimestamp" not in pods.get("idle")["metadata"]
    drained = [json.loads(aliquot_node(cluster, "drain", node, "--force", "--json").stdout) for node in BOTH]
    assert [(each["ok"], each["evicted"]) for each in drained] == [
        (True, [f"{pods.namespace}/idle"]),
        (True, []),
    ]
    wait_applied(cluster, "driver", "2/2")
    for node in BOTH:
        assert cluster.on(node, "test", "-e", "/dev/nvidia0", check=False).returncode == 1
    resumed = [json.loads(aliquot_node(cluster, "resume", node, "--json").stdout) for node in BOTH]
    assert [(each["ok"], each["cordoned"]) for each in resumed] == [(True, False), (True, True)]
    cluster.patch(NODES, "node-2", {"spec": {"unschedulable": None}})


def test_driver_containers_start_and_a_bad_image_stops_at_the_first_node(cluster, pods, tmp_path):
    labels = cluster.labels("node-1")
    system = "".join(
        labels[f"feature.node.kubernetes.io/system-os_release.{key}"] for key in ("ID", "VERSION_ID")
    )
    for version in (OLD, NEW):
        files = {
            "/usr/local/bin/nvidia-driver": (PROGRAMS / "nvidia-driver").read_text(),
            "/driver-version": version,
        }
        lay_out(tmp_path / version, files)
        cluster.dev("image", f"localhost/driver:{version}-{system}", tmp_path / version, FROM="aliquot")

    def want_image(version):
        driver = {"enabled": True, "repository": "localhost", "imagePullPolicy": "Never", "version": version}
        cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": {"driver": driver}})

    want_image(OLD)
    wait_serving(cluster, OLD)
    assert "Test PASSED" in pods.run("cuda", VECTOR_ADD)
    pod = cluster.list(PODS, cluster.namespace, "app=nvidia-driver-daemonset")[0]["metadata"]["name"]
    assert pod.rpartition("-")[0] == "nvidia-driver-daemonset"
    assert OLD in cluster.kubectl("exec", "-n", cluster.namespace, pod, "--", "nvidia-smi")

    with one_node_always_serves(cluster):
        want_image("999.1")
        wait_for(lambda: "has stopped, because it failed on node-1" in policy_notes(cluster), "the stop")
        assert "ErrImageNeverPull" in policy_notes(cluster)
        assert serving_versions(cluster) == {"node-2": OLD}
        want_image(NEW)
        wait_serving(cluster, NEW)


def test_uninstalling_and_a_new_install_leave_the_driver_under_a_running_pod(cluster, pods):
    def drivers():
        listed = cluster.list(PODS, cluster.namespace, "app=nvidia-driver-daemonset")
        return {pod["spec"]["nodeName"]: pod["metadata"]["uid"] for pod in listed}

    def judged():
        """The controller puts the state right, which shows that it has judged the node as it is now."""
        cluster.label("node-1", {STATE_LABEL: "upgrade-required"})
        wait_for(lambda: cluster.labels("node-1")[STATE_LABEL] == "upgrade-done", "a decision")

    pods.create("user", node="node-1")
    pods.wait("user")
    pods.give_controller("user")
    kept = {"node-1": drivers()["node-1"]}
    driver = cluster.get(CLUSTER_POLICIES, POLICY)["spec"]["driver"]
    cluster.helm("uninstall", "aliquot", "--timeout", "200s")
    wait_until_equal(drivers, kept, "only the idle node's driver to go")
    assert any(f"{pods.namespace}/user" in message for message in cluster.events("node-1"))
    assert "T4" in pods.exec("user", "nvidia-smi", "-L")

    cluster.dev("chart", "--wait", "--set=global.imagePullSecrets[0]=new")
    wait_for(lambda: cluster.gpu_node("node-1")["ready"], "node-1 to be ready")
    judged()
    cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": {"driver": driver}})
    wait_serving(cluster, NEW)
    judged()
    assert drivers().items() >= kept.items()
    assert "deletionTimestamp" not in pods.get("user")["metadata"]


def test_a_node_for_virtual_machines_runs_no_driver_container(cluster):
    def nodes():
        return {
            pod["spec"]["nodeName"]
            for pod in cluster.list(PODS, cluster.namespace, "app=nvidia-driver-daemonset")
        }

    cluster.label("node-2", {WORKLOAD_LABEL: "vm-passthrough"})
    wait_until_equal(nodes, {"node-1"}, "the driver's pod to go")
    cluster.label("node-2", {WORKLOAD_LABEL: None})
    wait_serving(cluster, NEW)


def test_driver_pods_outlast_a_spell_without_nfds_labels(cluster):
    def drivers():
        listed = cluster.list(PODS, cluster.namespace, "app=nvidia-driver-daemonset")
        running = {pod["metadata"]["uid"] for pod in listed if "deletionTimestamp" not in pod["metadata"]}
        return running, [cluster.labels(node).get(POOL_LABEL) for node in BOTH]

    before = drivers()
    nfd = Kind("nfd.k8s-sigs.io/v1alpha1", "NodeFeature", "nodefeatures")
    cluster.create(CRDS, foreign_crd(nfd))
    for node in BOTH:
        wait_for(lambda node=node: "Feature Discovery" in str(cluster.gpu_node(node)), "NFD to be noticed")
        lost = dict.fromkeys(key for key in cluster.labels(node) if key.startswith("feature.node."))
        # The controller puts the state right, which shows that it has judged the node as it is now.
        cluster.label(node, lost | {STATE_LABEL: "upgrade-required"})
        wait_for(lambda node=node: cluster.labels(node)[STATE_LABEL] == "upgrade-done", "a decision")
        assert lost and not lost.keys() & cluster.labels(node).keys()
    assert drivers() == before
    cluster.delete(CRDS, nfd.crd_name)
    wait_for(lambda: all(lost.keys() & cluster.labels(node).keys() for node in BOTH), "the labels' return")
    assert drivers() == before


def test_an_item_takes_over_from_the_driver_container_except_on_a_skipped_node(cluster):
    cluster.label("node-2", {SKIP_LABEL: "true"})
    want_driver(cluster, version=OLD)
    wait_until_equal(lambda: serving_versions(cluster), {"node-1": OLD, "node-2": NEW}, "the take-over")
    wait_for(lambda: SKIP_LABEL in wait_applied(cluster, "driver", "1/2")["message"], "the cause")
    driver_pods = cluster.list(PODS, cluster.namespace, "app=nvidia-driver-daemonset")
    assert [pod["spec"]["nodeName"] for pod in driver_pods] == ["node-2"]


def test_a_node_with_a_driver_of_its_own_gets_no_driver_container(cluster):
    cluster.delete(NODE_CONFIG_ITEMS, "driver")
    # No item asks anything of node-2 any more. Once it says so, the controller has judged both without one.
    wait_for(lambda: cluster.labels("node-2")[STATE_LABEL] == "upgrade-done", "a decision")
    assert [POOL_LABEL in cluster.labels(node) for node in BOTH] == [False, True]
    assert serving_versions(cluster) == {"node-1": OLD, "node-2": NEW}


def test_an_nvidia_driver_gives_its_pool_another_version(cluster):
    cluster.patch(CLUSTER_POLICIES, POLICY, {"spec": {"driver": {"useNvidiaDriverCRD": True}}})
    wait_for(lambda: "node-2: its driver is left as it is" in policy_notes(cluster), "a note")
    spec = {"repository": "localhost", "imagePullPolicy": "Never", "version": OLD, "usePrecompiled": False}
    pool = {
        "metadata": {"name": "older"},
        "spec": spec | {"nodeSelector": {"kubernetes.io/hostname": "node-2"}},
    }
    wait_for(lambda: cluster.create(NVIDIA_DRIVERS, pool), "the kind to be installed")
    cluster.label("node-2", {SKIP_LABEL: None})
    wait_for(lambda: serving_versions(cluster).get("node-2") == OLD, "the pool's driver")
    ready = {"state": "ready", "message": "1 node(s) run it", "ignoredFields": ["usePrecompiled"]}
    wait_until_equal(lambda: cluster.get(NVIDIA_DRIVERS, "older")["status"], ready, "the pool's status")


def test_the_chart_switches_items_and_the_change_of_cdi_off(cluster):
    cluster.dev("chart", "--reuse-values", "--set=nodeSetup.items=false,nodeSetup.turnCDIOn=false")
    for pod in cluster.our_pods("agent"):
        cluster.delete(PODS, pod["metadata"]["name"], cluster.namespace)
    cluster.kubectl("rollout", "status", "--namespace", cluster.namespace, "daemonset/aliquot-agent")
    cluster.create(NODE_CONFIG_ITEMS, manifest("off", kernelmodules=[{"name": "off", "blacklist": True}]))
    cluster.on("node-1", "sed", "-i", "s/enable_cdi = true/enable_cdi = false/", CONFIG)
    cluster.kill("containerd", "node-1")
    wait_for(lambda: "items are switched off" in item_status(cluster, "off")["message"], "the status")
    wait_for(lambda: "CDI is off" in cluster.gpu_node("node-1")["summary"], "CDI to be missed")
    # A drain ends only once the agent has made a whole pass over the node's set-up.
    assert json.loads(aliquot_node(cluster, "drain", "node-1", "--json").stdout)["ok"]
    assert "enable_cdi = false" in cluster.on("node-1", "cat", CONFIG)
    assert cluster.on("node-1", "test", "-e", "/etc/modprobe.d/aliquot-off.conf", check=False).returncode == 1


def test_only_cluster_admins_may_write_items(cluster):
    role = {"apiGroups": ["node.shturval.tech"], "resources": ["*"], "verbs": ["*"]}
    roles = Kind("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles")
    cluster.create(roles, {"metadata": {"name": "operator"}, "rules": [role]})
    cluster.kubectl("create", "clusterrolebinding", "operator", "--clusterrole=operator", "--user=operator")
    attempt = ("create", "--as=operator", "--validate=false", "--filename=-")
    item = json.dumps(manifest("mine"))
    wait_for(
        lambda: "only a cluster admin" in cluster.kubectl(*attempt, stdin=item, check=False).stderr,
        "a refusal",
    )
    assert cluster.find(NODE_CONFIG_ITEMS, "mine") is None
