"""Holding pods back while the agent restarts.

A pod that the kubelet admits while no plugin is registered fails for good, and the kubelet takes up to
ten seconds to report that a plugin has gone. So the agent reports it first, and serves the pods that are
already on their way. There is nothing to undo: the kubelet corrects the figures once a plugin is back.
"""

import asyncio
import logging
from collections.abc import Collection
from itertools import count

from aliquot.api.pods import read_pod
from aliquot.kube.client import Client, Selection
from aliquot.kube.errors import KubeError
from aliquot.kube.kinds import NODES, PODS, Object

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.5
"""For schedulers to hear of the change, and to bind the pods that they had placed by then."""
LOOK_SECONDS = 0.2
PATIENCE_SECONDS = 24
"""Two of the kubelet's reports, and within the pod's grace period."""
_MOST_ATTEMPTS = 3
"""With a kubelet that reports more often than schedulers settle."""


async def hold_pods_back(client: Client, node: str, resources: Collection[str]) -> None:
    """Returns once the plugins for `resources` should stop, which is also when waiting is of no use."""
    if not resources:
        return
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await _hold(client, node, resources)
    except (KubeError, TimeoutError) as error:
        log.warning("a GPU pod that arrives during this restart may fail: %s", str(error) or "timed out")


async def _hold(client: Client, node: str, resources: Collection[str]) -> None:
    async def withdraw() -> None:
        patch = {"status": {"allocatable": dict.fromkeys(resources, "0")}}
        await client.patch(NODES, node, patch, subresource="status")

    async def is_restored() -> bool:
        allocatable = (await client.get(NODES, node))["status"]["allocatable"]
        return any(allocatable.get(resource, "0") != "0" for resource in resources)

    pending = Selection(fields=f"spec.nodeName={node},status.phase=Pending")
    await withdraw()
    for attempt in count(1):
        # While we are registered, each of the kubelet's reports puts the figures back. One that came
        # just as we left would let in every waiting pod, so we leave right after one.
        while not await is_restored():
            await asyncio.sleep(LOOK_SECONDS)
        await withdraw()
        await asyncio.sleep(SETTLE_SECONDS)
        if any(_awaits_admission(pod, resources) for pod in await client.list(PODS, pending)):
            continue
        if attempt >= _MOST_ATTEMPTS or not await is_restored():
            return


def _awaits_admission(obj: Object, resources: Collection[str]) -> bool:
    """The kubelet sets a pod's start time once it has admitted it."""
    return not obj["status"].get("startTime") and not read_pod(obj).limited_resources.isdisjoint(resources)
