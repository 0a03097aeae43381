"""Evicting the pods that an agent has found above their memory grant.

No policy can tie the right to evict to one node, so agents do not have it. Each asks in its GPUNode.
"""

from aliquot.controller.context import Context
from aliquot.core.gpunode import GPUNodeStatus
from aliquot.kube.client import Selection
from aliquot.kube.errors import TooManyRequests
from aliquot.kube.kinds import PODS
from aliquot.kube.reconciler import Reconciler

_RETRY_SECONDS = 30


def install(context: Context) -> None:
    async def reconcile(node: str) -> float | None:
        status, again = context.gpu_nodes.items.get(node), None
        if status is None or not status.evict:
            return None
        its_own = Selection(fields=f"spec.nodeName={node}", metadata_only=True)
        for pod in (each["metadata"] for each in await context.client.list(PODS, its_own)):
            if pod["uid"] not in status.evict or pod.get("deletionTimestamp"):
                continue
            about = PODS.reference(pod["name"], pod["namespace"], pod["uid"])
            try:
                await context.client.evict(pod["namespace"], pod["name"], pod["uid"])
            except TooManyRequests as refusal:
                await context.events.warning(about, "GPUEvictionBlocked", str(refusal))
                again = _RETRY_SECONDS
            else:
                await context.events.warning(
                    about, "GPUEvicted", "evicted for holding more GPU memory than granted"
                )
        return again

    def see(node: str, old: GPUNodeStatus | None, new: GPUNodeStatus | None) -> None:
        if new and new.evict and new.evict != (old and old.evict):
            loop.wake(node)

    loop = Reconciler("evicting from", reconcile)
    context.gpu_nodes.on_change(see)
    context.as_leader.append(loop.run)
