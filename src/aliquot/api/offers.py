"""What a config makes of a node's GPUs, and which of them a container should get."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import comb

from aliquot.api.config import Config, SharingRule
from aliquot.api.gpunode import Offer
from aliquot.api.requests import GPUS
from aliquot.core.gpus import GPU, Link, Links
from aliquot.core.mps import Slices, fit_slices

REPLICA_MARK = "::"
NOT_OFFERED = SharingRule(Offer.NONE, "", 0)
_MOST_SETS_TRIED = 2000


def by_precedence(rules: Iterable[SharingRule]) -> list[SharingRule]:
    """Rules that name devices go first, then those that count them, then those for all the rest."""
    return sorted(rules, key=lambda rule: (rule.devices is None, isinstance(rule.devices, int)))


def assign_rules(config: Config, gpus: Sequence[GPU]) -> tuple[dict[str, SharingRule], list[str]]:
    """The rule for each GPU by UUID, and a warning for each part of the config that finds no GPU."""
    free = [gpu for gpu in sorted(gpus, key=lambda gpu: gpu.index) if not gpu.mig_enabled]
    assigned = {gpu.uuid: NOT_OFFERED for gpu in gpus if gpu.mig_enabled}
    warnings = []
    for rule in by_precedence(config.rules):
        # Slices with a size of their own can share a GPU.
        beside = [gpu for gpu in gpus if rule.sized and gpu.uuid in assigned and assigned[gpu.uuid].sized]
        candidates = sorted([*free, *beside], key=lambda gpu: gpu.index)
        if isinstance(rule.devices, tuple):
            chosen = [gpu for gpu in candidates if gpu.index in rule.devices or gpu.uuid in rule.devices]
            found = {name for gpu in chosen for name in (gpu.index, gpu.uuid)}
            absent = [device for device in rule.devices if device not in found]
            warnings += [f"devices: this node has no GPU {device} to share" for device in absent]
        else:
            chosen = candidates[: rule.devices]
            if len(chosen) < (rule.devices or 0):
                warnings.append(f"devices: {rule.devices} GPUs are asked for and {len(chosen)} are there")
        for gpu in chosen:
            earlier = assigned[gpu.uuid].slices if gpu in beside else ()
            assigned[gpu.uuid] = replace(rule, slices=earlier + rule.slices)
        free = [gpu for gpu in free if gpu not in chosen]
    # A resource name is served in one way, so beside fractional GPUs the rest get one tenant each.
    fractional = any(rule.offer is Offer.FRACTIONAL for rule in config.rules)
    rest = SharingRule(Offer.FRACTIONAL, enforce=True) if fractional else SharingRule(Offer.WHOLE)
    if any(rule.offer is Offer.MPS and rule.resource == GPUS for rule in config.rules):
        rest = SharingRule(Offer.MPS, enforce=True, slices=(Slices(GPUS, 1),))
    assigned |= {gpu.uuid: rest for gpu in free}
    for gpu in gpus:
        if (rule := assigned[gpu.uuid]).offer is Offer.MPS:
            slices, left_out = fit_slices(gpu, rule.slices)
            resource, replicas = slices[0].resource if slices else "", sum(each.count for each in slices)
            assigned[gpu.uuid] = replace(rule, resource=resource, replicas=replicas, slices=slices)
            warnings += left_out
        elif rule.offer is Offer.FRACTIONAL and gpu.memory is None:
            beside_others = any(other.memory is not None for other in gpus)
            assigned[gpu.uuid] = NOT_OFFERED if beside_others else SharingRule(Offer.WHOLE)
            warnings.append(f"GPU {gpu.index} has no memory of its own to divide: use sharing.timeSlicing")
    return assigned, warnings


def device_ids(uuid: str, rule: SharingRule) -> list[str]:
    """NVIDIA's own IDs, so that running pods survive a change of plugin."""
    if rule.offer is Offer.WHOLE:
        return [uuid]
    return [f"{uuid}{REPLICA_MARK}{replica}" for replica in range(rule.replicas)]


def slice_ids(uuid: str, slices: Slices) -> list[str]:
    """The device IDs of MPS slices. Those with a `memoryGB` include it, as Nebuly's plugin does."""
    stem = f"{uuid}{REPLICA_MARK}{slices.gib}" if slices.gib else uuid
    return [f"{stem}{REPLICA_MARK}{replica}" for replica in range(slices.count)]


def gpu_of(device_id: str) -> str:
    return device_id.partition(REPLICA_MARK)[0]


def prefer_replicas(
    available: Iterable[str], required: Sequence[str], count: int, load: Mapping[str, int], packed: bool
) -> list[str]:
    """`load` counts each GPU's holders. Unless `packed`, a request gets distinct GPUs if it can."""
    chosen = list(required)
    spare: dict[str, list[str]] = {}
    for device in sorted(set(available) - set(required), key=lambda device: (len(device), device)):
        spare.setdefault(gpu_of(device), []).append(device)
    mine = Counter(map(gpu_of, chosen))

    def rank(uuid: str) -> tuple[int, ...]:
        if packed:
            return -mine[uuid], len(spare[uuid]) < count - len(chosen), -load.get(uuid, 0)
        return mine[uuid], load.get(uuid, 0)

    while len(chosen) < count and (left := sorted(uuid for uuid in spare if spare[uuid])):
        uuid = min(left, key=rank)
        chosen.append(spare[uuid].pop(0))
        mine[uuid] += 1
    return chosen


def link_score(link: Link) -> int:
    """Any NVLink beats any PCI path."""
    return 100 * link.nvlinks + 10 * link.pci


def prefer_whole(
    available: Sequence[str], required: Sequence[str], count: int, load: Mapping[str, int], links: Links
) -> list[str]:
    """The best-linked set, and of equals the one that leaves the best-linked rest.

    A GPU can have holders and still be available, if they date from a config that shared it.
    """
    spare = [uuid for uuid in available if uuid not in required]
    scores = {pair: link_score(link) for pair, link in links.items()}

    def joined(uuids: Iterable[str]) -> int:
        return sum(scores.get(frozenset(pair), 0) for pair in itertools.combinations(uuids, 2))

    def merit(added: Sequence[str]) -> tuple[int, int, int]:
        rest = (uuid for uuid in spare if uuid not in added)
        return -sum(load.get(uuid, 0) for uuid in added), joined([*chosen, *added]), joined(rest)

    chosen = list(required)
    while (wanted := min(count - len(chosen), len(spare))) > 0:
        # Where the sets are too many to try, take one GPU at a time until they are few enough.
        step = wanted if comb(len(spare), wanted) <= _MOST_SETS_TRIED else 1
        added = max(itertools.combinations(spare, step), key=merit)
        chosen += added
        spare = [uuid for uuid in spare if uuid not in added]
    return chosen
