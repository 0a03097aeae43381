"""The scheduling that a replica does while the kube-scheduler beside it leads."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aliquot.api.pods import read_pod
from aliquot.controller.cluster_state import ClusterState
from aliquot.controller.scheduling import quota_status
from aliquot.controller.scheduling.autoscaling import Placeholders
from aliquot.controller.scheduling.binder import Binder
from aliquot.controller.scheduling.elastic_quotas import TeamReports, follow_teams
from aliquot.controller.scheduling.evictor import Evictor
from aliquot.controller.scheduling.gangs import Gangs
from aliquot.controller.scheduling.preemption import Preemptor
from aliquot.controller.scheduling.queue import UNBOUND, UnschedulableQueue
from aliquot.controller.scheduling.resizer import Resizer
from aliquot.controller.scheduling.roster import Roster
from aliquot.core.shares import Amount
from aliquot.kube.client import NOT_ENDED, Selection
from aliquot.kube.errors import NotFound
from aliquot.kube.kinds import NODES, PODS, RESOURCE_CLAIMS, RESOURCE_QUOTAS, Object
from aliquot.kube.manager import Manager
from aliquot.scheduler.cache import Cache
from aliquot.scheduler.info import PodInfo, in_resources, read_node_info, read_pod_info
from aliquot.scheduler.quota import read_allocated_claim, read_quota
from aliquot.scheduler.settings import SchedulingSettings

# A pod that is being deleted still holds its resources, so this includes it.
_BOUND = Selection(fields=f"spec.nodeName!=,{NOT_ENDED}")


class LeaderScheduler:
    """The cache, queue, binder, preemptor and gangs for one term of leadership.

    Each term lists every pod anew, so it knows all grants of earlier leaders by the time `ready` is set.
    """

    def __init__(
        self, cluster: ClusterState, settings: SchedulingSettings, leading: Callable[[], bool]
    ) -> None:
        self._cluster, self.defaults = cluster, settings.request_defaults
        self.ready = asyncio.Event()
        self.cache = cache = Cache(settings)
        self._manager = manager = Manager(cluster.client)
        self._pods = manager.informer(PODS, self._read_pod, _BOUND)
        self._pods.on_change(cache.on_pod)
        manager.informer(NODES, read_node_info).on_change(cache.on_node)
        manager.informer(RESOURCE_QUOTAS, read_quota).on_change(cache.quotas.on_quota)
        follow_teams(manager, cache.quotas)
        self.roster = manager.add_cache(Roster(cluster.client, cache, self._pods, self.defaults))
        claims = manager.informer(RESOURCE_CLAIMS, read_allocated_claim)
        claims.on_change(cache.quotas.on_claim)
        # This is added before the reconcilers so that it runs before them.
        manager.add_runnable(self._complete_cache)
        self.queue = UnschedulableQueue(manager, cache)
        self.binder = Binder(manager, cache, cluster.events, leading)
        self.evictor = Evictor(cluster.client, cache, cluster.events)
        self.preemptor = Preemptor(manager, cache, self.queue, self.evictor, leading)
        self.gangs = Gangs(
            manager, cache, self.roster, self.queue, self.binder, self.evictor, cluster.events, leading
        )
        self._pods.on_change(Resizer(manager, cache, self.defaults, leading).on_pod)
        self.team_reports = TeamReports(manager, cache)
        if settings.autoscaler:
            Placeholders(manager, cluster, cache, self.queue, settings)
        quota_status.setup(manager, cache.quotas, cache, claims)
        manager.add("queue-restore", self._restore_queue).wake()
        capacity = manager.add("node-capacity", self._update_capacity, workers=4)
        cache.on_change(lambda node, freed: capacity.wake(node) if node and freed else None)

    async def run(self, parent: Manager) -> None:
        self._manager.sync_on(self._cluster.gpu_nodes.synced)
        await parent.run_child(self._manager)

    def _read_pod(self, manifest: Object) -> PodInfo:
        return read_pod_info(read_pod(manifest), self.defaults)

    async def _complete_cache(self) -> None:
        # The order of the fleet's rows settles ties, so every term has to add nodes in the same order.
        for name, status in sorted(self._cluster.gpu_nodes.items.items()):
            self.cache.on_gpu_node(name, None, status)
            self.cache.fleet.get(name)
        for pod in self._pods.items.values():
            if pod.shares and pod.request:
                self.cache.learner.observe(pod.request)
        self.gangs.resume()
        self.ready.set()

    async def _restore_queue(self, _: str) -> None:
        """The kube-scheduler may have outlived our last process, and then does not ask about these again."""
        anywhere = frozenset(self.cache.nodes)
        async for page in self._cluster.client.pages(PODS, UNBOUND):
            for manifest in page["items"]:
                conditions = manifest["status"].get("conditions", ())
                refused = any(each.get("reason") == "Unschedulable" for each in conditions)
                if refused and (pod := self._read_pod(manifest)).request:
                    # A gang is planned on the nodes that the kube-scheduler allows, so it has to ask.
                    if pod.gang:
                        await self.queue.retry(pod)
                        continue
                    if pod.uid not in self.queue.pods:
                        self.queue.add(pod, anywhere)
                    # An earlier leader's nomination has ended. Removing it has the pod tried again.
                    await self.preemptor.publish_nomination(pod, manifest)
        self.queue.reconciler.wake()

    async def _update_capacity(self, name: str) -> None:
        """Writes a node's total `gpumem` and `gpucores`, for people, autoscalers and the kubelet."""
        info, node = self.cache.nodes.get(name), self.cache.fleet.get(name)
        if info is None or name not in self.cache.gpu_nodes:
            return
        wanted = self.cache.total_to_advertise(node) if node else None
        if wanted != info.capacity:
            totals = in_resources(wanted or Amount())
            amounts = {resource: str(total) if node else None for resource, total in totals.items()}
            patch = {"status": {"capacity": amounts, "allocatable": amounts}}
            with suppress(NotFound):
                await self._cluster.client.patch(NODES, name, patch, subresource="status")
