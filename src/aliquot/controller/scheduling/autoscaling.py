"""Keeps a placeholder pod for each waiting pod that the cluster's node autoscaler would overlook."""

import logging
from contextlib import suppress
from functools import partial

from aliquot.controller.cluster_state import ClusterState
from aliquot.controller.scheduling.queue import UNBOUND, UnschedulableQueue
from aliquot.kube.client import Selection
from aliquot.kube.errors import Conflict, KubeError, NotFound
from aliquot.kube.kinds import PODS, Kind, Object
from aliquot.kube.manager import Manager
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.placeholders import FOR_ANNOTATION, LABEL, placeholders, read_waiting
from aliquot.scheduler.settings import SchedulingSettings

log = logging.getLogger(__name__)

_ROLES = Kind("rbac.authorization.k8s.io/v1", "Role", "roles", namespaced=True)
_ROLE = "aliquot-placeholders"
_DEBOUNCE_SECONDS = 1
_RECHECK_SECONDS = 10
_UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


class Placeholders:
    """They live in our own namespace, where no tenant's quota counts them, and go with the chart."""

    def __init__(
        self,
        manager: Manager,
        cluster: ClusterState,
        cache: Cache,
        queue: UnschedulableQueue,
        settings: SchedulingSettings,
    ) -> None:
        self._cluster, self._cache, self._queue, self._autoscaler = cluster, cache, queue, settings.autoscaler
        read = partial(read_waiting, defaults=settings.request_defaults)
        self._waiting = manager.informer(PODS, read, UNBOUND)
        self._present = manager.informer(PODS, _is_marked, Selection(cluster.namespace, labels=LABEL))
        watches = (self._waiting, self._present)
        manager.add("placeholders", self._reconcile, watches=watches, debounce=_DEBOUNCE_SECONDS)

    async def _reconcile(self, _: str) -> float | None:
        client, namespace = self._cluster.client, self._cluster.namespace
        wanted = {}
        if self._waiting.items:
            candidates = {uid: queued.candidates for uid, queued in self._queue.pods.items()}
            labels = {name: node.labels for name, node in self._cluster.nodes.items.items()}
            waiting = self._waiting.items.values()
            wanted = placeholders(waiting, candidates, self._cache, labels, self._autoscaler)
        present = {key.partition("/")[2]: marked for key, marked in self._present.items.items()}
        for name in present.keys() - wanted.keys():
            with suppress(NotFound):
                await client.delete(PODS, name, namespace)
        owner = await self._owner() if wanted.keys() - present.keys() else []
        for name, manifest in wanted.items():
            metadata = manifest["metadata"] | {"namespace": namespace, "ownerReferences": owner}
            message = f"It stands for {metadata['annotations'][FOR_ANNOTATION]}, which needs a new node."
            try:
                if name not in present:
                    with suppress(Conflict):
                        await client.create(PODS, manifest | {"metadata": metadata})
                if not present.get(name):
                    status = {"status": {"conditions": [_UNSCHEDULABLE | {"message": message}]}}
                    await client.patch(PODS, name, status, namespace, subresource="status")
            except KubeError as error:
                # One pod's deleted PriorityClass, say, must not cost the others their nodes.
                log.warning("cannot make the placeholder %s: %s %s", name, error, message)
        return _RECHECK_SECONDS if self._waiting.items else None

    async def _owner(self) -> list[Object]:
        """The chart's Role for placeholders exists exactly as long as they are wanted."""
        role = await self._cluster.client.get(_ROLES, _ROLE, self._cluster.namespace)
        return [_ROLES.reference(_ROLE, uid=role["metadata"]["uid"])]


def _is_marked(pod: Object) -> bool:
    return bool(pod.get("status", {}).get("conditions"))
