"""What `aliquot status`, `why` and `check` say."""

import msgspec
import pytest
from msgspec.structs import replace

from aliquot.api.gpunode import ConfigInUse, Offer
from aliquot.api.pod_grants import GRANT_ANNOTATION, HAMI_GRANT_ANNOTATION, PodGrant
from aliquot.cli.status import _print_gpu
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.shares import Share
from aliquot.documents import read_documents
from aliquot.explain import workloads
from aliquot.explain.snapshot import ClusterSnapshot, ReadyComponents, read_cluster
from aliquot.explain.status import ResourceUse, Room, overview
from aliquot.explain.why import explain
from aliquot.kube.errors import Forbidden
from aliquot.kube.kinds import DEPLOYMENTS, PODS
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.info import NOMINATION_ANNOTATION
from aliquot.scheduler.settings import VARIABLE, SchedulingSettings
from tests.e2e.stand_ins import gpu_status, node_manifest
from tests.pods import container, manifest


def pending(*containers, **rest):
    return manifest(*containers, schedulerName="aliquot-scheduler", **rest) | {"status": {"phase": "Pending"}}


@pytest.fixture
def snapshot():
    made = ClusterSnapshot(Cache(SchedulingSettings()))
    for name, gpus in {"parts": {"sick": [1]}, "whole": {"offer": Offer.WHOLE}}.items():
        status = gpu_status(name, **gpus)
        made.cache.on_gpu_node(name, None, status)
        made.add_node(node_manifest(name, status, cpu="8", labels={"generation": "3"}))
    by_hami = {HAMI_GRANT_ANNOTATION: "GPU-parts-0,NVIDIA,10000,30:;"}
    made.add_pod(manifest(container(mem=10000, cpu="6"), name="a", nodeName="parts", annotations=by_hami))
    on_whole = container(gpu=1)
    on_whole["resources"]["requests"] = on_whole["resources"]["limits"]
    made.add_pod(manifest(on_whole, name="b", nodeName="whole"))
    return made


def test_status(snapshot):
    snapshot.add_pod(pending(container(mem=9000), name="late"))
    snapshot.add_pod(pending(container(), name="no-gpu"))
    cluster = overview(snapshot)
    parts, whole = cluster.nodes
    assert (cluster.largest_share, cluster.waiting) == (Room(6000, 70), ["team/late"])
    assert [(gpu.problem, [each.pod for each in gpu.tenants]) for gpu in parts.gpus] == [
        ("", ["team/a"]),
        ("unhealthy", []),
    ]
    assert whole.resources == [ResourceUse("nvidia.com/gpu", offered=2, taken=1, pods={"team/b": 1})]


def test_status_and_why_account_for_the_room_that_a_memory_limit_takes(snapshot, capsys):
    grant = PodGrant.of(
        "uid-wide", "parts", {"main": {"GPU-parts-0": Share(1000 * MIB, swappable=3000 * MIB)}}
    )
    notes = {GRANT_ANNOTATION: grant.encode()}
    wide = manifest(container(mem=1000), name="wide", nodeName="parts", annotations=notes)
    snapshot.add_pod(wide := wide | {"status": {"phase": "Running"}})
    _print_gpu(overview(snapshot).nodes[0].gpus[0])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]] == [
        "1000 MiB team/wide [main], with a limit of 4000 MiB",
        "3000 MiB kept for memory limits",
    ]
    assert "has 1000 MiB (with a limit of 4000 MiB) and" in explain(snapshot, wide).notes[0]
    verdict = explain(snapshot, pending(container(mem=2001))).nodes[0]
    assert verdict.would_fit == "up to 2000 MiB and 70 cores"
    assert "kept for its pods' memory limits" in verdict.notes[-1]


