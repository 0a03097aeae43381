"""Whether a running pod may have other shares. The checks are those of a new pod. Pure."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from msgspec import structs

from aliquot.api.dialects.hami import CORES, MEMORY, MEMORY_PERCENT
from aliquot.api.memory_limits import host_memory_for, read_host_memory
from aliquot.api.namespaces import NamespaceRules
from aliquot.api.pod_grants import GRANT_ANNOTATION
from aliquot.api.pods import Pod, parse_quantity
from aliquot.api.quotas import charge_of
from aliquot.core.errors import InputError
from aliquot.core.quantities import format_memory, up_to_mib
from aliquot.core.resizing import Change, covering, resized
from aliquot.core.room import DeviceState, Shortage, shortage
from aliquot.core.shares import Amount, Share
from aliquot.scheduler.info import PodInfo
from aliquot.scheduler.reasons import Unschedulable

if TYPE_CHECKING:  # the command has no use for it, and would wait for NumPy
    from aliquot.scheduler.cache import Cache

_KUEUE = "kueue.x-k8s.io/"


def wanted_shares(pod: Pod, info: PodInfo, container: str, change: Change) -> dict[str, Share]:
    """By UUID. Raises InputError for a change that this pod can never have."""
    if pod.spec.resource_claims and not info.shares:
        raise InputError(
            "Kubernetes cannot change what a claim was allocated: recreate the claim and the pod"
        )
    if not info.shares or GRANT_ANNOTATION not in pod.metadata.annotations:
        raise InputError("only a pod that Aliquot has placed on a fractional node can be resized")
    if container not in info.shares:
        raise InputError(
            f"it has no container {container!r} with a share: name one of {', '.join(info.shares)}"
        )
    memory, limit = (size and up_to_mib(size) for size in (change.memory, change.memory_limit))
    in_mib = structs.replace(change, memory=memory, memory_limit=limit)
    shares = info.shares[container]
    return {uuid: resized(share, in_mib, mps=bool(info.group)) for uuid, share in shares.items()}


def host_memory_lacking(pod: Pod, container: str, wanted: Collection[Share]) -> int:
    """By how many bytes the container's memory must grow, so that all of it can be swapped out."""
    note = read_host_memory(pod).get(container)
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    # Without a limit to raise, it is enough that the kubelet has admitted the request, a second sooner.
    in_effect = [
        each.resources.requests
        if "memory" in each.resources.limits
        else each.allocated_resources or each.resources.requests
        for each in statuses
        if each.name == container
    ]
    written = [each.resources.requests for each in pod.all_containers if each.name == container]
    requests = next(filter(None, (*in_effect, *written)), {})
    spare = parse_quantity(requests.get("memory", 0)) - note.own if note else 0
    return max(sum(host_memory_for(share.swappable) for share in wanted) - int(max(spare, 0)), 0)


def check_resize(
    cache: "Cache",
    pod: Pod,
    info: PodInfo,
    container: str,
    wanted: dict[str, Share],
    rules: NamespaceRules,
    quota_keys: Collection[str],
) -> PodInfo:
    """The pod with shares that cover both its present and its wanted ones. Raises AliquotError.

    `quota_keys` are those of all ResourceQuotas of its namespace.
    """
    present = info.shares[container]
    for uuid, share in wanted.items():
        if share.priority is not present[uuid].priority and not rules.allows(share.priority):
            raise InputError(rules.refusal("the new share", share.priority, "ask for a lower one"))
    if lacking := host_memory_lacking(pod, container, wanted.values()):
        raise InputError(
            f"swapping would take {format_memory(lacking)} more than the container's memory request"
        )
    both = {uuid: covering(present[uuid], share) for uuid, share in wanted.items()}
    during = structs.replace(info, shares={**info.shares, container: both})
    if during.shares == info.shares:
        return during
    node = cache.fleet.get(info.node)
    cards = {card.uuid: card for card in node.cards} if node else {}
    before, after = info.amounts, during.amounts
    for uuid, share in both.items():
        if uuid not in cards:
            raise Unschedulable(f"its node no longer offers {uuid} in fractions")
        _check_others_counts(pod, info, container, share, present[uuid], cards[uuid], quota_keys)
        if after[uuid] != before[uuid]:
            _check_room(cards[uuid].plus(before[uuid] * -1), after[uuid])
    old, new = info.charge, during.charge
    cache.quotas.check(info, Amount(max(new.memory - old.memory, 0), max(new.compute - old.compute, 0)))
    return during


def _check_room(card: DeviceState, wanted: Amount) -> None:
    match shortage(card, wanted):
        case None:
            return
        case Shortage.CLOSED:
            raise Unschedulable(f"its GPU takes nothing more, because it is {card.closed}")
        case Shortage.COMPUTE | Shortage.IN_USE:
            most = min(card.free_compute, 99 if card.booked.tenants else 100)
            raise Unschedulable(f"its GPU has room for {most}% compute for this pod")
        case _:
            raise Unschedulable(
                f"its GPU has room for {format_memory(card.free_memory)} for this pod, "
                f"which would take {format_memory(card.memory_needed_for(wanted))}"
            )


def _check_others_counts(
    pod: Pod,
    info: PodInfo,
    container: str,
    share: Share,
    present: Share,
    card: DeviceState,
    quota_keys: Collection[str],
) -> None:
    """Kueue and Kubernetes go on counting the pod's spec, so growth beyond that would get round them."""
    asked = dict(info.request.containers).get(container) if info.request else None
    counted = covering(asked.on(card.memory), present) if asked else present
    notes = (*pod.metadata.labels, *pod.metadata.annotations)
    if any(key.startswith(_KUEUE) for key in notes) and not charge_of(share).within(charge_of(counted)):
        raise InputError(
            "Kueue admitted it at its first size, and would not count more: submit the job again"
        )
    grown = [MEMORY, MEMORY_PERCENT] * (share.memory_request > counted.memory_request)
    for resource in grown + [CORES] * (share.compute > counted.compute):
        if f"requests.{resource}" in quota_keys:
            raise InputError(
                f"the namespace has a quota on requests.{resource}, which would not count the growth: "
                "recreate the pod at the new size"
            )
