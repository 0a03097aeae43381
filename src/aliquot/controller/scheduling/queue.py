"""Pods that found no room, and getting the kube-scheduler to try them again."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from aliquot.kube.client import Client, Selection
from aliquot.kube.errors import Conflict, Invalid, NotFound
from aliquot.kube.kinds import PODS
from aliquot.kube.manager import Manager
from aliquot.scheduler import candidates
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.info import PodInfo
from aliquot.scheduler.settings import SCHEDULER_NAME

UNBOUND = Selection(fields=f"spec.nodeName=,spec.schedulerName={SCHEDULER_NAME}")
RETRY_ANNOTATION = "aliquot.dev/room-seen-at"
POD_GONE = (NotFound, Conflict, Invalid)
"""What `annotate` raises for a pod that has been deleted, or replaced by another of its name."""

# The kube-scheduler usually tries again by itself, and a pod that it has placed by then costs no write.
_REQUEUE_DELAY_SECONDS = 1.0
_KEPT_DELAY_SECONDS = 0.1
# It retries every waiting pod within five minutes, so a pod that it has not asked about for longer is gone.
_EXPIRY_SECONDS = 400
_REQUEUES_AT_ONCE = 20


class QueuedPod(NamedTuple):
    """A pod that did not fit when the kube-scheduler last asked about it."""

    pod: PodInfo
    candidates: frozenset[str]
    """The nodes that passed the kube-scheduler's own filters."""
    since: float


class UnschedulableQueue:
    """Requeues a pod once it would fit, by editing an annotation on it.

    The kube-scheduler retries pods only on changes that it sees. It cannot see a card recover or a quota
    grow, and it may see a pod end before we do.
    """

    def __init__(self, manager: Manager, cache: Cache) -> None:
        self._client, self._cache = manager.client, cache
        self._candidate_sets: WeakValueDictionary[int, frozenset[str]] = WeakValueDictionary()
        self.pods: dict[str, QueuedPod] = {}
        """By UID, oldest first."""
        self.held: Callable[[PodInfo], bool] = lambda pod: False
        """Whether a pod waits for its gang, so that room for it alone is no reason to try it again."""
        self.reconciler = manager.add("requeue", self._requeue)
        cache.on_change(self._wake)

    def add(self, pod: PodInfo, nodes: Iterable[str]) -> None:
        names = frozenset(nodes)
        # Most pods have the same candidates, which may be thousands of nodes.
        shared = self._candidate_sets.setdefault(hash(names), names)
        self.remove(pod.uid)
        self.pods[pod.uid] = QueuedPod(pod, shared if shared == names else names, time.monotonic())
        while (oldest := next(iter(self.pods.values()))).since < time.monotonic() - _EXPIRY_SECONDS:
            self.remove(oldest.pod.uid)

    def remove(self, uid: str) -> None:
        self.pods.pop(uid, None)

    def fits(self, queued: QueuedPod) -> bool:
        return bool(candidates.feasible(self._cache, queued.pod, list(queued.candidates)))

    async def retry(self, pod: PodInfo, annotations: Mapping[str, str] | None = None) -> None:
        """Has the kube-scheduler try the pod again, and writes `annotations` on the way."""
        with suppress(*POD_GONE):
            await annotate(self._client, pod, {RETRY_ANNOTATION: f"{time.time():.3f}", **(annotations or {})})

    def _wake(self, node: str, freed: bool) -> None:
        if freed and self.pods:
            # Room that is kept for a pod is of no use to any other meanwhile.
            self.reconciler.wake(
                after=_KEPT_DELAY_SECONDS if self._cache.nominated else _REQUEUE_DELAY_SECONDS
            )

    async def _requeue(self, _: str) -> float | None:
        requeued = 0
        for queued in sorted(self.pods.values(), key=lambda queued: -queued.pod.priority):
            await asyncio.sleep(0)
            pod = queued.pod
            if pod.uid in self.pods and not self.held(pod) and self.fits(queued):
                await self.retry(pod)
                if self.pods.get(pod.uid) is queued:
                    self.remove(pod.uid)
                requeued += 1
                if requeued == _REQUEUES_AT_ONCE:
                    return _REQUEUE_DELAY_SECONDS
        return None


async def annotate(client: Client, pod: PodInfo, annotations: Mapping[str, str | None]) -> None:
    """A value of None removes that annotation.

    It goes through the status, because OpenShift checks a patched pod's SCC again, with our rights.
    """
    patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
    await client.patch(PODS, pod.name, patch, pod.namespace, "status")
