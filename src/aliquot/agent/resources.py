"""The node's resources as the kubelet sees them, and the answers to its questions."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from aliquot.agent.device_lists import ids_with_room
from aliquot.agent.devices import DeviceStatus
from aliquot.agent.identifiers import new_cdi_id
from aliquot.agent.mps.slices import aversion
from aliquot.api.gpunode import Offer
from aliquot.api.offers import gpu_of, prefer_replicas, prefer_whole
from aliquot.core.allocations import Fractional, MPSSlices, Replicas
from aliquot.core.errors import AliquotError
from aliquot.core.gpus import Links
from aliquot.core.quantities import MIB
from aliquot.core.shares import Share
from aliquot.gpu import cdi
from aliquot.kubelet.device_plugin import Prepare
from aliquot.kubelet.plugins import Plugins

_POD_LOOKS, _POD_LOOK_SECONDS = 10, 0.05
_KUBELET_LAG_SECONDS = 30
"""A kubelet reports its devices to the API server every 10."""


def _mps_slices(cards: Sequence[DeviceStatus], resource: str, ids: list[str]) -> MPSSlices:
    held, shares = Counter(map(gpu_of, ids)), {}
    for card in cards:
        count = held[card.gpu.uuid]
        for slices in (each for each in card.rule.slices if each.resource == resource):
            percent = slices.percent(count)
            shares[card.gpu.uuid] = Share(slices.memory_mib * count * MIB, percent, burst=percent > 0)
    return MPSSlices(shares)


class Resources(Plugins):
    """Answers from the last plan, so that a fault of the driver or the API server fails no pod."""

    def __init__(self, folder: Path, prepare: Prepare) -> None:
        super().__init__(folder, self)
        self.cards: Sequence[DeviceStatus] = ()
        self.links: Links = {}
        self.packed = self.mps_exclusive = False
        self.next_namespace: Callable[[str], str] = lambda resource: ""
        """That of the pod for which the kubelet is likely to be asking, if we know of one."""
        self.prepare = prepare
        self._stand_ins_until: dict[str, float] = {}

    def ceilings(self) -> dict[str, int]:
        """The most that the Node may advertise of each resource that has had stand-ins lately.

        A stand-in that it still counted would bring a waiting pod here, which would then be refused.
        """
        now, lists = time.monotonic(), {} if self.problem else self.devices
        for resource, devices in lists.items():
            if any(device.stand_in for device in devices):
                self._stand_ins_until[resource] = now + _KUBELET_LAG_SECONDS
        return {
            resource: sum(device.healthy for device in devices)
            for resource, devices in lists.items()
            if now < self._stand_ins_until.get(resource, 0)
        }

    async def prefer(self, resource: str, available: list[str], required: list[str], count: int) -> list[str]:
        sliced = any(card.rule.slices for card in self._cards_of(resource))
        namespace = await self._await_namespace(resource) if sliced else ""
        cards = self._cards_of(resource)
        load = {card.gpu.uuid: len(card.allocations) for card in cards}
        real = self._real_ids(resource)
        roomy = {each for card in cards for each in ids_with_room(card, resource, card.allocations)}
        # With too few that have room, the pod gets one on which it waits.
        choices = ([each for each in available if each in ids or each in required] for ids in (roomy, real))
        best = next((choice for choice in choices if len(choice) >= count), available)
        if all(card.rule.offer is Offer.WHOLE for card in cards):
            return prefer_whole(sorted(best), required, count, load, self.links)
        if any(card.rule.offer is Offer.FRACTIONAL for card in cards):
            return [*required, *(each for each in best if each not in required)][:count]
        # In a burst the kubelet's list is ahead of ours.
        free = [gpu_of(device) for device in available]
        listed = [gpu_of(device.id) for device in self.devices.get(resource, ())]
        for uuid in load:
            load[uuid] = max(load[uuid], listed.count(uuid) - free.count(uuid))
        for card in cards:
            load[card.gpu.uuid] += aversion(card, namespace, exclusive=self.mps_exclusive) * (
                -1 if self.packed else 1
            )
        return prefer_replicas(best, required, count, load, self.packed)

    async def _await_namespace(self, resource: str) -> str:
        """The kubelet may have heard of the pod a moment before us."""
        for _ in range(_POD_LOOKS):
            if namespace := self.next_namespace(resource):
                return namespace
            await asyncio.sleep(_POD_LOOK_SECONDS)
        return ""

    async def allocate(self, resource: str, ids: list[str]) -> list[str]:
        cards = self._cards_of(resource)
        if unknown := set(ids) - self._real_ids(resource):
            raise AliquotError(f"this node no longer offers {min(unknown)} as {resource}: recreate the pod")
        slots = any(card.rule.offer is Offer.FRACTIONAL for card in cards)
        chosen = cards if slots else [card for card in cards if card.gpu.uuid in map(gpu_of, ids)]
        if len(ids) > 1 and any(card.rule.one_per_container for card in chosen):
            raise AliquotError(
                f"a container may ask for 1 of {resource} on this node, not {len(ids)}: "
                "its config sets failRequestsGreaterThanOne"
            )
        source: Fractional | Replicas | MPSSlices
        if any(card.rule.slices for card in chosen):
            source = _mps_slices(chosen, resource, ids)
        elif slots:
            source = Fractional()
        elif any(card.rule.enforce for card in chosen):
            source = Replicas({card.gpu.uuid: card.rule.replicas for card in chosen})
        else:
            return [f"{cdi.GPU_KIND}={card.gpu.uuid}" for card in chosen]
        return [cdi.DRIVER_ONLY, f"{cdi.TENANT_KIND}={new_cdi_id(source)}"]

    def _real_ids(self, resource: str) -> set[str]:
        return {device.id for device in self.devices.get(resource, ()) if not device.stand_in}

    def _cards_of(self, resource: str) -> list[DeviceStatus]:
        return [card for card in self.cards if resource in card.rule.resources]
