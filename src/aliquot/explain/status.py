"""`aliquot status`: the cluster's GPUs, who holds them and what is left. The structs are its JSON output."""

from collections.abc import Iterator

import msgspec

from aliquot.api.gpunode import MigState, Offer, OfferedGPU
from aliquot.api.pods import parse_quantity
from aliquot.core.quantities import MIB
from aliquot.core.room import DeviceState, largest_amount
from aliquot.core.shares import Amount
from aliquot.explain.problems import cluster_problems, node_problems
from aliquot.explain.snapshot import ClusterSnapshot
from aliquot.maintenance.record import RECORD_ANNOTATION, read_node
from aliquot.scheduler.info import PodInfo


class Room(msgspec.Struct, frozen=True, order=True):
    """The largest share that one card can still take."""

    memory_mib: int
    cores: int


class Tenant(msgspec.Struct):
    """One container's or one claim's share of a GPU."""

    pod: str
    container: str
    memory_mib: int
    cores: int
    terminating: bool
    claim: str = ""
    """Set for a claim's share. `pod` then lists all pods that use it, and `container` is empty."""
    memory_limit_mib: int | None = None
    """Set for a container that may allocate more than it books."""


class GPUOverview(msgspec.Struct):
    """One GPU or MIG device. `granted_mib` and `granted_cores` are None unless it is fractional or DRA's."""

    index: int
    mig_index: int | None
    mig_enabled: bool
    uuid: str
    model: str
    offer: str
    resource: str
    replicas: int
    memory_mib: int | None
    ungranted_mib: int
    healthy: bool
    problem: str
    """Why it takes no new pod."""
    granted_mib: int | None
    granted_cores: int | None
    room: Room | None
    tenants: list[Tenant]
    nominated: list[Tenant]
    """Shares that are kept for pods that preempt. They are not granted yet, but count against `room`."""
    headroom_mib: int = 0
    """What is kept free beyond the grants, so that any one tenant can reach its memory limit."""


class ResourceUse(msgspec.Struct):
    """A resource of which the kubelet hands out whole units."""

    resource: str
    offered: int
    taken: int
    pods: dict[str, int] = {}
    """How many units each pod has."""


class NodeOverview(msgspec.Struct):
    """One node that has a GPUNode."""

    name: str
    ready: bool
    cordoned: bool
    summary: str
    gpus: list[GPUOverview]
    resources: list[ResourceUse]
    largest_share: Room | None
    notes: tuple[str, ...] = ()


class Overview(msgspec.Struct):
    """All GPU nodes, and the pods that wait for a GPU. `largest_share` leaves out cordoned nodes."""

    nodes: list[NodeOverview]
    largest_share: Room | None
    waiting: list[str]
    notes: tuple[str, ...] = ()


