"""What the scheduler keeps of each pod and node. A large cluster has very many, so these are small."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgspec

from aliquot.api.dialects.gangs import Gang, read_gang
from aliquot.api.dialects.hami import CORES, MEMORY, read_request, read_uuids
from aliquot.api.gpunode import GPUNodeStatus, Offer
from aliquot.api.pod_grants import VERSION, PodGrant, ResizeStep, read_grant
from aliquot.api.pods import Pod, parse_quantity
from aliquot.api.quotas import Traits, charge_of, peak_over, traits_of
from aliquot.api.requests import Defaults, PodRequest, host_request
from aliquot.api.resizes import OUTCOME_ANNOTATION, open_request
from aliquot.api.versions import decode_versioned
from aliquot.core.allocations import Isolation, Server, isolation_of
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.room import DeviceState
from aliquot.core.shares import Amount, PodShares, peak_amounts
from aliquot.kube.kinds import PODS, Object
from aliquot.placement.nodes import Node

T = TypeVar("T")
log = logging.getLogger(__name__)

CORDON_ANNOTATION = "hami.io/device-cordon"
NOMINATION_ANNOTATION = "aliquot.dev/nomination"
"""The grant that is kept for a waiting pod. It tells `status`, `why` and, for a gang, the next leader."""
_NO_SHARES: PodShares = {}
_PLAIN = Traits()


class PodInfo(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One pod, whether or not it asks for a GPU. It changes only when something changes for scheduling."""

    uid: str
    namespace: str
    name: str
    node: str
    priority: int
    cpu_milli: int
    host_memory_mib: int
    request: PodRequest | None = None
    kubelet_requests: Amount = Amount()
    """`gpumem` and `gpucores` as the kubelet adds them up, which ignores the number of GPUs."""
    shares: PodShares
    """Empty until the pod has a grant."""
    stages: tuple[tuple[str, ...], ...] = ()
    """The names of the containers that run at the same time."""
    grant_unreadable: bool = False
    pending: bool = False
    """Whether it asked for a GPU and had neither a grant nor started when it was read."""
    terminating: bool = False
    may_preempt: bool = True
    traits: Traits = _PLAIN
    gang: Gang | None = None
    group: str = ""
    """Its overlap group, as NAMESPACE/NAME."""
    created: float = 0
    """In seconds since 1970."""
    resize: str = ""
    """The ID of a resize that has been asked for or is under way."""
    resized: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def gang_key(self) -> str:
        """Empty for a pod of no gang."""
        return f"{self.namespace}/{self.gang.name}" if self.gang else ""

    @property
    def gpus(self) -> int:
        """Its `nvidia.com/gpu`, as the kubelet adds that up."""
        if self.request is None:
            return 0
        asked = dict(self.request.containers)
        return max(sum(asked[name].gpus for name in stage) for stage in self.request.stages)

    @property
    def charge(self) -> Amount:
        """What its shares count as against a quota."""
        totals = {name: sum(map(charge_of, own.values()), Amount()) for name, own in self.shares.items()}
        return peak_over(self.stages, totals)

    @property
    def reference(self) -> Object:
        return PODS.reference(self.name, self.namespace, self.uid)

    @property
    def awaits_grant(self) -> bool:
        """Only a pod that has not started can be given cards: any other uses whichever it was given."""
        return self.pending and not (self.shares or self.grant_unreadable or self.terminating)

    @property
    def amounts(self) -> dict[str, Amount]:
        """By UUID, the most that the pod holds at one time."""
        return peak_amounts(self.shares, self.stages) if self.shares else {}

    @property
    def kubelet_surplus(self) -> Amount:
        """What the kubelet counts for it beyond its shares. It goes by the spec, which no resize changes."""
        if not self.resized:
            return Amount()
        held, listed = sum(self.amounts.values(), Amount()), self.kubelet_requests
        return Amount(max(listed.memory - held.memory, 0), max(listed.compute - held.compute, 0))

    @property
    def servers(self) -> set[Server]:
        members = (own for own in self.shares.values() if isolation_of(own, self.group) is Isolation.MPS)
        return {Server(self.group, tuple(sorted(own))) for own in members}

    def grant(self, resize: ResizeStep | None = None) -> PodGrant:
        return PodGrant.of(self.uid, self.node, self.shares, resize, self.group.partition("/")[2])

    def encode_grant(self) -> str:
        return self.grant().encode()


Change = tuple[PodInfo, Amount]
"""A pod that is about to come or to go, and what that adds to the use of its quotas."""


class NodeInfo(NamedTuple):
    """What a Node object adds to its GPUNode. CPU and memory are what is allocatable."""

    cpu_milli: int = 0
    host_memory_mib: int = 0
    cordoned: frozenset[str] = frozenset()
    """The UUIDs of cards that take no new pod."""
    capacity: Amount | None = None
    """The `gpumem` and `gpucores` that its status shows, if any."""
    prefer_no_schedule: bool = False
    """Whether it has such a taint, as an autoscaler puts on a node that it means to remove."""


@lru_cache(maxsize=8192, typed=True)
def _interned(value: T) -> T:
    """One copy of a value that many pods have in common."""
    return value


@lru_cache(maxsize=8192)
def _interned_request(request: PodRequest) -> PodRequest:
    return replace(request, stages=_interned(request.stages))


