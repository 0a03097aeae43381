"""A pod's grants, as the controller writes them on the pod and the agent reads them."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from aliquot.api.dialects.hami import PRIORITY, asks_for_share, forces_cap, priority_of
from aliquot.api.overlap import group_in
from aliquot.api.pods import Container, Pod
from aliquot.api.requests import GPUS
from aliquot.api.versions import decode_versioned
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.shares import Amount, PodShares, Priority, Share, peak_amounts

GRANT_ANNOTATION = "aliquot.dev/grant"
HAMI_GRANT_ANNOTATION = "hami.io/vgpu-devices-allocated"
HAMI_NODE_ANNOTATION = "hami.io/vgpu-node"
VERSION = 2
"""Written only where memory can be swapped, since an older release would give the headroom away."""


class GrantedGPU(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A `Share` and its card, as they are stored in a pod's annotation and in the claims' checkpoint."""

    uuid: str
    memory_mib: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="memoryMiB")
    cores: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0
    whole: bool = False
    burst: bool = True
    priority: Priority = Priority.NORMAL
    swappable_mib: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(default=0, name="swappableMiB")

    @classmethod
    def of(cls, uuid: str, share: Share) -> "GrantedGPU":
        memory, swappable = share.memory_request // MIB, share.swappable // MIB
        return cls(uuid, memory, share.compute, share.whole, share.burst, share.priority, swappable)

    @property
    def share(self) -> Share:
        burst = self.burst and self.cores > 0
        return Share(
            self.memory_mib * MIB, self.cores, burst, self.priority, self.whole, self.swappable_mib * MIB
        )


def version_for(gpus: Iterable[GrantedGPU]) -> int:
    return VERSION if any(gpu.swappable_mib for gpu in gpus) else 1


def granted(shares: Mapping[str, Share]) -> tuple[GrantedGPU, ...]:
    return tuple(map(GrantedGPU.of, shares, shares.values()))


def shares_of(gpus: Iterable[GrantedGPU]) -> dict[str, Share]:
    return {gpu.uuid: gpu.share for gpu in gpus}


class ResizeStep(msgspec.Struct, frozen=True):
    """A resize that waits for the agent. Meanwhile the container's grant covers both of these."""

    id: str
    container: str
    before: tuple[GrantedGPU, ...]
    wanted: tuple[GrantedGPU, ...]


class PodGrant(msgspec.Struct, frozen=True, omit_defaults=True):
    """A pod's shares as stored. It is void on any other pod or node, so a copied manifest carries no GPU."""

    version: int
    pod: str
    """The pod's UID."""
    node: str
    containers: dict[str, tuple[GrantedGPU, ...]]
    """By container name, because injected sidecars shift positions."""
    resize: ResizeStep | None = None
    overlap: str = ""
    """The name of its overlap group when it was placed, since the pod's own annotation can be changed."""

    @classmethod
    def of(
        cls, pod: str, node: str, shares: PodShares, resize: ResizeStep | None = None, overlap: str = ""
    ) -> "PodGrant":
        containers = {name: granted(own) for name, own in shares.items()}
        version = version_for(gpu for gpus in containers.values() for gpu in gpus)
        return cls(version, pod, node, containers, resize, overlap)

    @property
    def shares(self) -> PodShares:
        return {name: shares_of(gpus) for name, gpus in self.containers.items()}

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def group(self, pod: Pod) -> str:
        return group_in(pod.metadata.namespace, self.overlap)

    def amounts(self, pod: Pod) -> dict[str, Amount]:
        """By UUID. A finished init container still counts, since it runs again if the pod restarts."""
        return peak_amounts(self.shares, pod.stages())


def read_grant(pod: Pod) -> PodGrant | None:
    """Ours, or else HAMi's. None where the pod has none that is meant for it and for its node.

    Raises InputError for one that cannot be read: that pod may be using any card of its node.
    """
    text = pod.metadata.annotations.get(GRANT_ANNOTATION)
    if text is not None:
        grant = _decode(text)
        if (grant.pod, grant.node) == (pod.metadata.uid, pod.spec.node_name):
            return grant
    return _read_hami_grant(pod)


def _decode(text: str) -> PodGrant:
    try:
        return decode_versioned(text, PodGrant, f"annotation {GRANT_ANNOTATION}", VERSION)
    except msgspec.DecodeError as error:
        raise InputError(f"annotation {GRANT_ANNOTATION} is damaged ({error}): recreate the pod") from error


def _read_hami_grant(pod: Pod) -> PodGrant | None:
    notes, node = pod.metadata.annotations, pod.spec.node_name
    text = notes.get(HAMI_GRANT_ANNOTATION)
    if not text or not node or notes.get(HAMI_NODE_ANNOTATION, node) != node:
        return None
    entries = [
        [card for card in entry.split(":") if card.partition(",")[0]]
        for entry in text.removesuffix(";").split(";")
    ]
    if not any(entries):
        return None
    containers = {
        container.name: tuple(_read_hami_card(card, container) for card in cards)
        for container, cards in _match_hami_entries(pod, entries)
    }
    return PodGrant(1, pod.metadata.uid, node, containers)


def _match_hami_entries(pod: Pod, entries: list[list[str]]) -> list[tuple[Container, list[str]]]:
    """HAMi lists containers by position. Older releases leave out init containers, and some the GPU-less."""
    orders = (pod.all_containers, pod.spec.containers)
    for containers in orders:
        if len(containers) == len(entries):
            return [(container, cards) for container, cards in zip(containers, entries, strict=True) if cards]
    filled = [cards for cards in entries if cards]
    for containers in orders:
        asking = [each for each in containers if each.asked(GPUS) or asks_for_share(each)]
        if len(asking) == len(filled):
            return list(zip(asking, filled, strict=True))
    raise InputError(f"annotation {HAMI_GRANT_ANNOTATION} does not match the containers: recreate the pod")


def _read_hami_card(text: str, container: Container) -> GrantedGPU:
    try:
        uuid, _vendor, memory, cores, *_ = text.split(",")
        memory_mib, percent = max(int(memory), 0), min(max(int(cores), 0), 100)
    except ValueError as error:
        raise InputError(
            f"annotation {HAMI_GRANT_ANNOTATION} holds {text!r}, not UUID,NVIDIA,MiB,cores: recreate the pod"
        ) from error
    priority = priority_of(container.asked(PRIORITY))
    return GrantedGPU(uuid, memory_mib, percent, burst=not forces_cap(container), priority=priority)
