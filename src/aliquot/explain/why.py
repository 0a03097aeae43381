"""`aliquot why`: why a pod waits, node by node. The structs are its JSON output."""

import re
from collections.abc import Iterator

import msgspec

from aliquot.api.dialects.gangs import read_gang
from aliquot.api.dialects.hami import SHARE_RESOURCES, read_request
from aliquot.api.dialects.nvidia_runtime import missing_request
from aliquot.api.labels import NVIDIA
from aliquot.api.pods import Pod, read_pod
from aliquot.api.requests import PodRequest, describe_request
from aliquot.api.selectors import selects, tolerates
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.room import DeviceState
from aliquot.explain.problems import cluster_problems, node_problems, pod_faults, withheld_devices
from aliquot.explain.snapshot import ClusterSnapshot
from aliquot.explain.status import ResourceUse, resource_use, room_on
from aliquot.explain.teams import placed_notes, waiting_notes
from aliquot.kube.kinds import Object
from aliquot.placement.nodes import Node
from aliquot.scheduler import candidates
from aliquot.scheduler.info import PodInfo, read_pod_info
from aliquot.scheduler.settings import SCHEDULER_NAME

_CORDON = "node.kubernetes.io/unschedulable"
_STRANDED = (
    "The kubelet could not give it GPUs, as happens after a reboot or while the agent restarts, "
    "and does not try again: delete the pod. A Deployment or Job replaces it."
)


class NodeVerdict(msgspec.Struct):
    """Whether one node can take the pod. It fits exactly if there are no `reasons`."""

    node: str
    fits: bool
    reasons: list[str]
    would_fit: str
    """What the node could take instead, if it is the cards that do not fit."""
    notes: list[str] = []
    """What else is wrong with the node."""


class Explanation(msgspec.Struct):
    """`summary` completes a sentence that starts with the pod's name. Only a waiting pod has `nodes`."""

    pod: str
    waiting: bool
    summary: str
    asks: list[str] = []
    notes: list[str] = []
    nodes: list[NodeVerdict] = []


def explain(snapshot: ClusterSnapshot, manifest: Object) -> Explanation:
    pod = read_pod(manifest)
    info = read_pod_info(pod, snapshot.defaults)
    found = Explanation(info.key, waiting=pod.status.phase == "Pending", summary="")
    found.asks = describe_request(info.request) if info.request else []
    claimed, wants_gpus = snapshot.claims.requests(info.key), snapshot.claims.uses_gpus(pod)
    found.asks += [f"Claim {key} asks for {request.describe()}." for key, request in claimed]
    if found.waiting:
        found.notes = [*_grants(info), *_notes(snapshot, manifest, pod, info)]
    else:
        found.notes = [*_grants(info), *filter(None, [manifest["status"].get("message")])]
        if manifest["status"].get("reason") == "UnexpectedAdmissionError" and _gpu_resources(pod):
            found.notes.append(_STRANDED)
    if not wants_gpus and (advice := missing_request(manifest)):
        found.notes.append(f"{advice}.")
    found.notes += placed_notes(pod)
    if wants_gpus and not pod.finished:
        found.notes += _problems(snapshot, info)
    if not found.waiting:
        where = f" on {info.node}" if info.node else ""
        found.summary = f"is not waiting: it is {pod.status.phase}{where}"
    elif info.node and not (info.awaits_grant and snapshot.cache.fleet.get(info.node)):
        found.summary = f"is placed on {info.node}, and has not started yet"
        if wants_gpus and (status := snapshot.cache.gpu_nodes.get(info.node)):
            causes = (*withheld_devices(snapshot, info.node), *status.notes)
            found.notes += [f"On {info.node}, {cause}." for cause in causes]
    elif info.node:
        found.summary = f"was put on {info.node} by another scheduler, and waits there for a grant"
        found.nodes = [_verdict(info.node, [], snapshot, pod, info)]
    elif missing := snapshot.claims.missing(info.key):
        found.summary = f"names the claim {missing[0]}, which does not exist or which you may not read"
    elif not wants_gpus:
        found.summary = "asks for no GPU, so something else holds it up"
    elif not snapshot.whole_cluster:
        found.summary = "has not been placed yet"
        found.notes += [*_kept(snapshot, info), "You may not read the cluster's nodes, so none is listed."]
    else:
        found.nodes = [
            _verdict(name, list(_node_obstacles(snapshot, name, manifest["spec"], info)), snapshot, pod, info)
            for name in sorted(snapshot.cache.gpu_nodes.keys() & snapshot.nodes.keys())
        ]
        fitting = sum(verdict.fits for verdict in found.nodes)
        outcome = "and has not been placed yet"
        if any(request.selective for _, request in claimed):
            outcome = "but perhaps not on a device that its claim selects"
        elif info.gang:
            outcome = "but waits for its gang"
        found.summary = f"has room on {fitting} node(s), {outcome}" if fitting else "fits no node"
        found.notes += _kept(snapshot, info)
    return found


