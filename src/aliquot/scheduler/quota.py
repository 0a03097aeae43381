"""The limits that ResourceQuotas set on GPU memory and compute, and what counts against them.

Kubernetes enforces a quota's `requests.` keys itself, and ignores `limits.` of extended resources.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec

from aliquot.api.claim_configs import configured
from aliquot.api.claims import AllocatedDevice, Claim, claimed_share, read_claim
from aliquot.api.dialects.hami import CORES, MEMORY
from aliquot.api.elastic_quotas import Team
from aliquot.api.gpunode import GPUNodeStatus, OfferedGPU
from aliquot.api.pods import parse_quantity
from aliquot.api.quotas import CORES_KEY, MEMORY_KEY, Quota, Scoping, Traits, charge_of, peak_over, quota_mib
from aliquot.api.requests import PodRequest
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.shares import UNLIMITED, Amount, Share
from aliquot.kube.kinds import Object
from aliquot.scheduler.info import Change, PodInfo, in_resources
from aliquot.scheduler.reasons import OverQuota
from aliquot.scheduler.teams import Teams

GPUNodes = Mapping[str, GPUNodeStatus]

NO_LIMIT = Amount(UNLIMITED, UNLIMITED)


class Quotas:
    """Each namespace's limits and use. Pods' grants and claims' allocations draw on the same quota.

    A claim counts once, however many pods use it. It is assumed before its allocation is written, so two
    claims cannot take the same quota. `on_freed` is called when a quota may have more room than before.
    """

    def __init__(self, gpu_nodes: GPUNodes, on_freed: Callable[[], None] = lambda: None) -> None:
        self._gpu_nodes, self._on_freed = gpu_nodes, on_freed
        self.by_namespace: dict[str, dict[str, Quota]] = {}
        """For each namespace that has any, its ResourceQuotas by key."""
        self.assumed_claims: dict[str, Claim] = {}
        """By UID: allocations that have not come through the watch yet."""
        self._claims: dict[str, dict[str, Claim]] = defaultdict(dict)
        self._used_by_pods: dict[str, dict[Traits, Amount]] = {}
        self._used_by_claims: dict[str, Amount] = {}
        self.teams = Teams(self.used, self._claimed)

    def on_quota(self, key: str, old: Quota | None, new: Quota | None) -> None:
        namespace = key.partition("/")[0]
        quotas = self.by_namespace.setdefault(namespace, {})
        quotas.pop(key, None)
        if new is not None:
            quotas[key] = new
        if not quotas:
            del self.by_namespace[namespace]
        self._on_freed()

    def on_team(self, key: str, old: Team | None, new: Team | None) -> None:
        self.teams.update(old, new)
        self._on_freed()

    def bounds(self, namespace: str) -> bool:
        """Whether any quota applies there."""
        return namespace in self.by_namespace or namespace in self.teams.of

    def on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        if old:
            del self._claims[old.namespace][old.uid]
            if not self._claims[old.namespace]:
                del self._claims[old.namespace]
            self._used_by_claims.pop(old.namespace, None)
        if new:
            self._claims[new.namespace][new.uid] = new
            self.assumed_claims.pop(new.uid, None)
            self._used_by_claims.pop(new.namespace, None)
        if old and self.bounds(old.namespace):
            self._on_freed()

    def assume_claim(self, claim: Claim) -> None:
        self.assumed_claims[claim.uid] = claim
        self._used_by_claims.pop(claim.namespace, None)

    def forget_claim(self, uid: str) -> None:
        if claim := self.assumed_claims.pop(uid, None):
            self._used_by_claims.pop(claim.namespace, None)
            self._on_freed()

    def recount_claims(self) -> None:
        """Call this when a node's devices change, because a whole device counts with its size."""
        self._used_by_claims.clear()

    def count_pod(self, pod: PodInfo, sign: int) -> None:
        """Adds the pod's shares to its namespace's use, or with a `sign` of -1 takes them off."""
        by_traits = self._used_by_pods.setdefault(pod.namespace, {})
        used = by_traits.pop(pod.traits, Amount()) + pod.charge * sign
        if used != Amount():
            by_traits[pod.traits] = used
        if not by_traits:
            del self._used_by_pods[pod.namespace]

    def limit(self, namespace: str, pod: Traits | None = None) -> Amount:
        """The tightest of the bounds on such a pod or, without one, on the namespace as a whole."""
        hard = [quota.hard for quota in self._applying(namespace, pod).values()]
        hard.append(team.max if pod and (team := self.teams.of.get(namespace)) else NO_LIMIT)
        return Amount(min(each.memory for each in hard), min(each.compute for each in hard))

    def used(self, namespace: str) -> Amount:
        return sum(self._used_by_pods.get(namespace, {}).values(), self._claimed(namespace))

    def use_of(self, key: str) -> Amount:
        """What counts against one ResourceQuota."""
        namespace = key.partition("/")[0]
        quota = self.by_namespace[namespace][key]
        if not quota.scopes:
            return self.used(namespace)
        by_traits = self._used_by_pods.get(namespace, {})
        return sum((amount for traits, amount in by_traits.items() if quota.covers(traits)), Amount())

    def check_claim(self, claim: Claim) -> None:
        """Raises OverQuota if the allocation takes more than is left. It may have been assumed already."""
        namespace, wanted = claim.namespace, claim_charge(claim, self._gpu_nodes)
        other_claims = self._sum_claims(namespace, without=claim.uid)
        used, limit = self.used(namespace) - self._claimed(namespace) + other_claims, self.limit(namespace)
        if not wanted.within(limit - used):
            raise OverQuota(describe_excess(wanted, used, limit, f"claim {claim.name}"))
        self.teams.check_claim(namespace, wanted, counted=self._claimed(namespace) - other_claims)

    def check(
        self, pod: PodInfo, wanted: Amount, changes: Collection[Change] = (), lent: Collection[Change] = ()
    ) -> None:
        """Raises OverQuota if the pod may not take `wanted` more. `restrict` explains the rest."""
        for key, quota in self._applying(pod.namespace, pod.traits).items():
            covered = (
                amount
                for other, amount in changes
                if other.namespace == pod.namespace and quota.covers(other.traits)
            )
            used = sum(covered, self.use_of(key))
            if not wanted.within(quota.hard - used):
                raise OverQuota(describe_excess(wanted, used, quota.hard))
        self.teams.check(pod.namespace, wanted, [*changes, *lent])

    def restrict(
        self,
        pod: PodInfo,
        card_sizes: Collection[int],
        changes: Collection[Change] = (),
        lent: Collection[Change] = (),
    ) -> PodRequest:
        """Keeps a request for a percentage off cards that are too large for the quota. Raises OverQuota.

        `changes` count as made. Those in `lent` count only for elastic quotas, for which pods are evicted.
        """
        request = pod.request
        assert request is not None
        smallest, *larger = sorted(card_sizes) or [0]
        self.check(pod, request_charge(request, smallest), changes, lent)
        allowed = smallest
        for size in larger:
            try:
                self.check(pod, request_charge(request, size), changes, lent)
            except OverQuota:
                return replace(request, selector=replace(request.selector, largest_memory=allowed))
            allowed = size
        return request

    def _applying(self, namespace: str, pod: Traits | None) -> dict[str, Quota]:
        quotas = self.by_namespace.get(namespace, {}).items()
        return {key: each for key, each in quotas if not each.scopes or (pod and each.covers(pod))}

    def _claimed(self, namespace: str) -> Amount:
        if namespace not in self._used_by_claims:
            self._used_by_claims[namespace] = self._sum_claims(namespace)
        return self._used_by_claims[namespace]

    def _sum_claims(self, namespace: str, without: str = "") -> Amount:
        assumed = {uid: each for uid, each in self.assumed_claims.items() if each.namespace == namespace}
        claims = (each for uid, each in (self._claims.get(namespace, {}) | assumed).items() if uid != without)
        return sum((claim_charge(claim, self._gpu_nodes) for claim in claims), Amount())


