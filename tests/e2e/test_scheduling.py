"""The webhook, the real scheduler and the extender, on nodes that exist only in the API server."""

import json
import time

import pytest

from aliquot.api.gpunode import Offer
from aliquot.api.pod_grants import GRANT_ANNOTATION, HAMI_GRANT_ANNOTATION, read_grant
from aliquot.api.pods import read_pod
from aliquot.kube.kinds import (
    DISRUPTION_BUDGETS,
    MUTATING_WEBHOOKS,
    NODES,
    PODS,
    RESOURCE_QUOTAS,
    SECRETS,
    Kind,
)
from aliquot.scheduler.info import NOMINATION_ANNOTATION
from tests.e2e.cluster import Refused
from tests.e2e.examples import Example
from tests.e2e.stand_ins import SCHEDULED_THERE, StandIns
from tests.e2e.waiting import wait_for, wait_until_equal
from tests.e2e.workloads import Pods, container

PRIORITY_CLASSES = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")


class Jobs(Pods):
    def add(self, name, limits, **spec):
        limits = {
            key if "/" in key or key == "cpu" else f"nvidia.com/{key}": each for key, each in limits.items()
        }
        return self.create(
            name, limits=limits, **SCHEDULED_THERE | {"terminationGracePeriodSeconds": 600} | spec
        )

    def place(self, name, limits, **spec):
        self.add(name, limits, **spec)
        return self.cards(name)

    def cards(self, name):
        grant = wait_for(lambda: read_grant(read_pod(self.get(name))), f"a grant for {name}", interval=0.05)
        return [gpu.uuid.removeprefix("GPU-") for gpus in grant.containers.values() for gpu in gpus]

    def node(self, name):
        return wait_for(lambda: self.get(name)["spec"].get("nodeName"), f"a node for {name}", interval=0.05)

    def waits(self, name, reason):
        def refused():
            pod = self.get(name)
            assert "nodeName" not in pod["spec"]
            assert reason in " ".join(each.get("message", "") for each in pod["status"].get("conditions", ()))
            return True

        wait_for(refused, f"{name} to wait with {reason!r}", interval=0.05)

    def waiting(self):
        return [pod["metadata"]["name"] for pod in self.all() if "nodeName" not in pod["spec"]]

    def leaving(self):
        return {pod["metadata"]["name"] for pod in self.all() if "deletionTimestamp" in pod["metadata"]}

    def delete(self, *names):
        for name in names:
            self.cluster.delete(PODS, name, self.namespace, gracePeriodSeconds=0)


def on_card(uuid):
    return {"annotations": {"nvidia.com/use-gpuuuid": f"GPU-{uuid}"}}


@pytest.fixture
def nodes(cluster):
    with StandIns(cluster) as made:
        yield made


@pytest.fixture
def jobs(cluster, nodes):
    with Jobs(cluster) as made:
        yield made


@pytest.fixture
def urgent(cluster):
    cluster.create(PRIORITY_CLASSES, {"metadata": {"name": "test-urgent"}, "value": 1000})
    yield {"priorityClassName": "test-urgent"}
    cluster.delete(PRIORITY_CLASSES, "test-urgent")


def test_manifests_for_hami_and_nos_are_placed(nodes, jobs):
    nodes.add("big", memory=40960)
    for name, limits, mib in (("size", {"gpumem": "16Gi"}, 16384), ("nos", {"gpu-7gb": 1}, 7168)):
        jobs.place(name, limits, schedulerName="hami-scheduler")
        pod = read_pod(jobs.get(name))
        assert pod.spec.containers[0].resources.limits == {
            "nvidia.com/gpu": "1",
            "nvidia.com/gpumem": str(mib),
        }
        assert read_grant(pod).containers["main"][0].memory_mib == mib
    with pytest.raises(Refused, match="give 1 to 100"):
        jobs.add("bad", {"gpumem-percentage": 150})