def _kept(snapshot: ClusterSnapshot, info: PodInfo) -> Iterator[str]:
    if (kept := snapshot.cache.nominated.get(info.uid)) and info.gang:
        yield f"Room on {kept.node} is kept for it, and is used once all of its gang has room."
    elif kept:
        yield f"It has preempted other pods, and their room on {kept.node} is kept for it."


def _gpu_resources(pod: Pod) -> set[str]:
    return {name for name in pod.limited_resources if name.startswith(NVIDIA)}


def _problems(snapshot: ClusterSnapshot, info: PodInfo) -> Iterator[str]:
    yield from cluster_problems(snapshot)
    if info.node:
        yield from (f"{fault[0].upper()}{fault[1:]}." for fault in pod_faults(snapshot, info))
        yield from (f"On {info.node}, {problem}." for problem in node_problems(snapshot, info.node))


def _grants(info: PodInfo) -> Iterator[str]:
    for container, shares in info.shares.items():
        for uuid, share in shares.items():
            limit = f" (with a limit of {share.most_memory // MIB} MiB)"
            size = (
                f"{share.memory_request // MIB} MiB{limit * bool(share.swappable)} and {share.compute} cores"
            )
            yield f"Container {container} has {size} of {uuid}."


def _notes(snapshot: ClusterSnapshot, manifest: Object, pod: Pod, info: PodInfo) -> Iterator[str]:
    status = manifest["status"]
    try:
        read_request(pod, snapshot.defaults)
        read_gang(pod)
    except InputError as error:
        yield f"Its request is faulty: {error}."
    if gates := manifest["spec"].get("schedulingGates"):
        yield f"It is held by the scheduling gate {gates[0]['name']}."
    if info.request and not info.request.bare and not info.node:
        if pod.spec.scheduler_name != SCHEDULER_NAME:
            yield f"Its scheduler is {pod.spec.scheduler_name}, which does not see single cards."
        if snapshot.whole_cluster and not any(snapshot.cache.fleet):
            yield "No node offers fractional GPUs: set the chart's sharing.mode=fractional."
    if info.request and not info.shares:
        yield from waiting_notes(snapshot, info)
    yield from (f"It had the warning: {message}" for message in snapshot.warnings)
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("message"):
            said = re.split(" no new claims| preemption:", condition["message"])[0]
            yield f"The scheduler last said: {said}"
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if waiting := container["state"].get("waiting"):
            yield f"Container {container['name']}: {waiting.get('message') or waiting.get('reason')}"


