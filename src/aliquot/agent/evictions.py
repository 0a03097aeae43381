"""Evicting the pods that stay above their memory grant."""

from aliquot.agent.backstop import Backstop
from aliquot.kube.client import Client
from aliquot.kube.errors import TooManyRequests
from aliquot.kube.events import Events
from aliquot.kube.reconciler import Reconciler

_RETRY_SECONDS = 30


class Evictor:
    def __init__(self, client: Client, events: Events, backstop: Backstop) -> None:
        self.reconciler = Reconciler("evict", self._reconcile)
        self._client = client
        self._events = events
        self._backstop = backstop
        self._offenders: set[str] = set()

    def follow_findings(self) -> None:
        offenders = {each.holder.pod.pod.metadata.uid for each in self._backstop.findings if each.excess}
        for uid in offenders - self._offenders:
            self.reconciler.wake(uid)
        self._offenders = offenders

    async def _reconcile(self, uid: str) -> float | None:
        pods = (each.holder.pod for each in self._backstop.findings if each.excess)
        pod = next((each for each in pods if each.pod.metadata.uid == uid), None)
        if pod is None or pod.pod.metadata.deletion_timestamp:
            return None
        try:
            await self._client.evict(pod.pod.metadata.namespace, pod.pod.metadata.name, uid)
        except TooManyRequests as refusal:
            await self._events.warning(pod.reference, "GPUEvictionBlocked", str(refusal))
            return _RETRY_SECONDS
        await self._events.warning(
            pod.reference, "GPUEvicted", "evicted for holding more GPU memory than granted"
        )
        return None