def read_quota(quota: Object) -> Quota | None:
    """None for a ResourceQuota that limits neither GPU memory nor compute."""
    hard = quota.get("spec", {}).get("hard") or {}
    memory, cores = hard.get(MEMORY_KEY), hard.get(CORES_KEY)
    if memory is None and cores is None:
        return None
    limit = Amount(
        UNLIMITED if memory is None else quota_mib(memory) * MIB,
        UNLIMITED if cores is None else int(parse_quantity(cores)),
    )
    return Quota(limit, msgspec.convert(quota["spec"], Scoping).all)


def read_allocated_claim(manifest: Object) -> Claim | None:
    """Only what quotas need of a claim. None for one that holds none of our driver's devices."""
    claim = read_claim(manifest)
    return claim._replace(pods=()) if claim.devices else None


def describe_excess(wanted: Amount, used: Amount, limit: Amount, asker: str = "the pod") -> str:
    return f"exceeding resource quota: {describe_need(wanted, used, limit, asker)}"


def describe_need(wanted: Amount, used: Amount, limit: Amount, asker: str) -> str:
    need, taken, most = map(in_resources, (wanted, used, limit))
    excesses = [
        f"{need[name]} of limits.{name}, with {max(most[name] - taken[name], 0)} of {most[name]} left"
        for name in (MEMORY, CORES)
        if need[name] and need[name] + taken[name] > most[name]
    ]
    return f"{asker} needs {' and '.join(excesses)}"


def request_charge(request: PodRequest, card_size: int) -> Amount:
    """What a pod would count as if all of its cards had that much memory."""
    totals = {name: charge_of(asked.on(card_size)) * asked.gpus for name, asked in request.containers}
    return peak_over(request.stages, totals)


def claim_charge(claim: Claim, nodes: GPUNodes) -> Amount:
    """A whole card counts as its memory and 100 cores, as for a pod. A MIG device counts as its memory."""
    total = Amount()
    for device in claim.devices:
        gpu = gpu_of(device, nodes)
        if device.amount and is_share(device, gpu):
            share = Share(device.amount.memory, device.amount.compute)
            with suppress(InputError):  # the agent refuses a claim whose config is wrong
                share = configured(share, claim, device)
            total += charge_of(share)
        elif gpu and not device.admin:
            total += Amount((gpu.memory_mib or 0) * MIB, 100 if gpu.mig_index is None else 0)
    return total


def gpu_of(device: AllocatedDevice, nodes: GPUNodes) -> OfferedGPU | None:
    """None for a device that no agent lists, such as one of NVIDIA's own driver."""
    gpus = nodes[device.pool].gpus if device.pool in nodes else ()
    return next((gpu for gpu in gpus if gpu.device == device.name), None)


def is_share(device: AllocatedDevice, gpu: OfferedGPU | None) -> bool:
    """Whether other claims can have the rest of its card, so that only the limiter keeps them apart."""
    if device.admin or device.amount is None:
        return False
    return gpu is None or not claimed_share(device.amount, (gpu.memory_mib or 0) * MIB).whole