def _node_obstacles(snapshot: ClusterSnapshot, name: str, spec: Object, info: PodInfo) -> Iterator[str]:
    """The commonest of the scheduler's own rules. Volumes and affinity between pods are left to it."""
    node = snapshot.nodes[name]
    labels = node["metadata"].get("labels", {})
    for key, value in spec.get("nodeSelector", {}).items():
        if labels.get(key) != value:
            yield f"the node lacks the label {key}={value}"
    required = (
        spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    )
    if required and not any(
        selects(term, labels)
        and selects({"matchExpressions": term.get("matchFields", ())}, {"metadata.name": name})
        for term in required["nodeSelectorTerms"]
    ):
        yield "the node does not match the pod's node affinity"
    for taint in node.get("spec", {}).get("taints", ()):
        tolerated = any(tolerates(toleration, taint) for toleration in spec.get("tolerations", ()))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            key = taint["key"]
            yield "the node is cordoned" if key == _CORDON else f"the pod does not tolerate the taint {key}"
    allocatable, others = snapshot.cache.nodes[name], snapshot.cache.pods_on(name)
    cpu = max(allocatable.cpu_milli - sum(pod.cpu_milli for pod in others), 0)
    memory = max(allocatable.host_memory_mib - sum(pod.host_memory_mib for pod in others), 0)
    if info.cpu_milli > cpu:
        yield f"the node has {cpu / 1000:g} CPUs left, and the pod asks for {info.cpu_milli / 1000:g}"
    if info.host_memory_mib > memory:
        yield f"the node has {memory} MiB of host memory left, and the pod asks for {info.host_memory_mib}"


def _verdict(
    name: str, reasons: list[str], snapshot: ClusterSnapshot, pod: Pod, info: PodInfo
) -> NodeVerdict:
    cache, would_fit = snapshot.cache, ""
    with cache.as_seen_by(info):
        node, ahead = cache.fleet.get(name), cache.nominated_on(name)
    if not cache.gpu_nodes[name].ready:
        reasons.append(f"the node is not ready: {cache.gpu_nodes[name].summary}")
    elif info.request and not candidates.feasible(cache, info, [name]):
        reasons.append(candidates.reasons(cache, info, [name])[name].singular)
        would_fit = _would_fit(node, info.request) if node else ""
    elif not info.node:
        gpus = cache.gpu_nodes[name].gpus
        if lacking := list(dict.fromkeys(snapshot.claims.obstacles(info.key, name, gpus))):
            would_fit = _most_room([snapshot.claims.device_state(name, gpu) for gpu in gpus if gpu.device], 1)
            reasons += lacking
        for resource in sorted(_gpu_resources(pod) - set(SHARE_RESOURCES)):
            have, wanted = resource_use(snapshot, name, resource), pod.requested(resource)
            if wanted > have.offered - have.taken:
                reasons.append(_too_few(snapshot, name, have, int(wanted)))
    notes = [] if info.node else [*node_problems(snapshot, name)]
    if reasons:
        notes += [] if info.node else withheld_devices(snapshot, name)
        if would_fit and node and any(card.booked.headroom for card in node.cards):
            notes.append("room on it is kept for its pods' memory limits, which `aliquot status` shows")
        for each in ahead:
            cause = "waits with its gang" if each.gang else "has preempted other pods"
            notes.append(f"room on it is kept for {each.key}, which {cause}")
    return NodeVerdict(name, not reasons, reasons, would_fit, notes)


def _too_few(snapshot: ClusterSnapshot, name: str, use: ResourceUse, wanted: int) -> str:
    if use.offered:
        free = max(use.offered - use.taken, 0)
        return f"{free} of its {use.offered} {use.resource} are free, and the pod asks for {wanted}"
    offered = {resource for gpu in snapshot.cache.gpu_nodes[name].gpus for resource in gpu.resources}
    others = ", ".join(sorted(offered - {use.resource}))
    return f"the node offers no {use.resource}" + (f", only {others}" if others else "")


def _would_fit(node: Node, request: PodRequest) -> str:
    selector = request.selector
    accepted = [
        card for card in node.cards if selector.accepts_type(card.model) and selector.accepts_uuid(card.uuid)
    ]
    if not accepted:
        return f"a pod that accepts {' or '.join(sorted({card.model for card in node.cards}))}"
    return _most_room(accepted, max(asked.gpus for _, asked in request.containers))


def _most_room(cards: list[DeviceState], count: int) -> str:
    if not (rooms := sorted(filter(None, map(room_on, cards)), reverse=True)[:count]):
        return ""
    each = f" on each of {len(rooms)} GPUs" if len(rooms) > 1 else ""
    return f"up to {rooms[-1].memory_mib} MiB and {min(room.cores for room in rooms)} cores{each}"
