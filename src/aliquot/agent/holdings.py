"""What the tenants of one device are billed for at one moment. Pure."""

from collections.abc import Iterator, Sequence

from aliquot.agent.allocations import ContainerAllocation, SharingMode
from aliquot.agent.devices import DeviceStatus
from aliquot.core.gpus import GPU
from aliquot.core.shares import Share, peak_amounts
from aliquot.monitor.attribution import Tenancy
from aliquot.monitor.bill import Figures, Holding
from aliquot.monitor.snapshot import GPUUse

_USUAL_SLICES = 7


def holdings(
    card: DeviceStatus, tenancies: Sequence[Tenancy], use: GPUUse, gpus: Sequence[GPU]
) -> Iterator[Holding]:
    """Use counts by tenant. A booking counts by pod, since an init container borrows the others' room."""
    uuid, part = card.gpu.uuid, _part_of_card(card.gpu, gpus)
    allocations = {each.tenant: each for each in card.allocations}
    owners: dict[str, list[tuple[ContainerAllocation, Share]]] = {}
    for tenancy, tenant in zip(tenancies, use.tenants, strict=True):
        held = allocations[tenancy.allocation.tenant]
        counted = None if tenant.gpu_seconds is None else tenant.gpu_seconds * part
        busy = (tenant.busy or 0) * part if tenancy.allocation.mps else 0
        figures = Figures(used_gpus=busy, used_memory=tenant.memory)
        yield Holding(f"used/{tenancy.key}", held.pod.pod.metadata.namespace, figures, counted)
        owners.setdefault(held.tenant if held.claimed else held.pod.uid, []).append((held, tenancy.share))
    for owner, shares in owners.items():
        pod = shares[0][0].pod.pod
        if replicas := {each for held, _ in shares for each in _plain_replicas(held, uuid)}:
            fraction = min(len(replicas) / card.rule.replicas, 1)
            time, memory = fraction, fraction * (card.gpu.usable_memory or 0)
        else:
            by_container = {held.container: {uuid: share} for held, share in shares}
            claimed = shares[0][0].claimed
            amount = shares[0][1].amount if claimed else peak_amounts(by_container, pod.stages())[uuid]
            time, memory = amount.compute / 100, amount.memory
        figures = Figures(booked_gpus=time * part, booked_memory=memory)
        yield Holding(f"booked/{uuid}/{owner}", pod.metadata.namespace, figures)


def _plain_replicas(held: ContainerAllocation, uuid: str) -> set[str]:
    """They guarantee nothing, but each is a part of the card that no other pod can be given."""
    return held.ids_on(uuid) if held.mode(uuid) is SharingMode.PLAIN_REPLICAS else set()


def _part_of_card(gpu: GPU, gpus: Sequence[GPU]) -> float:
    """A MIG device counts by its compute slices."""
    if gpu.mig is None:
        return 1
    profiles = (profile for each in gpus if each.uuid == gpu.mig.parent for profile in each.mig_profiles)
    return gpu.mig.compute_slices / max((profile.slices for profile in profiles), default=_USUAL_SLICES)
