"""Each GPU or MIG device as a pass of the agent has judged it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from aliquot.agent.allocations import ContainerAllocation, SharingMode
from aliquot.api.config import SharingRule
from aliquot.api.gpunode import Offer
from aliquot.core.allocations import Allocation, MPSSlices, Replicas
from aliquot.core.gpus import GPU
from aliquot.core.mps import SERVER_MIB
from aliquot.core.quantities import MIB
from aliquot.core.room import DeviceState, Tolerance
from aliquot.core.shares import UNLIMITED, Amount, PodShares, Share, peak_amounts

_MODES = {
    Offer.WHOLE: SharingMode.WHOLE,
    Offer.FRACTIONAL: SharingMode.FRACTIONAL,
    Offer.MPS: SharingMode.MPS,
    Offer.DRA: SharingMode.CLAIMS,
}


@dataclass(frozen=True)
class DeviceStatus:
    """One device, how the config offers it, and who holds it. Each text is a reason, or empty."""

    gpu: GPU
    rule: SharingRule
    allocations: tuple[ContainerAllocation, ...] = ()
    problem: str = ""
    """Why it is not healthy."""
    unmanaged_memory: int = 0
    """What processes outside all allocations hold, beyond the room of MPS servers."""
    excess_memory: int = 0
    """What tenants hold above their limits. A new pod waits for it, which has them evicted."""
    withheld: str = ""
    """Why it takes no new pod, though those that have it can go on."""
    taken: str = ""
    """Why not even a pod that was given it a moment ago may start."""
    start_problem: str = ""
    """As `problem`, but without the MPS daemon's, which may be waiting for a restarting pod to end."""
    exclusive_to_mps: str = ""
    faulty: bool = False
    """Whether the problem is a fault of the device itself."""
    broken: bool = False
    """Whether that fault is one that its pods cannot outlast."""
    probed: bool = True
    awaits_probe: bool = False
    """Whether the only problem is that its CUDA probe has yet to run."""

    @property
    def name(self) -> str:
        return f"GPU {self.gpu.number} ({self.gpu.uuid})"

    @property
    def mode(self) -> SharingMode | None:
        """How a new container would hold it."""
        if self.rule.offer is Offer.TIME_SLICING:
            return SharingMode.ENFORCED_REPLICAS if self.rule.enforce else SharingMode.PLAIN_REPLICAS
        return _MODES.get(self.rule.offer)

    @property
    def living(self) -> list[ContainerAllocation]:
        """Only these decide what is offered.

        A deleted pod's replacement is on its way already. It can wait to start, but not to be admitted.
        """
        return [each for each in self.allocations if not each.pod.deleted]

    @property
    def deleted(self) -> list[ContainerAllocation]:
        """Those whose room the scheduler takes to be free."""
        return [each for each in self.allocations if each.pod.deleted]

    @property
    def conflicting(self) -> list[ContainerAllocation]:
        """Those from an earlier config, beside which the present config's pods must not run."""
        return [
            each
            for each in self.living
            if each.mode(self.gpu.uuid) is not self.mode
            or (self.mode is SharingMode.WHOLE and each.assignment.resource != self.rule.resource)
        ]

    @property
    def offered(self) -> bool:
        return self.rule.offer is not Offer.NONE and not (self.problem or self.withheld or self.conflicting)

    def state(self, booked: Amount, *, mps: bool) -> DeviceState:
        """For the rule for room. The kubelet counts the slots, and the scheduler keeps 100% exclusive."""
        memory, unmanaged = self.gpu.usable_memory, self.unmanaged_memory + self.excess_memory
        # Slices pay for any further server themselves.
        servers = 1 if mps and self.rule.slices else len({each.server for each in self.allocations} - {None})
        fixed_sizes = self.rule.offer in (Offer.TIME_SLICING, Offer.MPS)
        return DeviceState(
            self.gpu.uuid,
            self.gpu.name,
            UNLIMITED if memory is None else memory // MIB * MIB,
            booked=booked,
            unmanaged_memory=max(unmanaged, 0) // MIB * MIB,
            server_memory=servers * SERVER_MIB * MIB,
            tolerance=Tolerance.ALWAYS if fixed_sizes else Tolerance.ENTIRE,
            exclusive_compute=False,
        )


def tenant_allocation(allocation: ContainerAllocation, cards: Sequence[DeviceStatus]) -> Allocation:
    """All that its tenant holds, which is what the limiter is told."""
    shares = _pod_shares(allocation, cards).get(allocation.container, allocation.shares)
    return Allocation(
        allocation.tenant, allocation.name, shares, allocation.isolation, allocation.source, allocation.group
    )


def pod_amounts(allocation: ContainerAllocation, cards: Sequence[DeviceStatus]) -> dict[str, Amount]:
    """By UUID, the most that its pod's tenants hold at one time."""
    return peak_amounts(_pod_shares(allocation, cards), allocation.pod.pod.stages())


def _pod_shares(allocation: ContainerAllocation, cards: Sequence[DeviceStatus]) -> PodShares:
    """A container can ask for several resources, such as MPS slices of two sizes on one GPU."""
    pod = allocation.pod
    if allocation.fractional and pod.grant:
        return pod.grant.shares
    shares: dict[str, dict[str, Share]] = {}
    for card in () if allocation.claimed else cards:
        for each in card.allocations:
            if each.pod.uid == pod.uid and each.cdi_id and isinstance(each.source, Replicas | MPSSlices):
                own, uuid = shares.setdefault(each.container, {}), card.gpu.uuid
                share, before = each.shares[uuid], own.get(uuid, Share())
                memory = share.memory_request + before.memory_request
                own[uuid] = replace(share, memory_request=memory, compute=max(share.compute, before.compute))
    return shares