def newer_than(generation):
    term = {"matchExpressions": [{"key": "generation", "operator": "Gt", "values": [str(generation)]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


@pytest.mark.parametrize(
    ("pod", "reasons"),
    [
        (pending(container(mem=6000), affinity=newer_than(2)), []),
        (
            pending(container(mem=6000), affinity=newer_than(3)),
            ["the node does not match the pod's node affinity"],
        ),
        (pending(container(mem=6001)), ["the node has no GPU with enough free memory"]),
        (pending(container(mem=1, cpu="4")), ["the node has 2 CPUs left, and the pod asks for 4"]),
    ],
)
def test_why(snapshot, pod, reasons):
    parts, whole = explain(snapshot, pod).nodes
    assert (parts.fits, parts.reasons) == (not reasons, reasons)
    assert whole.reasons[-1] == "the node does not offer fractional GPUs"


def test_why_names_taints_and_counts_whole_gpus(snapshot):
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("tolerated", "dedicated")]
    snapshot.nodes["whole"]["spec"] = {"taints": taints}
    two = container(gpu=2)
    two["resources"]["requests"] = two["resources"]["limits"]
    pod = pending(two, tolerations=[{"key": "tolerated", "operator": "Exists"}])
    assert explain(snapshot, pod).nodes[1].reasons == [
        "the pod does not tolerate the taint dedicated",
        "1 of its 2 nvidia.com/gpu are free, and the pod asks for 2",
    ]


@pytest.mark.parametrize("reason", ["UnexpectedAdmissionError", "Evicted"])
def test_why_knows_a_pod_that_the_kubelet_admitted_before_the_agent_was_up(snapshot, reason):
    status = {"phase": "Failed", "reason": reason, "message": "no healthy devices present"}
    notes = explain(snapshot, manifest(container(gpu=1), nodeName="whole") | {"status": status}).notes
    assert notes[0] == status["message"]
    assert ("delete the pod" in notes[-1]) == (reason == "UnexpectedAdmissionError")


def preempting(owner="uid-first"):
    kept = PodGrant.of(owner, "parts", {"main": {"GPU-parts-0": Share(4000 * MIB, 20)}})
    notes = {NOMINATION_ANNOTATION: kept.encode()}
    return pending(container(mem=4000, cores=20), name="first", priority=10, annotations=notes)


def test_status_does_not_show_room_that_is_kept_for_a_pod_as_free(snapshot):
    snapshot.add_pod(preempting())
    cluster = overview(snapshot)
    gpu = cluster.nodes[0].gpus[0]
    assert (cluster.largest_share, gpu.granted_mib, gpu.granted_cores) == (Room(2000, 50), 10000, 30)
    assert [(each.pod, each.memory_mib) for each in gpu.nominated] == [("team/first", 4000)]


@pytest.mark.parametrize("fault", ["copied", "deleted", "damaged"])
def test_a_void_nomination_keeps_no_room(snapshot, fault):
    pod = preempting("uid-other" if fault == "copied" else "uid-first")
    if fault == "deleted":
        pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    if fault == "damaged":
        pod["metadata"]["annotations"][NOMINATION_ANNOTATION] = "{"
    snapshot.add_pod(pod)
    assert overview(snapshot).largest_share == Room(6000, 70)


@pytest.mark.parametrize(("priority", "fits"), [(0, False), (10, False), (11, True)])
def test_why_names_the_pod_for_which_room_is_kept(snapshot, priority, fits):
    snapshot.add_pod(preempting())
    parts = explain(snapshot, pending(container(mem=3000), priority=priority)).nodes[0]
    assert (parts.fits, any("kept for team/first" in note for note in parts.notes)) == (fits, not fits)
    own = explain(snapshot, preempting())
    assert own.nodes[0].fits
    assert "on parts is kept for it" in own.notes[-1]


def our_pod(component, node, ready, namespace="aliquot"):
    labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": component}
    pod = manifest(container(), name=f"{component}-{node}", nodeName=node)
    pod["metadata"] |= {"labels": labels, "namespace": namespace}
    return pod | {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}}


def running(*containers, **rest):
    return manifest(*containers, **rest) | {"status": {"phase": "Running"}}


def change(snapshot, node, **fields):
    status = snapshot.cache.gpu_nodes[node]
    snapshot.cache.on_gpu_node(node, status, replace(status, **fields))


@pytest.mark.parametrize(
    ("ready", "namespace", "away"), [(True, "aliquot", False), (False, "aliquot", True), (True, "team", True)]
)
def test_both_say_when_our_own_pods_are_away(snapshot, ready, namespace, away):
    snapshot.components = ReadyComponents("aliquot")
    for component in ("controller", "agent"):
        snapshot.add_pod(our_pod(component, "parts", ready, namespace))
    cluster, why = overview(snapshot), explain(snapshot, pending(container(mem=100)))
    for notes in (cluster.notes, why.notes):
        assert any("controller is not ready" in note for note in notes) == away
    for notes in (cluster.nodes[0].notes, why.nodes[0].notes):
        assert any("agent is not ready" in note for note in notes) == away


def test_why_gives_the_agents_reasons_for_what_it_keeps_back(snapshot):
    problem = "it is offered as whole once these have ended: team/old"
    gpus = [
        msgspec.structs.replace(gpu, offer=Offer.NONE, problem=problem)
        for gpu in snapshot.cache.gpu_nodes["whole"].gpus
    ]
    change(snapshot, "whole", gpus=tuple(gpus), notes=("the room of team/x (deleted) is not free yet",))
    asking = container(gpu=9)
    asking["resources"]["requests"] = asking["resources"]["limits"]
    assert f"GPU 0 takes no new pod: {problem}" in explain(snapshot, pending(asking)).nodes[1].notes
    placed = explain(snapshot, pending(container(gpu=1), nodeName="whole"))
    assert "On whole, the room of team/x (deleted) is not free yet." in placed.notes


@pytest.mark.parametrize("may_list_deployments", [True, False])
async def test_the_charts_defaults_are_found_by_either_right(may_list_deployments):
    pod = our_pod("controller", "parts", ready=True)
    pod["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    pod["spec"]["containers"][0]["env"] = [{"name": VARIABLE, "value": '{"defaults": {"memoryMiB": 1234}}'}]
    deployment = {"metadata": pod["metadata"], "spec": {"template": {"spec": pod["spec"]}}}

    class Client:
        async def list(self, kind, selection=None):
            if kind == DEPLOYMENTS and not may_list_deployments:
                raise Forbidden("no")
            return {DEPLOYMENTS: [deployment], PODS: [pod]}.get(kind, [])

        async def pages(self, kind, selection):
            yield {"items": [pod]}

    snapshot = await read_cluster(Client())
    assert (snapshot.defaults.memory // MIB, snapshot.components) == (
        1234,
        ReadyComponents("aliquot", controller=True),
    )


def test_both_say_when_a_nodes_config_is_gone(snapshot):
    change(snapshot, "parts", config=ConfigInUse(key="shared", error="there is no ConfigMap mine"))
    said = "its config cannot be used (there is no ConfigMap mine), and until then it follows 'shared'"
    assert overview(snapshot).nodes[0].notes[0].startswith(said)
    assert explain(snapshot, pending(container(mem=100))).nodes[0].notes[0].startswith(said)
    assert said in explain(snapshot, running(container(gpu=1), nodeName="parts")).notes[0]


@pytest.mark.parametrize(
    ("uuid", "said"),
    [
        ("GPU-parts-0", []),
        ("GPU-parts-1", ["Its GPU 1 (GPU-parts-1) is not healthy: no reason is given."]),
        ("GPU-lost", ["Its GPU GPU-lost is no longer on the node."]),
    ],
)
def test_why_names_the_fault_of_a_running_pods_card(snapshot, uuid, said):
    grant = {HAMI_GRANT_ANNOTATION: f"{uuid},NVIDIA,100,0:;"}
    pod = running(container(mem=100), name="c", nodeName="parts", annotations=grant)
    snapshot.add_pod(pod)
    assert explain(snapshot, pod).notes[1:] == said
    assert any("team/c was granted" in note for note in overview(snapshot).nodes[0].notes) == ("lost" in uuid)


@pytest.mark.parametrize(("name", "count"), [("b", 1), ("bb", 0)])
def test_a_whole_gpus_fault_is_told_to_its_holder_only(snapshot, name, count):
    first, second = snapshot.cache.gpu_nodes["whole"].gpus
    faulty = replace(second, healthy=False, problem="XID 79, as under team/bb", affected_pods=("team/b",))
    change(snapshot, "whole", gpus=(first, faulty))
    notes = explain(snapshot, running(container(gpu=1), name=name, nodeName="whole")).notes
    assert ["XID 79" in note for note in notes] == [True] * count


DEPLOYMENT = """
kind: Deployment
spec:
  template:
    metadata: {creationTimestamp: null}
    spec:
      containers:
        - name: server
          resources: {limits: {cpu: 0.5, %s}}
"""


def checked(limits):
    (document,) = read_documents(DEPLOYMENT % limits, "app.yaml")
    return workloads.explain(document).summary, document.warnings


def test_check_reads_a_workload_as_the_webhook_would():
    assert checked("nvidia.com/gpumem: 1.5Gi, nvidia.com/gpucores: 25") == (
        ["Container server asks for 1536 MiB and at least 25 cores on one GPU."],
        [],
    )
    assert "write 8Gi" in checked("nvidia.com/gpumem: 8")[1][0]
    with pytest.raises(InputError, match=r"app.yaml:\d+: .*for part of a card"):
        checked("nvidia.com/gpu: 0.5")
    with pytest.raises(InputError, match="'4GB' is not a quantity"):
        checked("nvidia.com/gpumem: 4GB")
