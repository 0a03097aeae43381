"""Placeholder pods, which tell a node autoscaler that a pod needs a new node. Pure.

An autoscaler compares a pod's requests with each node's totals. It adds no node for a pod that fits a total
but no card, nor for one that asks for a resource that no node lists, such as a percentage. A placeholder
asks for the same in totals, and refuses the nodes that are in use. No scheduler ever places it.
"""

import hashlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

import msgspec

from aliquot.api.dialects.hami import CORES, MEMORY, MEMORY_PERCENT, PRIORITY
from aliquot.api.labels import TIMESTAMP
from aliquot.api.pods import read_pod
from aliquot.api.quotas import peak_over
from aliquot.api.requests import GPUS, Defaults, PodRequest
from aliquot.core.quantities import MIB
from aliquot.core.shares import Amount
from aliquot.kube.kinds import Object
from aliquot.placement.nodes import Node
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.info import PodInfo, capacity_of, read_pod_info
from aliquot.scheduler.reasons import Unschedulable

LABEL = "aliquot.dev/placeholder"
FOR_ANNOTATION = "aliquot.dev/placeholder-for"
MOST = 100
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
NODE_KEYS = {"cluster-autoscaler": "kubernetes.io/hostname", "karpenter": TIMESTAMP}
"""The label that tells a node from the autoscaler's picture of a new one.

Cluster Autoscaler copies every other label from a running node, and Karpenter ignores a pod that names hosts.
"""
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_COPIED = ("nodeSelector", "tolerations", "priorityClassName")


@dataclass(frozen=True)
class Waiting:
    """A pod that the scheduler has refused."""

    pod: PodInfo
    created: str
    unlisted: bool
    """Whether it asks for a resource that no node lists."""
    where: Object
    """The fields of its spec that choose nodes."""


def read_waiting(manifest: Object, defaults: Defaults) -> Waiting | None:
    conditions = manifest.get("status", {}).get("conditions") or ()
    if not any(each.get("reason") == "Unschedulable" for each in conditions):
        return None
    pod, spec = read_pod(manifest), manifest["spec"]
    info = read_pod_info(pod, defaults)
    # No new node has a card that the pod names.
    if info.request is None or info.terminating or info.request.selector.uuids:
        return None
    unlisted = any(each.asked(name) for each in pod.all_containers for name in (MEMORY_PERCENT, PRIORITY))
    where = {key: spec[key] for key in (*_COPIED, "affinity") if spec.get(key)}
    return Waiting(info, manifest["metadata"].get("creationTimestamp", ""), unlisted, where)


def placeholders(
    waiting: Iterable[Waiting],
    candidates: Mapping[str, Set[str]],
    cache: Cache,
    labels: Mapping[str, Mapping[str, str]],
    autoscaler: str,
) -> dict[str, Object]:
    """The pods that should exist, by name. A name changes with the pod's spec.

    `candidates` has, by UID, the nodes that passed Kubernetes' own filters, and `labels` each node's labels.
    """
    nodes = {node.name: node for node in cache.fleet}
    free: dict[str, Amount] = {}
    unfit_for: dict[PodRequest, set[str]] = {}
    key = NODE_KEYS[autoscaler]
    # An empty node is not refused. If the pod does not go there either, another like it would be no help.
    in_use = {name for name, node in nodes.items() if any(card.booked.tenants for card in node.cards)}
    refused, wanted = _not_in(key, in_use, labels), dict[str, Object]()
    smallest = min((card.memory for node in nodes.values() for card in node.cards), default=0)
    all_fractional = bool(nodes) and cache.gpu_nodes.keys() <= nodes.keys()

    def seems_to_fit(pod: PodInfo, among: Set[str]) -> bool:
        """Each pod takes its part of the totals, as in the autoscaler, which sees to the rest by itself."""
        for name in sorted(candidates.get(pod.uid, frozenset()) & among):
            if name not in free:
                taken = sum((other.kubelet_requests for other in cache.pods_on(name)), Amount())
                free[name] = capacity_of(nodes[name]) - taken
            if pod.kubelet_requests.within(free[name]):
                free[name] -= pod.kubelet_requests
                return True
        return False

    for each in sorted(waiting, key=lambda each: (-each.pod.priority, each.created, each.pod.uid)):
        pod, request = each.pod, each.pod.request
        if len(wanted) == MOST:
            break
        if request is None or not _needs_a_node(pod, cache):
            continue
        if request not in unfit_for:
            unfit_for[request] = {name for name, node in nodes.items() if not _could_hold(node, request)}
        unfit = unfit_for[request]
        if each.unlisted or seems_to_fit(pod, in_use | unfit):
            totals = _totals(request, smallest, in_cores=all_fractional or not request.bare)
            manifest = _manifest(each, totals, refused + _not_in(INSTANCE_TYPE, unfit, labels))
            wanted[manifest["metadata"]["name"]] = manifest
    return wanted