def read_pod_info(pod: Pod, defaults: Defaults, *, strict: bool = False) -> PodInfo:
    """With `strict`, a faulty request raises InputError. Without it, the pod counts as asking for nothing."""
    request = grant = gang = None
    unreadable = False
    try:
        request = read_request(pod, defaults)
        gang = read_gang(pod)
    except InputError:
        if strict:
            raise
    try:
        grant = read_grant(pod)
    except InputError as error:
        log.warning("%s/%s: %s", pod.metadata.namespace, pod.metadata.name, error)
        unreadable = True
    stages, shares = request.stages if request else (), _NO_SHARES
    if grant:
        stages = tuple(pod.stages())
        shares = {
            sys.intern(name): {sys.intern(uuid): _interned(share) for uuid, share in by_uuid.items()}
            for name, by_uuid in grant.shares.items()
        }
    cpu_milli, host_memory_mib = (
        (request.cpu_milli, request.host_memory_mib) if request else host_request(pod)
    )
    listed = Amount(int(pod.requested(MEMORY)) * MIB, int(pod.requested(CORES))) if request else Amount()
    resize = (grant and grant.resize) or open_request(pod)
    return PodInfo(
        uid=pod.metadata.uid,
        namespace=sys.intern(pod.metadata.namespace),
        name=pod.metadata.name,
        node=sys.intern(pod.spec.node_name),
        priority=pod.spec.priority,
        cpu_milli=cpu_milli,
        host_memory_mib=host_memory_mib,
        request=request and _interned_request(request),
        kubelet_requests=_interned(listed),
        shares=shares,
        stages=_interned(stages),
        grant_unreadable=unreadable,
        pending=grant is None and request is not None and pod.status.phase in ("", "Pending"),
        terminating=pod.metadata.deletion_timestamp is not None,
        may_preempt=pod.spec.preemption_policy != "Never",
        traits=_interned(traits_of(pod)) if request or grant else _PLAIN,
        gang=gang,
        created=_seconds(pod.metadata.creation_timestamp) if request else 0,
        group=sys.intern(grant.group(pod) if grant else request.group if request else ""),
        resize=resize.id if resize else "",
        resized=OUTCOME_ANNOTATION in pod.metadata.annotations,
    )


def _seconds(timestamp: str | None) -> float:
    try:
        return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0
    except ValueError:
        return 0


def read_nomination(pod: Pod, defaults: Defaults) -> PodInfo | None:
    """The pod with the node and the shares that are kept for it, if it still waits for any."""
    text = pod.metadata.annotations.get(NOMINATION_ANNOTATION)
    if text is None or pod.spec.node_name or pod.metadata.deletion_timestamp:
        return None
    try:
        kept = decode_versioned(text, PodGrant, f"annotation {NOMINATION_ANNOTATION}", VERSION)
    except (InputError, msgspec.DecodeError):
        return None
    info = msgspec.structs.replace(read_pod_info(pod, defaults), node=kept.node, shares=kept.shares)
    return info if kept.pod == info.uid else None


def read_node_info(node: Object) -> NodeInfo:
    status = node.get("status", {})
    allocatable, capacity = status.get("allocatable", {}), status.get("capacity", {})
    cordoned = read_uuids(node["metadata"].get("annotations", {}).get(CORDON_ANNOTATION, ""))
    memory_mib, cores = (int(parse_quantity(capacity.get(name, 0))) for name in (MEMORY, CORES))
    return NodeInfo(
        int(parse_quantity(allocatable.get("cpu", 0)) * 1000),
        int(parse_quantity(allocatable.get("memory", 0)) / MIB),
        _interned(frozenset(cordoned)),
        Amount(memory_mib * MIB, cores) if MEMORY in capacity or CORES in capacity else None,
        any(taint["effect"] == "PreferNoSchedule" for taint in node.get("spec", {}).get("taints") or ()),
    )


def in_resources(amount: Amount) -> Mapping[str, int]:
    """By resource name, in the units that Kubernetes objects use."""
    return {MEMORY: amount.memory // MIB, CORES: amount.compute}


def capacity_of(node: Node) -> Amount:
    return Amount(sum(card.memory for card in node.cards), 100 * len(node.cards))


def fractional_devices(status: GPUNodeStatus, cordoned: frozenset[str] = frozenset()) -> list[DeviceState]:
    """The node's fractional GPUs, with nothing booked on them."""
    gpus = [gpu for gpu in status.gpus if gpu.offer is Offer.FRACTIONAL and gpu.memory_mib]

    def closed(uuid: str, healthy: bool) -> str:
        if not healthy:
            return "unhealthy"
        return "cordoned" if uuid in cordoned else "" if status.ready else "on a node that is not ready"

    return [
        DeviceState(
            gpu.uuid,
            sys.intern(gpu.model),
            (gpu.memory_mib or 0) * MIB,
            slots=gpu.replicas,
            numa=gpu.numa_node or 0,
            links=_interned(tuple(gpu.links.get(other.uuid, 0) for other in gpus)) if gpu.links else (),
            closed=closed(gpu.uuid, gpu.healthy),
            unmanaged_memory=gpu.ungranted_mib * MIB,
        )
        for gpu in gpus
    ]