def test_nobody_else_writes_a_grant(cluster, nodes, jobs):
    nodes.add("one", cards=1)
    jobs.place("held", {"gpumem": 1000})
    grant = jobs.get("held")["metadata"]["annotations"][GRANT_ANNOTATION]
    for value, subresource in ((grant.replace("1000", "9000"), ""), (None, ""), ("", "status")):
        with pytest.raises(Refused, match="only Aliquot's controller"):
            patch = {"metadata": {"annotations": {GRANT_ANNOTATION: value}}}
            cluster.patch(PODS, "held", patch, jobs.namespace, subresource)
    with pytest.raises(Refused, match="only Aliquot's controller"):
        jobs.add("no-gpu", {}, annotations={GRANT_ANNOTATION: ""})

    copied = dict.fromkeys((GRANT_ANNOTATION, NOMINATION_ANNOTATION), grant)
    jobs.add("copy", {"gpumem": 20000}, annotations=copied)
    assert not copied.keys() & jobs.get("copy")["metadata"].get("annotations", {}).keys()
    metadata = {"name": "copy", "annotations": {GRANT_ANNOTATION: grant}}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": "one"}}
    with pytest.raises(Refused, match="only Aliquot's controller"):
        cluster.call("POST", PODS.path("copy", jobs.namespace, "binding"), binding)

    here = ["--namespace", jobs.namespace]
    cluster.kubectl(*here, "create", "role", "user", "--verb=get,patch", "--resource=pods")
    cluster.kubectl(*here, "create", "rolebinding", "user", "--role=user", "--user=user")
    annotate = [*here, "--as=user", "annotate", "pod", "held"]
    wait_for(lambda: cluster.kubectl(*annotate, "note=fine"), "the role to hold")
    assert "only a scheduler" in cluster.kubectl(*annotate, f"{HAMI_GRANT_ANNOTATION}=x", check=False).stderr


def test_a_burst_fills_a_node_exactly(nodes, jobs):
    nodes.add("burst", cards=5, replicas=20)
    for index in range(52):
        jobs.add(f"p{index}", {"gpumem": 1600})

    def held():
        grants = filter(None, (read_grant(read_pod(pod)) for pod in jobs.all()))
        return sorted(grant.containers["main"][0].uuid for grant in grants)

    wait_until_equal(held, sorted([f"GPU-burst-{index}" for index in range(5)] * 10), "ten pods on each card")
    for pod in jobs.all():
        if "nodeName" not in pod["spec"]:
            jobs.waits(pod["metadata"]["name"], "no GPU with enough free memory")


def test_a_preferred_node_wins_over_better_packing(nodes, jobs):
    nodes.add("busy")
    nodes.add("idle")
    jobs.place("first", {"gpumem": 8000}, **on_card("busy-0"))
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["idle"]}]}
    prefers = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    packed = {"annotations": {"hami.io/node-scheduler-policy": "binpack"}}
    jobs.add("choosy", {"gpumem": 1000}, affinity={"nodeAffinity": prefers}, **packed)
    jobs.add("easy", {"gpumem": 1000}, **packed)
    assert (jobs.node("choosy"), jobs.node("easy")) == ("idle", "busy")


def test_a_node_that_asks_to_be_avoided_loses_despite_better_packing(cluster, nodes, jobs):
    nodes.add("busy")
    cluster.kubectl("taint", "node", "busy", "DeletionCandidateOfClusterAutoscaler=1:PreferNoSchedule")
    nodes.add("idle")
    jobs.place("first", {"gpumem": 8000}, **on_card("busy-0"))
    packed = {"annotations": {"hami.io/node-scheduler-policy": "binpack"}}
    only_hard_taints = [{"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")]
    jobs.add("heeding", {"gpumem": 1000}, tolerations=only_hard_taints, **packed)
    jobs.add("tolerant", {"gpumem": 1000}, **packed)
    assert (jobs.node("heeding"), jobs.node("tolerant")) == ("idle", "busy")


