"""What `aliquot why` says of a pod's quotas, its team and its gang. Most needs only the pod's namespace."""

import time
from collections.abc import Iterator

from aliquot.api.elastic_quotas import CAPACITY_LABEL, describe
from aliquot.api.pods import Pod
from aliquot.core.shares import Amount
from aliquot.explain.snapshot import ClusterSnapshot
from aliquot.scheduler.gangs import PATIENCE_SECONDS, call_roll
from aliquot.scheduler.info import PodInfo
from aliquot.scheduler.quota import describe_need, request_charge
from aliquot.scheduler.reasons import OverQuota
from aliquot.scheduler.teams import Standing

_STANDINGS = {
    Standing.GUARANTEED: "is within its team's minimum, so borrowers are evicted where that makes room",
    Standing.WITHIN_SHARE: (
        "would borrow, within its team's fair share, so pods beyond their teams' shares are evicted for it"
    ),
    Standing.BEYOND_SHARE: "would borrow beyond its team's fair share, so it takes only what is idle",
}


def waiting_notes(snapshot: ClusterSnapshot, pod: PodInfo) -> Iterator[str]:
    """For a pod that asks for GPUs and has no grant."""
    together = [pod]
    if pod.gang and not pod.node:
        together, notes = _gang(snapshot, pod)
        yield from notes
    size = min(snapshot.cache.card_sizes(pod), default=0)
    if pod.request and (size or not pod.request.bare):
        wanted = sum((request_charge(each.request, size) for each in together if each.request), Amount())
        asker = "its gang" if len(together) > 1 else "the pod"
        yield from _resource_quotas(snapshot, pod, wanted, asker)
        yield from _team(snapshot, pod, wanted, asker)


def placed_notes(pod: Pod) -> Iterator[str]:
    if pod.metadata.labels.get(CAPACITY_LABEL) == "over-quota" and not pod.finished:
        yield "It runs on quota that its team has borrowed, and is evicted when the owner needs that back."


def _resource_quotas(snapshot: ClusterSnapshot, pod: PodInfo, wanted: Amount, asker: str) -> Iterator[str]:
    quotas = snapshot.cache.quotas
    for key, quota in sorted(quotas.by_namespace.get(pod.namespace, {}).items()):
        if quota.covers(pod.traits) and not wanted.within(quota.hard - (used := quotas.use_of(key))):
            scope = f", in the scope {' and '.join(map(str, quota.scopes))}," if quota.scopes else ""
            excess = describe_need(wanted, used, quota.hard, asker)
            yield f"The ResourceQuota {key}{scope} holds it back: {excess}."
            yield f"Pods in {pod.namespace} have to end, or its ResourceQuota has to be raised."


def _team(snapshot: ClusterSnapshot, pod: PodInfo, wanted: Amount, asker: str) -> Iterator[str]:
    teams = snapshot.cache.quotas.teams
    if (team := teams.of.get(pod.namespace)) is None:
        return
    bounds = f"guarantees {describe(team.min)}" + (
        f", and allows {most}" if (most := describe(team.max)) else ""
    )
    if not snapshot.whole_cluster:
        yield f"Its {team} {bounds}. {snapshot.team_reports.get(team, '')}".strip()
        return
    yield f"Its {team} {bounds}, and the team uses {describe(teams.use(team))}."
    try:
        teams.check(pod.namespace, wanted)
    except OverQuota as excess:
        yield f"For now {asker} cannot start without {excess}."
    if wanted.within(team.max - teams.use(team)):
        yield f"{asker.capitalize()} {_STANDINGS[teams.standing(pod, wanted)]}."


def _gang(snapshot: ClusterSnapshot, pod: PodInfo) -> tuple[list[PodInfo], list[str]]:
    """The members that have to be placed together, and what to say of them."""
    assert pod.gang is not None
    size, problem = snapshot.gang_size
    roll, notes = call_roll(snapshot.cache, snapshot.members), [problem] if problem else []
    if size is None or not (missing := roll.missing(size)) or not roll.waiting:
        return [pod], notes
    notes.append(
        f"Its gang {pod.gang.name} starts only with {size} pods: "
        f"{roll.present(size)} are placed or done, and {len(roll.waiting)} wait for GPUs."
    )
    if len(roll.waiting) < missing:
        notes.append(f"It books nothing until {missing - len(roll.waiting)} more exist.")
    elif pod.uid not in snapshot.cache.nominated:
        left = roll.created + PATIENCE_SECONDS - time.time()
        notes.append(
            f"It needs room for {missing} at once. In {left:.0f} s, freed room can be kept for it."
            if left > 0
            else f"It needs room for {missing} at once. None is kept for it: either another gang is ahead, "
            "or its nodes and quotas could not hold it even if they were empty."
        )
    if roll.holding:
        notes.append("Unless it is soon whole, the placed members are evicted.")
    return roll.waiting[:missing], notes