def room_on(card: DeviceState) -> Room | None:
    largest = largest_amount(card)
    return Room(largest.memory // MIB, largest.compute) if largest else None


def resource_use(snapshot: ClusterSnapshot, node: str, resource: str) -> ResourceUse:
    offered = snapshot.nodes.get(node, {}).get("status", {}).get("allocatable", {}).get(resource, 0)
    pods = {pod.key: count for pod in snapshot.pods[node] if (count := int(pod.requested(resource)))}
    return ResourceUse(resource, int(parse_quantity(offered)), sum(pods.values()), dict(sorted(pods.items())))


def overview(snapshot: ClusterSnapshot) -> Overview:
    nodes = [_node(snapshot, name) for name in sorted(snapshot.cache.gpu_nodes)]
    unplaced = [pod.key for pod in snapshot.pods[""] if snapshot.claims.uses_gpus(pod)]
    fractional = (pods for node, pods in snapshot.cache.ungranted.items() if snapshot.cache.fleet.get(node))
    ungranted = [pod.key for pods in fractional for pod in pods.values()]
    return Overview(
        nodes,
        max((node.largest_share for node in nodes if node.largest_share and not node.cordoned), default=None),
        sorted(unplaced + ungranted),
        tuple(cluster_problems(snapshot)),
    )


def _node(snapshot: ClusterSnapshot, name: str) -> NodeOverview:
    status = snapshot.cache.gpu_nodes[name]
    pods = sorted(snapshot.cache.pods_on(name), key=lambda pod: pod.key)
    gpus = [_gpu(snapshot, name, gpu, pods) for gpu in status.gpus]
    by_units = (gpu for gpu, shown in zip(status.gpus, gpus, strict=True) if shown.granted_mib is None)
    resources = sorted({resource for gpu in by_units for resource in gpu.resources})
    resources += sorted({device.resource for device in status.vm_devices})
    notes = [*node_problems(snapshot, name), *status.config.warnings, *status.notes]
    notes += [f"{each.id}: {each.problem}" for each in status.vm_devices if each.problem]
    notes += _maintenance_notes(snapshot, name)
    listed = {gpu.uuid for gpu in status.gpus}
    notes += [
        f"{pod.key} was granted {uuid}, which is no longer on the node"
        for pod in pods
        for uuid in sorted({uuid for shares in pod.shares.values() for uuid in shares} - listed)
    ]
    if status.mig and status.mig.state is not MigState.SUCCESS:
        layout = f"MIG layout {status.mig.config} {status.mig.state}"
        notes.append(f"{layout}: {status.mig.message}" if status.mig.message else layout)
    return NodeOverview(
        name=name,
        ready=status.ready,
        cordoned=snapshot.nodes.get(name, {}).get("spec", {}).get("unschedulable", False),
        summary=status.summary,
        gpus=gpus,
        resources=[resource_use(snapshot, name, resource) for resource in resources],
        largest_share=max((gpu.room for gpu in gpus if gpu.room), default=None),
        notes=tuple(notes),
    )


def _maintenance_notes(snapshot: ClusterSnapshot, name: str) -> Iterator[str]:
    """What a driver change waits for, and the pods whose eviction the node's agent has asked for."""
    metadata = snapshot.nodes.get(name, {}).get("metadata", {})
    if RECORD_ANNOTATION in (metadata.get("annotations") or {}):
        node = read_node(snapshot.nodes[name])
        if note := node.record.note if node.record else node.problem:
            yield f"{node.state or 'maintenance'}: {note}"
    for pod in snapshot.cache.pods_on(name):
        if pod.uid in snapshot.cache.gpu_nodes[name].evict and not pod.terminating:
            yield (
                f"{pod.key} holds more GPU memory than it was granted, and has not been evicted: "
                "its events say why"
            )


def _pod_tenants(gpu: OfferedGPU, pods: list[PodInfo]) -> list[Tenant]:
    return [
        Tenant(
            pod.key,
            container,
            share.memory_request // MIB,
            share.compute,
            pod.terminating,
            memory_limit_mib=share.most_memory // MIB if share.swappable else None,
        )
        for pod in pods
        for container, shares in pod.shares.items()
        if (share := shares.get(gpu.uuid))
    ]


def _gpu(snapshot: ClusterSnapshot, name: str, gpu: OfferedGPU, pods: list[PodInfo]) -> GPUOverview:
    node, nominated = snapshot.cache.fleet.get(name), snapshot.cache.nominated_on(name)
    card = next((each for each in node.cards if each.uuid == gpu.uuid), None) if node else None
    if gpu.offer is Offer.DRA:
        card = snapshot.claims.device_state(name, gpu)
    claims = [
        Tenant(", ".join(users), "", amount.memory // MIB, amount.compute, terminating=False, claim=claim)
        for claim, users, amount in sorted(snapshot.claims.shares(name, gpu))
    ]
    kept = sum((pod.amounts.get(gpu.uuid, Amount()) for pod in nominated), Amount())
    booked = card.booked - kept if card else Amount()
    return GPUOverview(
        index=gpu.index,
        mig_index=gpu.mig_index,
        mig_enabled=gpu.mig_enabled,
        uuid=gpu.uuid,
        model=gpu.model,
        offer=gpu.offer,
        resource=gpu.resource,
        replicas=gpu.replicas,
        memory_mib=gpu.memory_mib,
        ungranted_mib=gpu.ungranted_mib,
        healthy=gpu.healthy,
        problem=gpu.problem or (card.closed if card else "" if gpu.healthy else "unhealthy"),
        granted_mib=booked.memory // MIB if card else None,
        granted_cores=booked.compute if card else None,
        room=room_on(card) if card else None,
        tenants=_pod_tenants(gpu, pods) + claims,
        nominated=_pod_tenants(gpu, nominated),
        headroom_mib=gpu.set_aside_mib + (card.booked.headroom // MIB if card else 0),
    )
