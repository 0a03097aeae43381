"""The stages on the way to ready, and the status that reports them. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from aliquot.agent.allocations import ContainerAllocation, SharingMode, pod_names
from aliquot.agent.devices import DeviceStatus, pod_amounts
from aliquot.agent.health import Fault
from aliquot.agent.slice_devices import device_name
from aliquot.agent.snapshot import Snapshot
from aliquot.api.gpunode import (
    GPUNodeStatus,
    MigState,
    MigStatus,
    Offer,
    OfferedGPU,
    OfferedSlices,
    Stage,
    StageState,
)
from aliquot.api.offers import link_score
from aliquot.core.problems import Pending, Problem
from aliquot.core.quantities import MIB
from aliquot.gpu.cuda import SYSTEM_NOT_READY
from aliquot.gpu.survey import Inventory

UNPROBED = Pending("waiting for the CUDA probe")


def fabric_problem(faults: Iterable[Fault]) -> Problem | None:
    """CUDA itself refuses to start on a GPU that has not joined its NVSwitch fabric."""
    if any(fault.probe_status == SYSTEM_NOT_READY for fault in faults):
        remedy = "start nvidia-fabricmanager, in exactly the driver's version, and read its log"
        return Problem("the NVSwitch fabric is not up (CUDA error 802)", remedy)
    return None


def cuda_problem(cards: Sequence[DeviceStatus], mig: MigStatus | None = None) -> Problem | None:
    """One working GPU is enough: the others' faults are their own."""
    cards = [card for card in cards if card.rule.offer is not Offer.NONE]
    if not cards and mig and mig.state is MigState.PENDING:
        return Pending(f"applying the MIG layout {mig.config}")
    if not cards:
        remedy = "choose a layout with the label nvidia.com/mig.config, and a mig.strategy that offers it"
        return Problem("every GPU is in MIG mode, and no MIG device is offered", remedy)
    if not all(card.problem for card in cards):
        return None
    if any(card.awaits_probe for card in cards):
        return UNPROBED
    remedy = "look for NVRM lines in the kernel's log; reset the GPU or reboot if it lasts"
    return Problem(f"no GPU is healthy; GPU {cards[0].gpu.number}: {cards[0].problem}", remedy)


def advertising_problem(offered: Iterable[str], allocatable: Collection[str]) -> Problem | None:
    if missing := set(offered) - set(allocatable):
        return Pending(f"waiting for the kubelet to advertise {', '.join(sorted(missing))}")
    return None


def _stages(problems: Mapping[str, Problem | None]) -> tuple[Stage, ...]:
    """`problems` is by stage, in order."""
    listed: list[Stage] = []
    for name, problem in problems.items():
        if listed and listed[-1].state is not StageState.PASSED:
            listed.append(Stage(name=name, state=StageState.WAITING))
        elif problem is None:
            listed.append(Stage(name=name, state=StageState.PASSED))
        else:
            state = StageState.WAITING if isinstance(problem, Pending) else StageState.FAILED
            listed.append(Stage(name=name, state=state, message=problem.message, remedy=problem.remedy))
    return tuple(listed)


def node_status(
    snapshot: Snapshot, cards: Sequence[DeviceStatus], problems: Mapping[str, Problem | None]
) -> GPUNodeStatus:
    listed, inventory = _stages(problems), snapshot.inventory
    stopped = next((stage for stage in listed if stage.state is not StageState.PASSED), None)
    return GPUNodeStatus(
        ready=stopped is None,
        summary=f"{stopped.name}: {stopped.message}" if stopped else _summary(cards, snapshot),
        driver_version=inventory.driver_version if inventory else "",
        cuda_version="{}.{}".format(*inventory.cuda_version) if inventory else "",
        gpus=tuple(_offered_gpu(card, inventory) for card in cards if inventory),
        stages=listed,
        config=snapshot.config_in_use,
        notes=tuple(snapshot.notes),
        mig=snapshot.mig,
        vm_devices=snapshot.vm_devices,
        evict=snapshot.evict,
        resizes=dict(snapshot.resizes),
        claim_users=_claim_users(snapshot.allocations),
    )