def test_a_bare_request_fits_every_kind_of_node(nodes, jobs):
    nodes.add("whole", cards=1, offer=Offer.WHOLE)
    nodes.add("sliced", cards=1, offer=Offer.TIME_SLICING, replicas=2)
    nodes.add("parts", cards=1)
    names = ["a", "b", "c", "d"]
    for name in names:
        assert jobs.add(name, {"gpu": 1})["spec"]["containers"][0]["resources"]["limits"] == {
            "nvidia.com/gpu": "1"
        }
    placed = {name: jobs.node(name) for name in names}
    assert sorted(placed.values()) == ["parts", "sliced", "sliced", "whole"]
    for name, node in placed.items():
        grant = read_grant(read_pod(jobs.get(name)))
        assert grant.containers["main"][0].whole if node == "parts" else grant is None
    jobs.add("share", {"gpumem": 100})
    jobs.waits("share", "1 node(s) have no GPU with enough free memory")


def race_for_room_for_three(jobs, limits, reason):
    for index in range(8):
        jobs.add(f"p{index}", limits)
    wait_for(lambda: len(jobs.waiting()) == 5, "three pods to be placed")
    for name in jobs.waiting():
        jobs.waits(name, reason)


def test_quota_holds_in_a_race_and_a_raise_is_noticed(cluster, nodes, jobs):
    nodes.add("a")
    nodes.add("b")
    Example(jobs, "quota.yaml").type()
    jobs.wait_for_quota({"nvidia.com/gpu": 2, "nvidia.com/gpumem": 13000})
    race_for_room_for_three(
        jobs, {"gpu": 2, "gpumem": 4096}, "needs 8192 of limits.nvidia.com/gpumem, with 0 of 24576 left"
    )
    raised = {"spec": {"hard": {"limits.nvidia.com/gpumem": "32Gi"}}}
    cluster.patch(RESOURCE_QUOTAS, "gpu-shares", raised, jobs.namespace)
    wait_for(lambda: len(jobs.waiting()) == 4, "a fourth pod to be placed")


def test_so_does_a_quota_on_cores(cluster, nodes, jobs):
    nodes.add("a")
    metadata = {"name": "cores", "namespace": jobs.namespace}
    hard = {"limits.nvidia.com/gpucores": "60"}
    cluster.create(RESOURCE_QUOTAS, {"metadata": metadata, "spec": {"hard": hard}})
    jobs.wait_for_quota({"nvidia.com/gpucores": 61, "nvidia.com/gpumem": 100})
    race_for_room_for_three(
        jobs, {"gpucores": 20, "gpumem": 100}, "needs 20 of limits.nvidia.com/gpucores, with 0 of 60 left"
    )


def test_sick_and_cordoned_cards_take_no_pod(cluster, nodes, jobs):
    nodes.add("ill", sick=[0])
    cluster.patch(NODES, "ill", {"metadata": {"annotations": {"hami.io/device-cordon": "GPU-ill-1"}}})
    nodes.add("other", cards=1, model="A100")  # once this shows, the controller has seen the cordon too
    jobs.add("job", {"gpumem": 1000}, annotations={"nvidia.com/nouse-gputype": "A100"})
    jobs.waits("job", "unhealthy or cordoned")
    nodes.report("ill")
    assert jobs.cards("job") == ["ill-0"]


def test_a_pod_from_another_scheduler_is_served_or_waits(cluster, nodes, jobs):
    nodes.add("direct")
    assert jobs.place("first", {"gpumem": 10000}, nodeName="direct") == ["direct-0"]
    assert jobs.place("second", {"gpumem": 10000}, nodeName="direct") == ["direct-1"]
    jobs.add("late-comer", {"gpumem": 10000}, nodeName="direct")
    wait_for(
        lambda: any("no GPU with enough free memory" in each for each in cluster.events("late-comer")), "why"
    )
    # A card has room for this, but the kubelet, which counts the waiting pod, would fail it for good.
    jobs.add("small", {"gpumem": 5000})
    jobs.waits("small", "for pods that wait there")
    jobs.delete("second")
    assert jobs.cards("late-comer") == ["direct-1"]
    assert jobs.cards("small")


