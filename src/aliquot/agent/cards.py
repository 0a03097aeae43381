"""Each GPU as it stands now, and the device lists that follow from that. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from aliquot.agent.holders import Holder
from aliquot.core.config import SharingRule
from aliquot.core.gpunode import Offer
from aliquot.core.gpus import GPU
from aliquot.core.offers import device_ids, slice_ids
from aliquot.core.quantities import MIB
from aliquot.core.requests import GPUS
from aliquot.kubelet.device_plugin import Device


@dataclass(frozen=True)
class Card:
    gpu: GPU
    rule: SharingRule
    holders: tuple[Holder, ...] = ()
    problem: str = ""
    """Why it is not healthy."""
    ungranted_mib: int = 0
    withheld: str = ""
    """Why it takes no new pod, though those that have it can go on."""
    taken: str = ""
    """Why not even a pod that was given it a moment ago may start."""

    @property
    def memory_mib(self) -> int | None:
        """What grants can add up to."""
        return None if self.gpu.usable_memory is None else self.gpu.usable_memory // MIB

    @property
    def in_the_way(self) -> list[Holder]:
        """Holders from an earlier config that the present one would wrong, or whose use it cannot see."""
        fractional = self.rule.offer is Offer.FRACTIONAL
        return [
            holder
            for holder in self.holders
            if holder.by_grant != fractional
            or bool(holder.mps_parts) != (self.rule.offer is Offer.MPS)
            or bool(holder.claim) != (self.rule.offer is Offer.DRA)
            or (self.rule.offer is Offer.WHOLE and holder.assignment.resource != self.rule.resource)
        ]

    @property
    def offered(self) -> bool:
        return self.rule.offer is not Offer.NONE and not (self.problem or self.withheld or self.in_the_way)


def pod_names(holders: Sequence[Holder]) -> str:
    return ", ".join(sorted({holder.pod.name for holder in holders}))


def device_lists(cards: Sequence[Card], holders: Sequence[Holder]) -> dict[str, list[Device]]:
    """By resource. One that pods still hold stays, if need be empty, so that their containers can restart."""
    lists: dict[str, list[Device]] = {each.assignment.resource: [] for each in holders if _is_ours(each)}
    for card in cards:
        if card.rule.offer in (Offer.WHOLE, Offer.TIME_SLICING):
            ids = device_ids(card.gpu.uuid, card.rule)
            devices = lists.setdefault(card.rule.resource, [])
            devices += [Device(each, card.offered, card.gpu.numa_node) for each in ids]
        for slices in card.rule.slices:
            devices = lists.setdefault(slices.resource, [])
            devices += [
                Device(each, card.offered, card.gpu.numa_node) for each in slice_ids(card.gpu.uuid, slices)
            ]
    if fractional := [card for card in cards if card.rule.offer is Offer.FRACTIONAL]:
        lists[GPUS] = _slots(fractional)
    return lists


def _is_ours(holder: Holder) -> bool:
    return any(name.startswith("aliquot.dev/") for name in holder.assignment.cdi_devices)


def _slots(cards: Sequence[Card]) -> list[Device]:
    """Slots belong to no GPU. Only their number matters, which must leave room for every grant that fits."""
    stranded = sum(len(card.holders) for card in cards if not card.offered)
    healthy = sum(card.rule.replicas for card in cards if card.offered)
    total = sum(card.rule.replicas for card in cards)
    slots = [f"slot-{n}" for n in range(total)]
    # Held ones first: a kubelet that restarts may fail the pod of a slot that is not healthy.
    held = {slot for card in cards for holder in card.holders for slot in holder.assignment.device_ids}
    usable = set(sorted(slots, key=lambda slot: slot not in held)[: healthy + stranded if healthy else 0])
    return [Device(slot, slot in usable) for slot in slots]