def _claim_users(allocations: Iterable[ContainerAllocation]) -> dict[str, tuple[str, ...]]:
    """Living pods are listed too, because a replacement can be scheduled before we hear of a deletion."""
    users: dict[str, set[str]] = {}
    for pod in (each.pod for each in allocations if each.claimed):
        # A claim from a template has one pod only. A deleted pod's spec, which tells them apart, is gone.
        named = {each.resource_claim_name for each in pod.pod.spec.resource_claims}
        for use in pod.claims:
            if use.container and (pod.deleted or use.claim in named):
                users.setdefault(f"{pod.pod.metadata.namespace}/{use.claim}", set()).add(pod.uid)
    return {claim: tuple(sorted(uids)) for claim, uids in users.items()}


def _summary(cards: Sequence[DeviceStatus], snapshot: Snapshot) -> str:
    vm_devices, inventory = snapshot.vm_devices, snapshot.inventory
    cards = [card for card in cards if not card.gpu.mig_devices]
    kinds = [f"{card.gpu.name} {card.rule.offer}" for card in cards]
    kinds += [f"{device.resource} for virtual machines" for device in vm_devices]
    parts = [f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds)]
    if unhealthy := sum(bool(card.problem) for card in cards) + sum(bool(d.problem) for d in vm_devices):
        parts.append(f"{unhealthy} unhealthy")
    if inventory and inventory.excluded:
        parts.append(f"{len(inventory.excluded)} kept out")
    return ", ".join(parts)


def _unmanaged_memory(card: DeviceStatus) -> int:
    """As the scheduler has to count it: it knows nothing of a deleted pod that still runs."""
    if card.rule.offer not in (Offer.FRACTIONAL, Offer.DRA):
        return 0  # Nothing is placed by it, so every change would be a needless write.
    pods = {each.pod.uid: each for each in card.deleted if each.fractional}.values()
    return card.unmanaged_memory + sum(pod_amounts(each, [card])[card.gpu.uuid].memory for each in pods)


def _offered_gpu(card: DeviceStatus, inventory: Inventory) -> OfferedGPU:
    gpu, problem = card.gpu, card.problem or card.withheld
    if not problem and gpu.mig_enabled and not gpu.mig_devices:
        problem = "it is in MIG mode, and has no MIG device"
    elif card.conflicting and card.rule.offer is not Offer.NONE:
        how = f"enforced {card.rule.offer}" if card.mode is SharingMode.ENFORCED_REPLICAS else card.rule.offer
        kept_back = f"it is offered as {how} once these have ended: {pod_names(card.conflicting)}"
        problem = "; ".join(filter(None, [problem, kept_back]))
    links = {
        other: link_score(link)
        for pair, link in inventory.links.items()
        if gpu.uuid in pair
        for other in pair
    }
    by_claims = card.rule.offer is Offer.DRA or any(allocation.claimed for allocation in card.allocations)
    return OfferedGPU(
        uuid=gpu.uuid,
        index=gpu.index,
        mig_index=gpu.mig.index if gpu.mig else None,
        mig_enabled=gpu.mig_enabled,
        model=gpu.name,
        healthy=not card.problem,
        offer=Offer.NONE if card.conflicting or card.withheld else card.rule.offer,
        resource=card.rule.resource,
        replicas=card.rule.replicas,
        slices=tuple(
            OfferedSlices(resource=each.resource, count=each.count, memory_mib=each.memory_mib)
            for each in card.rule.slices
        ),
        memory_mib=None if gpu.usable_memory is None else gpu.usable_memory // MIB,
        ungranted_mib=_unmanaged_memory(card) // MIB,
        set_aside_mib=0 if gpu.mig else min(card.rule.set_aside, gpu.usable_memory or 0) // MIB,
        numa_node=gpu.numa_node,
        pci_address=gpu.pci_address,
        problem=problem,
        affected_pods=tuple(sorted({each.pod.name for each in card.allocations})) if card.problem else (),
        broken=card.broken,
        evict=tuple(sorted({each.pod.uid for each in card.living})) if card.broken else (),
        device=device_name(gpu) if by_claims else "",
        links={other: score for other, score in sorted(links.items()) if other != gpu.uuid},
    )
