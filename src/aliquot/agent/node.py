"""The agent's reconciler, and its answers when the kubelet is about to start a container."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from aliquot.agent import admission
from aliquot.agent.allocations import ContainerAllocation, cdi_id_of, pod_names
from aliquot.agent.announcements import Announcer
from aliquot.agent.cluster import ClusterView
from aliquot.agent.components import Components
from aliquot.agent.decide import NodePlan, decide
from aliquot.agent.devices import DeviceStatus, tenant_allocation
from aliquot.agent.mps import containers as mps_containers
from aliquot.agent.mps.slices import next_namespace
from aliquot.agent.report import Reporter
from aliquot.agent.resources import Resources
from aliquot.agent.settings import Settings
from aliquot.core.errors import AliquotError
from aliquot.gpu.survey import Reading
from aliquot.kube.manager import Manager, Start

_SOON_SECONDS = 0.25
_PREPARE_SECONDS = 10


class Agent:
    """Reconciles one node. Each pass takes a snapshot, decides on a plan and applies it.

    A pass never awaits, so the kubelet's calls always meet one consistent state.
    """

    def __init__(self, manager: Manager, namespace: str, settings: Settings) -> None:
        cluster = ClusterView(manager, namespace, settings.node)
        self.settings = settings
        self.plan: NodePlan | None = None
        self.passed_once = asyncio.Event()
        self.wake = manager.add("node", self._reconcile, watches=[cluster], longest_wait=2).wake
        self.reporter = Reporter(manager, cluster.nodes, settings.node)
        self.resources = Resources(settings.plugin_folder, partial(self._prepare, self._start))
        self.resources.next_namespace = self._next_namespace
        self.resources.mps_exclusive = settings.mps_exclusive
        self.parts = Components(
            manager,
            cluster,
            settings,
            wake=self.wake,
            reconcile=self.reconcile,
            notify=self.reporter.notify,
            start_machine=partial(self._prepare, self._start_machine),
        )
        self._announcer = Announcer(settings.node, self.reporter.notify)
        self.parts.driver.before_reading.append(self.parts.auditor.before_reading)
        self.parts.driver.on_reading.append(self._audit)
        manager.add_readiness_check(self.passed_once.is_set)
        manager.add_runnable(self._close_at_the_end, Start.AT_ONCE)

    @property
    def cards(self) -> Sequence[DeviceStatus]:
        return self.plan.cards if self.plan else ()

    def reconcile(self) -> None:
        self.plan = decide(self.parts.snapshot(self.resources.problems, self.cards))
        self._apply(self.plan)

    def _apply(self, plan: NodePlan) -> None:
        parts, snapshot = self.parts, plan.snapshot
        self.resources.cards, self.resources.packed = plan.cards, snapshot.config.packed
        self.resources.links = snapshot.inventory.links if snapshot.inventory else {}
        self.resources.offer(plan.device_lists)
        parts.dra.offer(snapshot.node, plan.cards, snapshot.inventory)
        parts.tenants.restore(snapshot.allocations, plan.cards, parts.driver_spec.check_ready)
        parts.resizer.follow(snapshot.allocations, plan.cards)
        self._announcer.announce(plan.status, plan.cards)
        self.reporter.report(replace(plan.report, ceilings=self.resources.ceilings()))

    async def _reconcile(self, _: str) -> float | None:
        self.reconcile()
        self.passed_once.set()
        # A device plugin does not tell us when it has registered.
        return 2 * _SOON_SECONDS if self.resources.problem or self.parts.vms.plugins.problem else None

    def _next_namespace(self, resource: str) -> str:
        pods, cache = self.parts.cluster.pods.items.values(), self.parts.allocations
        if not next_namespace(pods, cache.items, resource):
            return ""
        # The kubelet may have served that pod since the last pass.
        self.reconcile()
        return next_namespace(pods, cache.items, resource)

    def _audit(self, reading: Reading) -> None:
        if self.passed_once.is_set():
            self.parts.auditor.review(reading.processes, self.parts.allocations.items)

    async def _close_at_the_end(self) -> None:
        """When it is cancelled, it stops the servers that passes have started."""
        try:
            await asyncio.Future()
        finally:
            for server in (self.resources, self.parts.vms.plugins, self.parts.dra):
                await server.close()

    async def _prepare(self, start: Callable[[str, list[str]], None], resource: str, ids: list[str]) -> None:
        """Waits a little, since most obstacles pass quickly and the kubelet's next try may be far off."""
        deadline = time.monotonic() + _PREPARE_SECONDS
        self.reconcile()
        while True:
            try:
                return start(resource, ids)
            except AliquotError:
                if time.monotonic() > deadline:
                    raise
            # Nothing else tells us that a deleted pod's last process has ended.
            self.wake()
            await asyncio.sleep(_SOON_SECONDS)

    def _start(self, resource: str, ids: list[str]) -> None:
        """Raises unless the container would get a working GPU and a share that we are sure of."""
        parts, cache = self.parts, self.parts.allocations
        device_files = parts.driver_spec.check_ready()
        asked = cache.assignments_of(resource, ids)
        starting = [each for each in cache.items if each.assignment in asked]
        for card in self.cards:
            if any(card.gpu.uuid in each.shares for each in starting):
                self._check_usable(card, starting)
        cache.check_neighbours(asked, [card.gpu for card in self.cards])
        enforced = any(card.rule.enforce for card in self.cards if resource in card.rule.resources)
        if cache.checkpoint_error and enforced:
            raise cache.checkpoint_error
        if not starting and (any(map(cdi_id_of, asked)) if asked else enforced):
            raise AliquotError("it is not known yet which container these GPUs are for")
        for allocation in starting:
            if allocation.mps:
                mps_containers.check_gpus(
                    [card.gpu for card in self.cards if card.gpu.uuid in allocation.shares]
                )
                mps_containers.check(allocation, cache.items)
                parts.check_serves(tenant_allocation(allocation, self.cards))
            if allocation.cdi_id:
                parts.tenants.start(allocation, self.cards, device_files)
        cache.started |= {each.pod.uid for each in starting}

    def _start_machine(self, resource: str, ids: list[str]) -> None:
        cache = self.parts.allocations
        asked = cache.assignments_of(resource, ids)
        cache.check_neighbours(asked, [card.gpu for card in self.cards])
        cache.started |= {each.pod_uid for each in asked}

    def _check_usable(self, card: DeviceStatus, starting: Sequence[ContainerAllocation]) -> None:
        problem = card.start_problem or ("" if any(each.mps for each in starting) else card.exclusive_to_mps)
        # While others run on the GPU it gets no probe, so a restart would wait in vain.
        is_restart = all(each.pod.uid in self.parts.allocations.started for each in starting)
        excused = is_restart and any(each.running for each in card.allocations)
        admission.check_usable(card, "" if excused else problem)
        if claimed := list(filter(self.parts.dra.claims.is_prepared, card.allocations)):
            raise AliquotError(f"GPU {card.gpu.number} is still held by a claim of {pod_names(claimed)}")