def _needs_a_node(pod: PodInfo, cache: Cache) -> bool:
    try:
        cache.within_quota(pod)
    except Unschedulable:
        return False
    # The room that is kept for a gang may be long in coming.
    return (bool(pod.gang) or pod.uid not in cache.nominated) and pod.uid not in cache.assumed


def _could_hold(node: Node, request: PodRequest) -> bool:
    """Whether the node has enough cards of a model and size that the pod takes, were they all free."""
    cards = [card for card in node.cards if request.selector.accepts_type(card.model)]
    return all(
        sum(card.memory >= asked.memory for card in cards) >= asked.gpus for _, asked in request.containers
    )


def _not_in(key: str, nodes: Iterable[str], labels: Mapping[str, Mapping[str, str]]) -> list[Object]:
    values = sorted({labels[name][key] for name in nodes if key in labels.get(name, {})})
    return [{"key": key, "operator": "NotIn", "values": values}] if values else []


def _totals(request: PodRequest, card_size: int, *, in_cores: bool) -> dict[str, str]:
    """Without `in_cores`, only the number of GPUs, which any kind of node offers."""
    amounts = {name: asked.amount_on(card_size) * asked.gpus for name, asked in request.containers}
    peak = peak_over(request.stages, amounts)
    totals = {GPUS: peak.tenants}
    if in_cores:
        totals |= {MEMORY: 0 if request.bare else peak.memory // MIB, CORES: peak.compute}
    return {name: str(total) for name, total in totals.items() if total}


def _manifest(waiting: Waiting, totals: dict[str, str], refusals: list[Object]) -> Object:
    pod = waiting.pod
    host = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.host_memory_mib}Mi"}
    container = {
        "name": "placeholder",
        "image": "placeholder",
        "imagePullPolicy": "Never",
        "resources": {"limits": totals, "requests": host | totals},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {key: waiting.where[key] for key in _COPIED if key in waiting.where} | {
        "schedulerName": "aliquot-placeholder",
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "affinity": _affinity(waiting.where.get("affinity", {}), pod.namespace, refusals),
        "containers": [container],
    }
    digest = hashlib.sha256(msgspec.json.encode([pod.uid, spec], order="sorted")).hexdigest()[:16]
    metadata = {
        "name": f"aliquot-placeholder-{digest}",
        "labels": {LABEL: "true", "hami.io/webhook": "ignore"},
        "annotations": {FOR_ANNOTATION: pod.key},
    }
    return {"metadata": metadata, "spec": spec}


def _affinity(own: Object, namespace: str, refusals: list[Object]) -> Object:
    """The pod's own demands, as they read from another namespace, with ours added to each alternative."""
    affinity: Object = {}
    terms = own.get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms") or []
    if refusals:
        terms = [
            term | {"matchExpressions": [*term.get("matchExpressions", ()), *refusals]}
            for term in terms or [{}]
        ]
    if terms:
        affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
    for kind in ("podAffinity", "podAntiAffinity"):
        if required := own.get(kind, {}).get(_REQUIRED):
            affinity[kind] = {_REQUIRED: [_from_elsewhere(term, namespace) for term in required]}
    return affinity


def _from_elsewhere(term: Object, namespace: str) -> Object:
    """The API server has already merged `matchLabelKeys` into the selector."""
    kept = {key: value for key, value in term.items() if not key.endswith("LabelKeys")}
    return kept if "namespaces" in kept or "namespaceSelector" in kept else kept | {"namespaces": [namespace]}