def test_the_fewest_pods_are_evicted_and_the_room_is_kept(cluster, nodes, jobs, urgent):
    nodes.add("full", cards=3)
    for name, card, mib in (("a", 0, 3000), ("b", 0, 3000), ("c", 0, 3000), ("d", 1, 5000), ("e", 1, 5000)):
        jobs.place(name, {"gpumem": mib}, **on_card(f"full-{card}"))
    jobs.place("guarded", {"gpumem": 9000}, **on_card("full-2"))
    cluster.patch(PODS, "guarded", {"metadata": {"labels": {"app": "db"}}}, jobs.namespace)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    cluster.create(
        DISRUPTION_BUDGETS, {"metadata": {"name": "db", "namespace": jobs.namespace}, "spec": budget}
    )

    # 20000 MiB are free in total. One eviction would do, but for the disruption budget.
    jobs.add("urgent", {"gpumem": 14000}, **urgent)
    wait_until_equal(jobs.leaving, {"d", "e"}, "the two pods of one card to be evicted")
    jobs.add("opportunist", {"gpumem": 8000})
    jobs.delete("d")
    jobs.add("probe", {"gpumem": 8000})
    jobs.waits("probe", "no GPU with enough free memory")
    wait_for(lambda: jobs.get("urgent")["metadata"]["annotations"][NOMINATION_ANNOTATION], "the nomination")
    (shown,) = (
        each
        for each in json.loads(cluster.kubectl("aliquot", "status", "--json"))["nodes"]
        if each["name"] == "full"
    )
    card = shown["gpus"][1]
    assert (card["room"], [each["memory_mib"] for each in card["nominated"]]) == (None, [14000])
    with pytest.raises(Refused, match="only Aliquot's controller"):
        patch = {"metadata": {"annotations": {NOMINATION_ANNOTATION: None}}}
        cluster.patch(PODS, "urgent", patch, jobs.namespace)
    jobs.delete("e")
    assert jobs.cards("urgent") == ["full-1"]
    jobs.waits("opportunist", "no GPU with enough free memory")
    assert not jobs.leaving()


def test_eviction_for_cpu_happens_only_where_a_card_can_be_had(nodes, jobs, urgent):
    nodes.add("hopeless", cards=1, cpu="4")
    jobs.place("peer", {"gpumem": 12000}, **urgent)
    jobs.place("bystander", {"gpumem": 100, "cpu": 3})
    jobs.add("urgent", {"gpumem": 8000, "cpu": 2}, **urgent)
    jobs.waits("urgent", "Insufficient cpu")
    assert not jobs.leaving()
    jobs.delete("peer", "urgent")
    jobs.add("again", {"gpumem": 8000, "cpu": 2}, **urgent)
    wait_until_equal(jobs.leaving, {"bystander"}, "the scheduler's own eviction")
    jobs.delete("bystander")
    assert jobs.cards("again") == ["hopeless-0"]


def test_an_eviction_for_cpu_that_a_quota_held_back_follows_its_raise(cluster, nodes, jobs, urgent):
    nodes.add("busy", cards=1, cpu="4")
    nodes.heartbeat("busy")
    wait_for(lambda: not cluster.get(NODES, "busy")["spec"].get("taints"), "the node to count as ready")
    metadata = {"name": "memory", "namespace": jobs.namespace}
    cluster.create(
        RESOURCE_QUOTAS, {"metadata": metadata, "spec": {"hard": {"limits.nvidia.com/gpumem": "8Gi"}}}
    )
    jobs.wait_for_quota({"nvidia.com/gpumem": 9000})
    jobs.place("peer", {"gpumem": 6000}, **urgent)
    jobs.place("bystander", {"gpumem": 100, "cpu": 3})
    jobs.add("urgent", {"gpumem": 6000, "cpu": 2}, **urgent)
    jobs.waits("urgent", "Insufficient cpu")
    assert not jobs.leaving()
    # The kube-scheduler sees nothing of this.
    raised = {"spec": {"hard": {"limits.nvidia.com/gpumem": "16Gi"}}}
    cluster.patch(RESOURCE_QUOTAS, "memory", raised, jobs.namespace)

    def leaving():
        nodes.heartbeat("busy")
        return jobs.leaving()

    assert wait_for(leaving, "the scheduler's own eviction", interval=1) == {"bystander"}


