"""The cluster's ResourceClaims, as `status` and `why` need them. Placing them is the scheduler's job."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from aliquot.api.claims import (
    ROUTE_LABEL,
    AllocatedDevice,
    Claim,
    ClaimUse,
    claim_uses,
    claimed_share,
    read_claim,
)
from aliquot.api.dialects.dra import ClaimRequest, read_requests
from aliquot.api.gpunode import Offer, OfferedGPU
from aliquot.api.pods import Pod
from aliquot.core.quantities import MIB
from aliquot.core.room import DeviceState, shortage
from aliquot.core.shares import UNLIMITED, Amount
from aliquot.kube.kinds import Object, key_of
from aliquot.maintenance.eviction import uses_gpus


class ClaimShare(NamedTuple):
    """What one claim, named `namespace/name`, holds of one device. A whole device counts as all of it."""

    claim: str
    pods: tuple[str, ...]
    amount: Amount


class ClusterClaims:
    """Claims, and the pods that use them. Both go by `namespace/name`, and may be added in any order."""

    def __init__(self) -> None:
        self._claims: dict[str, Object] = {}
        self._on_device: dict[tuple[str, str], list[tuple[Claim, AllocatedDevice]]] = defaultdict(list)
        self._uses: dict[str, tuple[ClaimUse, ...]] = {}

    def add(self, manifest: Object) -> None:
        claim = read_claim(manifest)
        self._claims[claim.key] = manifest
        for device in claim.devices:
            if not device.admin:
                self._on_device[device.pool, device.name].append((claim, device))

    def add_pod(self, manifest: Object) -> None:
        self._uses[key_of(manifest)] = claim_uses(manifest)

    def _of_pod(self, pod: str) -> list[str]:
        return sorted({f"{pod.partition('/')[0]}/{use.claim}" for use in self._uses.get(pod, ())})

    def uses_gpus(self, pod: Pod) -> bool:
        """A claim counts by what it asks for, since a waiting pod's claims have no devices yet."""
        ours = dict.fromkeys(self._of_pod(pod.key), False) | {key: True for key, _ in self.requests(pod.key)}
        return uses_gpus(pod, self._uses.get(pod.key, ()), ours)

    def shares(self, node: str, gpu: OfferedGPU) -> Iterator[ClaimShare]:
        for claim, device in self._on_device.get((node, gpu.device), ()):
            pods = tuple(sorted(f"{claim.namespace}/{name}" for name, _ in claim.pods))
            yield ClaimShare(
                claim.key, pods, claimed_share(device.amount, (gpu.memory_mib or 0) * MIB).amount
            )

    def device_state(self, node: str, gpu: OfferedGPU) -> DeviceState:
        booked = sum((share.amount for share in self.shares(node, gpu)), Amount())
        closed = "" if gpu.healthy and gpu.offer is Offer.DRA else "unhealthy"
        listed = ((gpu.memory_mib or 0) - gpu.set_aside_mib) * MIB
        return DeviceState(gpu.uuid, gpu.model, listed, closed=closed, booked=booked)

    def requests(self, pod: str) -> list[tuple[str, ClaimRequest]]:
        """What the pod's claims ask of our devices, each with the name of its claim."""
        keys = (key for key in self._of_pod(pod) if key in self._claims)
        return [(key, request) for key in keys for request in read_requests(self._claims[key])]

    def missing(self, pod: str) -> list[str]:
        return [key for key in self._of_pod(pod) if key not in self._claims]

    def obstacles(self, pod: str, node: str, gpus: Sequence[OfferedGPU]) -> Iterator[str]:
        """Why the pod's claims do not fit. Requests take the first cards with room, whatever they select."""
        cards = {gpu.uuid: self.device_state(node, gpu) for gpu in gpus if gpu.device}
        for key, request in self.requests(pod):
            name = key.partition("/")[2]
            if devices := read_claim(self._claims[key]).devices:
                if devices[0].pool != node:
                    yield f"claim {name} is already allocated on {devices[0].pool}"
                continue
            listed = [gpu.uuid for gpu in gpus if gpu.device and (gpu.mig_index is not None) == request.mig]
            if listed and (largest := max(cards[uuid].memory for uuid in listed)) < request.least_memory:
                yield (
                    f"claim {name} selects devices with {request.least_memory // MIB}Mi of memory, and the "
                    f"node's largest lists {largest // MIB}Mi, which leaves out what the driver keeps"
                )
                continue
            listed = [uuid for uuid in listed if cards[uuid].memory >= request.least_memory]
            if request.admin and len(listed) >= (request.asked.gpus or 1):
                continue
            fitting = 0
            for uuid in listed:
                wanted = _amount_on(cards[uuid], request)
                # The scheduler may put several of a request's shares on one card.
                most = request.asked.gpus or fitting + 1
                while fitting < most and _fits(cards[uuid], wanted, request):
                    cards[uuid] = cards[uuid].plus(wanted)
                    fitting += 1
            if not cards:
                yield f"the node offers nothing to claims: it lacks the label {ROUTE_LABEL}=true"
            elif fitting < (request.asked.gpus or len(listed) or 1):
                part = (
                    f"only {fitting} of the {request.asked.gpus or len(listed)} devices of "
                    if fitting
                    else ""
                )
                yield f"the node has {'' if fitting else 'no '}room for {part}claim {name}"


def _amount_on(card: DeviceState, request: ClaimRequest) -> Amount:
    memory = card.memory if request.asked.all_memory else max(request.asked.memory, MIB)
    return Amount(max(memory, card.memory) if request.mig else memory, request.asked.compute, 1)


def _fits(card: DeviceState, wanted: Amount, request: ClaimRequest) -> bool:
    """The stock scheduler only adds capacities up. A MIG device, or all of a card's memory, goes to one."""
    slots = 1 if request.mig or request.asked.all_memory else UNLIMITED
    return shortage(structs.replace(card, slots=slots, exclusive_compute=False), wanted) is None