@pytest.mark.parametrize(("on_whole", "on_parts"), [("a", "xy"), ("ab", "x")])
def test_room_is_made_on_one_kind_of_node_only(nodes, jobs, urgent, on_whole, on_parts):
    nodes.add("whole", cards=2, offer=Offer.WHOLE)
    for name in on_whole:
        jobs.add(name, {"gpu": 2 // len(on_whole)})
        jobs.node(name)
    nodes.add("parts")
    for name in on_parts:
        jobs.place(name, {"gpumem": 1000})
    jobs.add("urgent", {"gpu": 2}, **urgent)
    fewest = set(min(on_whole, on_parts, key=len))
    wait_until_equal(jobs.leaving, fewest, "one eviction")
    time.sleep(8)  # for the other side to act, if it were going to
    assert jobs.leaving() == fewest
    jobs.delete(*fewest)
    assert jobs.node("urgent") == ("whole" if fewest == {"a"} else "parts")


def test_a_restart_forgets_nothing_and_an_outage_stops_no_other_pod(cluster, nodes, jobs):
    nodes.add("moved")
    by_hami = {HAMI_GRANT_ANNOTATION: "GPU-moved-0,NVIDIA,12000,0:;", "hami.io/vgpu-node": "moved"}
    jobs.add("old", {"gpumem": 12000}, nodeName="moved", annotations=by_hami)
    assert jobs.place("slow", {"gpumem": 12000}, **on_card("moved-1")) == ["moved-1"]
    cluster.delete(PODS, "slow", jobs.namespace)

    killed = cluster.ready_pod("controller")["status"]["containerStatuses"][0]["containerID"]
    cluster.kill("controller")
    jobs.add("no-gpu", {})
    jobs.add("bare", {"gpu": 1}, schedulerName="nobody")

    def restarted():
        status = cluster.ready_pod("controller")["status"]["containerStatuses"][0]
        return status["containerID"] != killed

    wait_for(restarted, "a new controller")
    wait_for(lambda: jobs.add("new", {"gpumem": 12000}), "the webhook")
    jobs.waits("new", "no GPU with enough free memory")
    jobs.delete("slow")
    assert jobs.cards("new") == ["moved-1"]


def test_the_certificate_rotates_without_a_failed_call(cluster, jobs):
    def data():
        return cluster.get(SECRETS, "aliquot-webhook", cluster.namespace)["data"]

    def bundles():
        hooks = cluster.get(MUTATING_WEBHOOKS, "aliquot-webhook")["webhooks"]
        return {hook["clientConfig"]["caBundle"] for hook in hooks}

    before = data()
    cluster.patch(SECRETS, "aliquot-webhook", {"data": {"tls.crt": None}}, cluster.namespace)

    def rotated():
        pod = {
            "metadata": {"name": "dry"},
            "spec": {"containers": [container(limits={"nvidia.com/gpumem": 1})]},
        }
        try:
            cluster.call("POST", PODS.path(namespace=jobs.namespace), pod, dryRun="All")
        except Refused as refusal:
            pytest.fail(str(refusal))
        return (now := data()).get("tls.crt") == before["next.crt"] and bundles() == {now["ca.crt"]}

    wait_for(rotated, "the next certificate to take over", interval=0.05)
    assert rotated()
